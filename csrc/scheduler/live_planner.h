// Plans a live stream: one window per stride for each object that has not expired.
#pragma once

#include "scheduler/planner.h"

namespace occjepa {

class LivePlanner : public Planner {
 public:
  // Throws std::invalid_argument unless the stride and the lookahead fit in one window.
  LivePlanner(int window, const Geometry& geometry, const SessionOptions& options,
              const FrameStore& frames, WindowQueue& queue);

  std::vector<ObjectId> on_frames_added(const std::vector<Observation>& observations) override;
  // More frames may be added afterwards.
  void finish_input() override;
  FrameRange get_used_frames(const Window& window) const override;
  void on_first_pass_done(WindowId window_id, const std::vector<Box>& amodal_boxes) override;
  bool can_accept_frames() const override;
  FrameIndex get_released_end() const override {
    return queue_.get_first_input_frame(get_window_ending_at(planned_end_).begin);
  }
  void retire_object(ObjectId object_id, std::optional<ObjectId> successor_id) override;

 private:
  std::vector<ObjectId> remove_expired_objects();
  void plan_windows(const FrameRange& frames, FrameIndex output_end);

  std::map<ObjectId, FrameIndex> last_visible_frames_;
};

}  // namespace occjepa
