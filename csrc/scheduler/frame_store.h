// The addresses of a session's frames and masks, kept while a job may read them.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "scheduler/staging.h"

namespace occjepa {

class FrameStore {
 public:
  explicit FrameStore(const Geometry& geometry) : geometry_(geometry) {}

  // Appends `frames`. Throws std::invalid_argument if an observation is outside them.
  void add_frames(const FrameBatch& frames);
  // Gives `target_id` the mask of `source_id` in each frame in which it has none.
  void copy_masks(ObjectId source_id, ObjectId target_id);
  // Removes the frames before `frame`, and returns whether there were any.
  bool evict_before(FrameIndex frame);

  // The number of frames added so far, including evicted ones.
  FrameIndex frame_count() const { return first_frame_ + static_cast<FrameIndex>(frames_.size()); }
  const Vec2& get_camera_shift(FrameIndex frame) const { return at(frame).camera_shift; }
  // Returns an empty box if the object is not visible in `frame`.
  Box get_visible_box(ObjectId object_id, FrameIndex frame) const;
  // These add the image or the mask to `staging`, and fill the corresponding fields of `slot`.
  void stage_frame(FrameIndex frame, StagingLayout& staging, Slot& slot) const;
  void stage_mask(ObjectId object_id, FrameIndex frame, StagingLayout& staging, Slot& slot) const;

 private:
  struct StoredMask {
    Box box;
    Source source;
  };

  struct StoredFrame {
    Source pixels;
    Vec2 camera_shift;
    std::map<ObjectId, StoredMask> masks;
  };

  const StoredFrame& at(FrameIndex frame) const {
    return frames_.at(static_cast<std::size_t>(frame - first_frame_));
  }
  StoredMask find_mask(ObjectId object_id, FrameIndex frame) const;
  std::size_t get_frame_bytes() const;

  Geometry geometry_;
  std::deque<StoredFrame> frames_;
  FrameIndex first_frame_ = 0;
};

}  // namespace occjepa
