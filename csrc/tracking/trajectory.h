// Estimates one object's amodal box in any frame: visible, occluded or outside the frame.
#pragma once

#include <map>
#include <optional>

#include "common/types.h"
#include "tracking/box_regression.h"

namespace occjepa {

// A track continues across at most this many frames without an observation.
inline constexpr int kMaxGapFrames = 48;
// Smoothing uses observations up to this many frames after the next one. An object that is occluded
// and never reappears is extrapolated for as many frames.
inline constexpr int kLookaheadFrames = 24;

// An object's estimated amodal state in one frame, in that frame's working pixels.
struct TrackState {
  Vec2 center, size;
  double position_std;  // the standard deviation of `center`
  double area;
  double visible_fraction;   // in [0, 1]
  FrameRange track_segment;  // the range of the observations used, within one track segment

  // Returns the rounded box, at least one pixel on each side.
  Box to_box() const;
};

// One object's observations, filtered forward and smoothed backward. A new track segment starts
// when the object leaves the frame, is lost for too long, or jumps.
class Trajectory {
 public:
  explicit Trajectory(const Geometry& geometry)
      : height_(geometry.height()), width_(geometry.width()) {}

  // `frame` must increase between calls. `camera_shift` is the background's shift since frame 0. An
  // empty `box` is ignored.
  void add_observation(FrameIndex frame, const Box& box, double area, const Vec2& camera_shift);
  // Extends the observation in `frame`, if any, by the `box` that the model predicted.
  void set_amodal_box(FrameIndex frame, const Box& box);
  // Adds the observations of `other`, which take precedence in frames that both have.
  void merge(const Trajectory& other);
  // Discards the observations that `frame` and later frames do not depend on.
  void evict_before(FrameIndex frame);

  // Returns the state in `frame`, ignoring observations at or after `horizon`. Returns nullopt if
  // the object is outside the frame or, unless `live`, if it appeared or disappeared while
  // unoccluded.
  std::optional<TrackState> estimate_state(FrameIndex frame, const Vec2& camera_shift,
                                           FrameIndex horizon, bool live) const;
  // Refines the center and size of `state` by regression on the amodal boxes. It is slower than
  // estimate_state.
  BoxEstimate regress_box(FrameIndex frame, const Vec2& camera_shift,
                          const TrackState& state) const;
  // Returns the distance of a candidate observation from this track, in standard deviations. An
  // empty track gives infinity.
  double compute_gating_distance(FrameIndex frame, const Box& box, double area,
                                 const Vec2& camera_shift) const;

 private:
  struct Entry {
    Box box, amodal_box;
    double area;
    Vec2 camera_shift;
    KalmanFilter forward;
    FrameIndex segment_start;  // the first frame of its track segment

    Measurement to_measurement() const;
  };
  using Entries = std::map<FrameIndex, Entry>;

  bool continues_segment(FrameIndex frame, const Entry& entry) const;
  bool is_in_frame(const KalmanFilter& filter, const Vec2& camera_shift) const;
  Entries::const_iterator find_last_used(Entries::const_iterator from, FrameIndex horizon) const;
  KalmanFilter filter_backward(Entries::const_iterator to, FrameIndex horizon) const;

  int height_, width_;
  Entries entries_;
};

}  // namespace occjepa
