// One object's bounding boxes over time, and the crop requests derived from them.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "tracking/trajectory.h"

namespace occjepa {

// A `horizon` that excludes no frame.
inline constexpr FrameIndex kNoHorizon = std::numeric_limits<FrameIndex>::max();

// Returns the longest gap, in frames, across which a box can affect the crops of a window of
// `window` frames.
inline FrameIndex get_max_dependency_gap(FrameIndex window) {
  return std::max<FrameIndex>(kMaxGapFrames, 2 * window);
}

// A sparse map from frame index to box, at working resolution.
class BoxHistory {
 public:
  // Stores `box`, unless it is empty.
  void add(FrameIndex frame, const Box& box);
  // Adds the boxes of `other`, which take precedence in frames that both have.
  void merge(const BoxHistory& other);
  // Removes the boxes before `frame`.
  void evict_before(FrameIndex frame);

  bool empty() const { return boxes_.empty(); }
  bool has_box_in(const FrameRange& frames) const;

  // Returns the frames whose boxes, present or missing, determine the window's crops. `window` must
  // contain a box.
  FrameRange get_dependency_range(const FrameRange& window) const;
  // Returns one entry per frame, ignoring boxes at or after `horizon`. The range must contain a
  // box.
  std::vector<CropRequest> get_crop_requests(const FrameRange& window, FrameIndex horizon) const;

 private:
  CropRequest interpolate_request(FrameIndex frame, FrameIndex horizon) const;

  std::map<FrameIndex, Box> boxes_;
};

}  // namespace occjepa
