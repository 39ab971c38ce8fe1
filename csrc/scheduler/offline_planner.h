// Plans an offline video with the paper's windows. Crops may depend on frames of other windows.
#pragma once

#include "scheduler/planner.h"

namespace occjepa {

class OfflinePlanner : public Planner {
 public:
  using Planner::Planner;

  std::vector<ObjectId> on_frames_added(const std::vector<Observation>& observations) override;
  void finish_input() override;
  FrameRange get_used_frames(const Window& window) const override;
  void on_first_pass_done(WindowId window_id, const std::vector<Box>& amodal_boxes) override;
  bool can_accept_frames() const override;
  FrameIndex get_released_end() const override {
    return queue_.get_first_input_frame(planned_end_);
  }
  void evict_before(FrameIndex frame) override;

 private:
  void plan_windows();
  void unblock_windows(ObjectId object_id);
  FrameIndex get_first_pass_horizon(const Window& window) const;
  bool are_first_passes_done(ObjectId object_id, const FrameRange& dependencies) const;

  std::map<ObjectId, BoxHistory> amodal_histories_;
  bool finished_ = false;
};

}  // namespace occjepa
