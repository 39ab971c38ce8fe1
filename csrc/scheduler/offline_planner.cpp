#include "scheduler/offline_planner.h"

#include <stdexcept>
#include <string>

namespace occjepa {

std::vector<ObjectId> OfflinePlanner::on_frames_added(
    const std::vector<Observation>& observations) {
  if (finished_) throw std::logic_error("cannot push frames after finish_input");
  record_observations(observations);
  plan_windows();
  return {};
}

void OfflinePlanner::finish_input() {
  if (options_.length && options_.length != frames_.frame_count())
    throw std::logic_error("length must equal the " + std::to_string(frames_.frame_count()) +
                           " frames pushed, got " + std::to_string(options_.length));
  finished_ = true;
  plan_windows();
}

// Three windows of frames are enough for the next window to be ready while one runs.
bool OfflinePlanner::can_accept_frames() const {
  return !finished_ &&
         (frames_.frame_count() - get_released_end() < 3 * window_length_ || queue_.is_idle());
}

void OfflinePlanner::evict_before(FrameIndex frame) {
  Planner::evict_before(frame);
  for (auto entry = amodal_histories_.begin(); entry != amodal_histories_.end();) {
    entry->second.evict_before(get_first_dependency(frame));
    entry = entry->second.empty() ? amodal_histories_.erase(entry) : std::next(entry);
  }
}

FrameRange OfflinePlanner::get_used_frames(const Window& window) const {
  return uses_trajectory() && options_.recrop && window.pass == 1 ? window.frames
                                                                  : window.output_frames;
}

// The last window ends at the last frame, and outputs the frames that it shares with the previous
// window.
void OfflinePlanner::plan_windows() {
  const FrameRange last = get_window_ending_at(std::max(frames_.frame_count(), options_.length));
  const bool end_is_known = finished_ || options_.length > 0;
  while (planned_end_ < frames_.frame_count()) {
    const FrameRange frames =
        planned_end_ < last.begin ? FrameRange{planned_end_, planned_end_ + window_length_} : last;
    if (frames.end > (end_is_known ? frames_.frame_count() : last.begin)) break;
    const FrameRange output_frames{
        planned_end_, planned_end_ < last.begin ? std::min(frames.end, last.begin) : last.end};
    for (const auto& [object_id, history] : histories_) {
      if (history.boxes.has_box_in(frames))
        queue_.add_window(object_id, frames, output_frames, output_frames.size());
    }
    planned_end_ = output_frames.end;
  }
  for (const auto& entry : histories_) unblock_windows(entry.first);
}

void OfflinePlanner::on_first_pass_done(WindowId window_id, const std::vector<Box>& amodal_boxes) {
  if (uses_trajectory()) return recrop_from_own_pass(window_id, amodal_boxes);
  Window& window = queue_.at(window_id);
  FrameIndex frame = window.output_frames.begin;
  for (const Box& box : amodal_boxes) amodal_histories_[window.object_id].add(frame++, box);
  window.pass = 2;
  window.state = Window::State::kBlocked;
  unblock_windows(window.object_id);
}

void OfflinePlanner::unblock_windows(ObjectId object_id) {
  // Iterate over a copy, because skipping a second pass removes its window.
  for (const WindowId window_id : std::vector<WindowId>(queue_.get_window_ids(object_id))) {
    Window& window = queue_.at(window_id);
    if (window.state != Window::State::kBlocked) continue;
    if (window.pass == 1) {
      const FrameIndex horizon = get_first_pass_horizon(window);
      if (finished_ || horizon <= frames_.frame_count())
        queue_.enqueue(window_id, compute_first_pass_crops(window, window.frames, horizon));
    } else if (are_first_passes_done(object_id, window.frames)) {
      const BoxHistory& boxes = amodal_histories_.at(object_id);
      if (are_first_passes_done(object_id, boxes.get_dependency_range(window.frames))) {
        queue_.start_second_pass(window_id, generate_crops_(boxes, window.frames),
                                 options_.recrop_tolerance);
      }
    }
  }
}

// Returns the end of the frames that determine the window's first-pass crops.
FrameIndex OfflinePlanner::get_first_pass_horizon(const Window& window) const {
  const ObjectHistory& history = histories_.at(window.object_id);
  const FrameIndex horizon = history.boxes.get_dependency_range(window.frames).end,
                   last = window.frames.end - 1;
  if (!uses_trajectory()) return horizon;
  const auto last_state =
      history.trajectory.estimate_state(last, frames_.get_camera_shift(last), last + 1, false);
  return last_state && last_state->visible_fraction > 0.9 ? horizon
                                                          : horizon + kLookaheadFrames / 2;
}

bool OfflinePlanner::are_first_passes_done(ObjectId object_id,
                                           const FrameRange& dependencies) const {
  if (!finished_ && dependencies.end > planned_end_) return false;
  const auto& window_ids = queue_.get_window_ids(object_id);
  return std::none_of(window_ids.begin(), window_ids.end(), [&](WindowId window_id) {
    const Window& other = queue_.at(window_id);
    return other.finished_pass == 0 && other.output_frames.overlaps(dependencies);
  });
}

}  // namespace occjepa
