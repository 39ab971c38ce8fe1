#include "scheduler/box_history.h"

#include <algorithm>
#include <iterator>

namespace occjepa {

void BoxHistory::add(FrameIndex frame, const Box& box) {
  if (!box.empty()) boxes_[frame] = box;
}

void BoxHistory::merge(const BoxHistory& other) {
  for (const auto& [frame, box] : other.boxes_) boxes_[frame] = box;
}

void BoxHistory::evict_before(FrameIndex frame) {
  boxes_.erase(boxes_.begin(), boxes_.lower_bound(frame));
}

bool BoxHistory::has_box_in(const FrameRange& frames) const {
  const auto first = boxes_.lower_bound(frames.begin);
  return first != boxes_.end() && first->first < frames.end;
}

FrameRange BoxHistory::get_dependency_range(const FrameRange& window) const {
  const auto first = boxes_.lower_bound(window.begin), after = boxes_.lower_bound(window.end);
  const FrameIndex last = std::prev(after)->first;
  FrameRange range = window;
  if (first->first > window.begin) {
    range.begin = first->first - get_max_dependency_gap(window.size()) - 1;
    if (first != boxes_.begin()) range.begin = std::max(range.begin, std::prev(first)->first);
  }
  if (last + 1 < window.end) {
    range.end = last + get_max_dependency_gap(window.size()) + 2;
    if (after != boxes_.end()) range.end = std::min(range.end, after->first + 1);
  }
  return range;
}

std::vector<CropRequest> BoxHistory::get_crop_requests(const FrameRange& window,
                                                       FrameIndex horizon) const {
  std::vector<CropRequest> requests;
  requests.reserve(static_cast<std::size_t>(window.size()));
  for (FrameIndex frame = window.begin; frame < window.end; ++frame) {
    requests.push_back(interpolate_request(frame, horizon));
  }
  return requests;
}

CropRequest BoxHistory::interpolate_request(FrameIndex frame, FrameIndex horizon) const {
  const auto next = boxes_.upper_bound(frame);
  if (next == boxes_.begin()) return CropRequest::from_box(next->second);
  const auto previous = std::prev(next);
  const CropRequest from = CropRequest::from_box(previous->second);
  if (previous->first == frame || next == boxes_.end() || next->first >= horizon) return from;

  const CropRequest to = CropRequest::from_box(next->second);
  const FrameIndex elapsed = frame - previous->first, distance = next->first - previous->first;
  if (distance - 1 > kMaxGapFrames) return 2 * elapsed <= distance ? from : to;
  const auto lerp = [&](double a, double b) {
    return (b - a) / static_cast<double>(distance) * static_cast<double>(elapsed) + a;
  };
  return {lerp(from.center_y, to.center_y), lerp(from.center_x, to.center_x),
          lerp(from.side, to.side)};
}

}  // namespace occjepa
