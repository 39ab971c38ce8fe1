#include "scheduler/window_queue.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace occjepa {

using State = Window::State;

WindowId WindowQueue::add_window(ObjectId object_id, const FrameRange& frames,
                                 const FrameRange& output_frames, FrameIndex buffer_capacity) {
  Window window{object_id, frames, output_frames, buffer_capacity};
  if (const auto it = priorities_.find(object_id); it != priorities_.end())
    window.priority = it->second;
  pin_frames(window);
  windows_.emplace(next_window_id_, std::move(window));
  window_ids_[object_id].push_back(next_window_id_);
  awaiting_buffer_.insert(next_window_id_);
  return next_window_id_++;
}

void WindowQueue::enqueue(WindowId window_id, Crops crops) {
  at(window_id).crops = std::move(crops);
  at(window_id).state = State::kQueued;
  ready_.insert(get_priority_key(window_id));
}

void WindowQueue::start_second_pass(WindowId window_id, Crops crops, double tolerance) {
  Window& window = at(window_id);
  const auto is_unchanged = [&](const Crop& from, const Crop& to) {
    return is_within_tolerance(from, to, tolerance);
  };
  if (!std::equal(window.crops.begin(), window.crops.end(), crops.begin(), is_unchanged)) {
    return enqueue(window_id, std::move(crops));
  }
  window.state = State::kDone;
  emit_if_complete(window_id);
}

void WindowQueue::move_window(WindowId window_id, const FrameRange& frames,
                              const FrameRange& output_frames) {
  Window& window = at(window_id);
  unpin_frames(window);
  window.frames = frames;
  window.output_frames = output_frames;
  pin_frames(window);
}

void WindowQueue::skip(WindowId window_id) {
  ready_.erase(get_priority_key(window_id));
  at(window_id).shed_flags = kSkipped;
  emit_result(window_id);
}

void WindowQueue::skip(ObjectId object_id, const FrameRange& frames) {
  results_.push_back({object_id, frames, kSkipped, {}, 0});
}

void WindowQueue::set_priority(ObjectId object_id, int priority) {
  priorities_.erase(object_id);
  if (priority != 0) priorities_[object_id] = priority;
}

std::vector<FrameIndex> WindowQueue::get_buffer_requests() const {
  std::vector<FrameIndex> capacities;
  for (const WindowId window_id : awaiting_buffer_)
    capacities.push_back(at(window_id).buffer_capacity);
  return capacities;
}

void WindowQueue::assign_buffers(const std::vector<Address>& buffers) {
  if (buffers.size() != awaiting_buffer_.size()) {
    throw std::invalid_argument("buffers must have one address per request (" +
                                std::to_string(awaiting_buffer_.size()) + "), got " +
                                std::to_string(buffers.size()));
  }
  auto buffer = buffers.begin();
  for (const WindowId window_id : std::exchange(awaiting_buffer_, {}))
    at(window_id).logits = *buffer++;
}

WindowId WindowQueue::pop() {
  const WindowId window_id = std::get<2>(*ready_.begin());
  ready_.erase(ready_.begin());
  at(window_id).state = State::kRunning;
  ++running_count_;
  return window_id;
}

void WindowQueue::requeue(WindowId window_id) {
  --running_count_;
  enqueue(window_id, at(window_id).crops);
}

void WindowQueue::finish_pass(WindowId window_id) {
  --running_count_;
  at(window_id).finished_pass = at(window_id).pass;
  at(window_id).state = State::kDone;
}

void WindowQueue::commit_logits(WindowId window_id, int pass) {
  const auto it = windows_.find(window_id);
  if (it == windows_.end() || it->second.finished_pass != pass) return;
  it->second.committed_pass = pass;
  emit_if_complete(window_id);
}

std::vector<WindowResult> WindowQueue::pop_results() { return std::exchange(results_, {}); }

std::vector<ObjectId> WindowQueue::get_object_ids() const {
  std::vector<ObjectId> object_ids;
  for (const auto& entry : window_ids_) object_ids.push_back(entry.first);
  return object_ids;
}

const std::vector<WindowId>& WindowQueue::get_window_ids(ObjectId object_id) const {
  static const std::vector<WindowId> kNoWindows;
  const auto it = window_ids_.find(object_id);
  return it == window_ids_.end() ? kNoWindows : it->second;
}

FrameIndex WindowQueue::get_first_input_frame(FrameIndex limit) const {
  return input_begins_.empty() ? limit : std::min(limit, *input_begins_.begin());
}

FrameIndex WindowQueue::get_first_output_frame(FrameIndex limit) const {
  return output_begins_.empty() ? limit : std::min(limit, *output_begins_.begin());
}

// Second passes run first, because they finish a result and release its frames.
WindowQueue::PriorityKey WindowQueue::get_priority_key(WindowId window_id) const {
  return {-at(window_id).pass, -std::int64_t{at(window_id).priority}, window_id};
}

void WindowQueue::emit_if_complete(WindowId window_id) {
  const Window& window = at(window_id);
  if (window.state == State::kDone && window.committed_pass == window.finished_pass)
    emit_result(window_id);
}

void WindowQueue::emit_result(WindowId window_id) {
  Window& window = at(window_id);
  results_.push_back({window.object_id, window.output_frames, window.shed_flags,
                      std::move(window.predictions), window.logits});
  auto& object_windows = window_ids_.at(window.object_id);
  object_windows.erase(std::find(object_windows.begin(), object_windows.end(), window_id));
  if (object_windows.empty()) window_ids_.erase(window.object_id);
  unpin_frames(window);
  awaiting_buffer_.erase(window_id);
  windows_.erase(window_id);
}

void WindowQueue::pin_frames(const Window& window) {
  input_begins_.insert(window.frames.begin);
  output_begins_.insert(window.output_frames.begin);
}

void WindowQueue::unpin_frames(const Window& window) {
  input_begins_.erase(input_begins_.find(window.frames.begin));
  output_begins_.erase(output_begins_.find(window.output_frames.begin));
}

}  // namespace occjepa
