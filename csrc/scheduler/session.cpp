#include "scheduler/session.h"

#include <algorithm>

#include "scheduler/live_planner.h"
#include "scheduler/offline_planner.h"

namespace occjepa {

Session::Session(SessionId id, int window, const Geometry& geometry, const SessionOptions& options)
    : id_(id),
      window_length_(static_cast<std::size_t>(window)),
      recrop_(options.recrop),
      geometry_(geometry),
      frames_(geometry) {
  if (options.stride == 0) {
    planner_ = std::make_unique<OfflinePlanner>(window, geometry, options, frames_, queue_);
  } else {
    planner_ = std::make_unique<LivePlanner>(window, geometry, options, frames_, queue_);
  }
}

std::vector<ObjectId> Session::push_frames(const FrameBatch& frames) {
  frames_.add_frames(frames);
  return planner_->on_frames_added(frames.observations);
}

void Session::retire_object(ObjectId object_id, std::optional<ObjectId> successor_id) {
  if (successor_id) frames_.copy_masks(object_id, *successor_id);
  planner_->retire_object(object_id, successor_id);
  queue_.set_priority(object_id, 0);
}

Progress Session::pop_results() {
  const FrameIndex released_end = planner_->get_released_end();
  if (frames_.evict_before(released_end)) planner_->evict_before(released_end);
  return {queue_.pop_results(), get_finalized_end(), released_end};
}

// A short window is padded with its last frame, whose result comes from the last slot.
std::size_t Session::get_slot_index(const Window& window, FrameIndex frame) const {
  return frame == window.frames.end - 1 ? window_length_ - 1
                                        : static_cast<std::size_t>(frame - window.frames.begin);
}

Task Session::pop_task() {
  const WindowId window_id = queue_.pop();
  const Window& window = queue_.at(window_id);
  const auto length = static_cast<int>(window.frames.end - window.frames.begin);
  Task task{id_, window.object_id, window_id, window.pass, window.frames.begin, length, 0};
  const FrameRange used_frames = planner_->get_used_frames(window);
  for (FrameIndex frame = used_frames.begin; frame < used_frames.end; ++frame) {
    task.output_slot_mask |= std::uint64_t{1} << get_slot_index(window, frame);
  }
  if (static_cast<std::size_t>(length) == window_length_) {
    const FrameIndex frames = get_subwindow_length(length);
    const FrameIndex start =
        std::min((used_frames.begin - task.first_frame) / 2 * 2, length - frames);
    if (used_frames.end <= task.first_frame + start + frames && frames > 0)
      task.subwindow_start = static_cast<int>(start);
  }
  return task;
}

void Session::append_slots(const Task& task, StagingLayout& staging,
                           std::vector<Slot>& slots) const {
  const Window& window = queue_.at(task.window_id);
  const auto get_slot_frame = [&](std::size_t slot) {
    return std::min(window.frames.begin + static_cast<FrameIndex>(slot), window.frames.end - 1);
  };
  const std::size_t first = slots.size();
  for (std::size_t i = 0; i < window_length_; ++i) {
    Slot& slot = slots.emplace_back();
    const Crop& crop = window.crops[std::min(i, window.crops.size() - 1)];
    slot.crop_y = crop.y;
    slot.crop_x = crop.x;
    slot.crop_side = crop.side;
    slot.full_side = geometry_.to_full_resolution(crop).side;
    slot.subwindow_start = task.subwindow_start;
    frames_.stage_frame(get_slot_frame(i), staging, slot);
  }
  // Masks are staged after all frames, so that adjacent sources coalesce into one copy.
  for (std::size_t i = 0; i < window_length_; ++i)
    frames_.stage_mask(task.object_id, get_slot_frame(i), staging, slots[first + i]);
}

bool Session::complete_task(const Task& task, const SlotBoxes* slot_boxes) {
  Window& window = queue_.at(task.window_id);
  const FrameRange used_frames = planner_->get_used_frames(window);
  std::vector<Box> amodal_boxes;
  window.predictions.clear();
  for (FrameIndex frame = used_frames.begin; frame < used_frames.end; ++frame) {
    const SlotBoxes& boxes = slot_boxes[get_slot_index(window, frame)];
    const Crop crop = window.crops[static_cast<std::size_t>(frame - window.frames.begin)];
    const Crop full = geometry_.to_full_resolution(crop);
    const Box working = boxes.working.translate(crop.y, crop.x);
    amodal_boxes.push_back(working.union_with(frames_.get_visible_box(task.object_id, frame)));
    if (window.output_frames.overlaps({frame, frame + 1})) {
      window.predictions.push_back({crop, working, boxes.full.translate(full.y, full.x)});
    }
  }
  queue_.finish_pass(task.window_id);
  if (recrop_ && task.pass == 1) planner_->on_first_pass_done(task.window_id, amodal_boxes);
  return window.state != Window::State::kQueued;
}

void Session::append_output_copies(const Task& task, std::size_t first_slot,
                                   std::size_t logit_bytes, std::vector<Copy>& copies) const {
  const Window& window = queue_.at(task.window_id);
  Address address = window.logits;
  for (FrameIndex frame = window.output_frames.begin; frame < window.output_frames.end;
       ++frame, address += logit_bytes) {
    const std::size_t offset = (first_slot + get_slot_index(window, frame)) * logit_bytes;
    if (frame > window.output_frames.begin &&
        copies.back().offset + copies.back().bytes == offset) {
      copies.back().bytes += logit_bytes;
    } else {
      copies.push_back({address, offset, logit_bytes});
    }
  }
}

}  // namespace occjepa
