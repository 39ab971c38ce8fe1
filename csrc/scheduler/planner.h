// Creates a session's windows, and enqueues each pass once its crops are known.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "scheduler/frame_store.h"
#include "scheduler/window_queue.h"

namespace occjepa {

// Settings that are fixed for a session. Durations are in frames.
struct SessionOptions {
  bool recrop = true;  // whether a second pass runs, cropped around the first pass's masks
  // The second pass is skipped if no crop moves by more than this fraction of its side.
  double recrop_tolerance = 0;
  // A stride of 0 selects offline mode, with the paper's windows. lookahead, expire_after and
  // shed_load apply only to streams.
  int stride = 0;
  int lookahead = 0;            // frames in a window after its last output frame
  FrameIndex expire_after = 0;  // an object expires after more frames without a mask than this
  bool shed_load = false;
  CropRule crop_rule = CropRule::kPaper;
  // The frame count of an offline video if known, so windows start sooner.
  FrameIndex length = 0;
};

// The base of LivePlanner and OfflinePlanner. The frame store and the queue must outlive it.
class Planner {
 public:
  Planner(int window, const Geometry& geometry, const SessionOptions& options,
          const FrameStore& frames, WindowQueue& queue)
      : window_length_(window),
        options_(options),
        generate_crops_{geometry, options.crop_rule},
        frames_(frames),
        queue_(queue) {}
  virtual ~Planner() = default;

  // Called after frames with these observations were stored. Returns the expired objects.
  virtual std::vector<ObjectId> on_frames_added(const std::vector<Observation>& observations) = 0;
  // Creates windows for the remaining frames.
  virtual void finish_input() = 0;
  // Returns the frames of a running window whose output boxes are needed.
  virtual FrameRange get_used_frames(const Window& window) const = 0;
  // Plans the second pass. `amodal_boxes` has one box, possibly empty, per used frame.
  virtual void on_first_pass_done(WindowId window_id, const std::vector<Box>& amodal_boxes) = 0;
  // Backpressure for a fast producer. Never false while a window can proceed only with more frames.
  virtual bool can_accept_frames() const = 0;
  // Returns the frame before which no current or future window reads.
  virtual FrameIndex get_released_end() const = 0;
  // Discards the history that frames from `frame` on do not depend on.
  virtual void evict_before(FrameIndex frame);
  // Stops planning windows for the object, and merges its history into the successor's, if any.
  virtual void retire_object(ObjectId object_id, std::optional<ObjectId> successor_id);

  // Returns the frame before which all results have been emitted.
  FrameIndex get_finalized_end() const { return queue_.get_first_output_frame(planned_end_); }

 protected:
  struct ObjectHistory {
    BoxHistory boxes;
    Trajectory trajectory;
  };

  bool uses_trajectory() const { return options_.crop_rule == CropRule::kRemembered; }
  FrameRange get_window_ending_at(FrameIndex end) const {
    return {std::max<FrameIndex>(0, end - window_length_), end};
  }
  // Returns the first frame whose box can affect the crops of `frame` or later frames.
  FrameIndex get_first_dependency(FrameIndex frame) const {
    return frame - get_max_dependency_gap(window_length_) - 1;
  }

  void record_observations(const std::vector<Observation>& observations);
  // The object must be visible in `frames`. Observations at or after `horizon` are ignored.
  Crops compute_first_pass_crops(Window& window, const FrameRange& frames,
                                 FrameIndex horizon) const;
  // Starts the second pass from this window's first pass only, so it waits for no other window.
  void recrop_from_own_pass(WindowId window_id, const std::vector<Box>& amodal_boxes);

  const FrameIndex window_length_;
  const SessionOptions options_;
  const CropGenerator generate_crops_;
  const FrameStore& frames_;
  WindowQueue& queue_;
  std::map<ObjectId, ObjectHistory> histories_;
  FrameIndex planned_end_ = 0;  // windows have been created for all earlier frames

 private:
  ObjectHistory& get_history(ObjectId object_id);
};

}  // namespace occjepa
