#include "scheduler/planner.h"

namespace occjepa {

Planner::ObjectHistory& Planner::get_history(ObjectId object_id) {
  return histories_.try_emplace(object_id, ObjectHistory{{}, Trajectory(generate_crops_.geometry)})
      .first->second;
}

void Planner::record_observations(const std::vector<Observation>& observations) {
  for (const auto& [object_id, frame, box, mask, area] : observations) {
    ObjectHistory& history = get_history(object_id);
    history.boxes.add(frame, box);
    if (uses_trajectory())
      history.trajectory.add_observation(frame, box, static_cast<double>(area),
                                         frames_.get_camera_shift(frame));
  }
}

void Planner::evict_before(FrameIndex frame) {
  for (auto entry = histories_.begin(); entry != histories_.end();) {
    entry->second.boxes.evict_before(get_first_dependency(frame));
    entry->second.trajectory.evict_before(frame);
    entry = entry->second.boxes.empty() ? histories_.erase(entry) : std::next(entry);
  }
}

void Planner::retire_object(ObjectId object_id, std::optional<ObjectId> successor_id) {
  auto retired = histories_.extract(object_id);
  if (!retired || !successor_id) return;
  retired.mapped().boxes.merge(get_history(*successor_id).boxes);
  retired.mapped().trajectory.merge(get_history(*successor_id).trajectory);
  get_history(*successor_id) = std::move(retired.mapped());
}

Crops Planner::compute_first_pass_crops(Window& window, const FrameRange& frames,
                                        FrameIndex horizon) const {
  const ObjectHistory& history = histories_.at(window.object_id);
  if (!uses_trajectory()) return generate_crops_(history.boxes, frames, horizon);
  BoxHistory boxes;
  window.tracked_boxes.clear();
  for (FrameIndex frame = frames.begin; frame < frames.end; ++frame) {
    const auto state = history.trajectory.estimate_state(frame, frames_.get_camera_shift(frame),
                                                         horizon, options_.stride > 0);
    boxes.add(frame,
              window.tracked_boxes.emplace_back(
                  state ? select_crop_box(*state, frames_.get_visible_box(window.object_id, frame))
                        : Box{}));
  }
  return generate_crops_(boxes, frames);
}

void Planner::recrop_from_own_pass(WindowId window_id, const std::vector<Box>& amodal_boxes) {
  Window& window = queue_.at(window_id);
  BoxHistory boxes;
  for (std::size_t i = 0; i < amodal_boxes.size(); ++i) {
    const FrameIndex frame = window.frames.begin + static_cast<FrameIndex>(i);
    if (!uses_trajectory()) {
      boxes.add(frame, amodal_boxes[i]);
    } else if (frames_.get_visible_box(window.object_id, frame).empty()) {
      boxes.add(frame, window.tracked_boxes[i]);  // the model had no visible mask
    } else {
      boxes.add(frame, window.tracked_boxes[i].union_with(amodal_boxes[i]));
    }
  }
  window.pass = 2;
  queue_.start_second_pass(window_id, generate_crops_(boxes, window.frames),
                           options_.recrop_tolerance);
}

}  // namespace occjepa
