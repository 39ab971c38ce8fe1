#include "scheduler/live_planner.h"

#include <stdexcept>
#include <string>

#include "scheduler/load_shedding.h"

namespace occjepa {

LivePlanner::LivePlanner(int window, const Geometry& geometry, const SessionOptions& options,
                         const FrameStore& frames, WindowQueue& queue)
    : Planner(window, geometry, options, frames, queue) {
  if (options.stride < 1 || options.lookahead < 0 || options.stride + options.lookahead > window) {
    throw std::invalid_argument("stride >= 1 and lookahead >= 0 must sum to at most " +
                                std::to_string(window) + ", got " + std::to_string(options.stride) +
                                " and " + std::to_string(options.lookahead));
  }
}

std::vector<ObjectId> LivePlanner::on_frames_added(const std::vector<Observation>& observations) {
  record_observations(observations);
  for (const Observation& observation : observations)
    last_visible_frames_[observation.object_id] = observation.frame;
  while (planned_end_ + options_.stride + options_.lookahead <= frames_.frame_count()) {
    const FrameIndex output_end = planned_end_ + options_.stride;
    plan_windows(get_window_ending_at(output_end + options_.lookahead), output_end);
  }
  return remove_expired_objects();
}

void LivePlanner::finish_input() {
  if (planned_end_ < frames_.frame_count())
    plan_windows(get_window_ending_at(frames_.frame_count()), frames_.frame_count());
}

bool LivePlanner::can_accept_frames() const {
  return options_.shed_load || planned_end_ - get_finalized_end() <= options_.stride;
}

std::vector<ObjectId> LivePlanner::remove_expired_objects() {
  std::vector<ObjectId> expired;
  for (const auto& [object_id, frame] : last_visible_frames_) {
    if (frames_.frame_count() - 1 - frame > options_.expire_after) expired.push_back(object_id);
  }
  for (const ObjectId object_id : expired) last_visible_frames_.erase(object_id);
  return expired;
}

void LivePlanner::retire_object(ObjectId object_id, std::optional<ObjectId> successor_id) {
  Planner::retire_object(object_id, successor_id);
  const auto retired = last_visible_frames_.extract(object_id);
  if (retired && successor_id)
    last_visible_frames_[*successor_id] =
        std::max(last_visible_frames_[*successor_id], retired.mapped());
}

void LivePlanner::plan_windows(const FrameRange& frames, FrameIndex output_end) {
  const FrameRange output_frames{planned_end_, output_end};
  const FrameRange recent{std::max(frames.begin, output_frames.begin - options_.expire_after),
                          output_frames.end};
  const bool shed_load = options_.shed_load;
  for (const auto& [object_id, history] : histories_) {
    if (!history.boxes.has_box_in(recent)) continue;
    const std::optional<WindowId> unstarted =
        shed_load ? find_unstarted_window(queue_, object_id) : std::nullopt;
    const WindowId window_id =
        unstarted ? *unstarted
                  : queue_.add_window(object_id, frames, output_frames,
                                      shed_load ? window_length_ : output_frames.size());
    if (unstarted) move_to_newest(queue_, window_id, frames, output_frames.end);
    queue_.enqueue(window_id, compute_first_pass_crops(queue_.at(window_id), frames, frames.end));
  }
  if (shed_load) skip_stale_windows(queue_, frames);
  planned_end_ = output_frames.end;
}

FrameRange LivePlanner::get_used_frames(const Window& window) const {
  return options_.recrop && window.pass == 1 ? window.frames : window.output_frames;
}

void LivePlanner::on_first_pass_done(WindowId window_id, const std::vector<Box>& amodal_boxes) {
  if (!(options_.shed_load && shed_second_pass(queue_, window_id)))
    recrop_from_own_pass(window_id, amodal_boxes);
}

}  // namespace occjepa
