#include "tracking/trajectory.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace occjepa {
namespace {

constexpr double kOccludedFraction = 0.6;    // a lower visible fraction implies an occluder
constexpr double kMinFractionInFrame = 0.2;  // of an occluded object's box, per axis
constexpr double kMaxGatingDistance = 6;
constexpr int kMaxSamples = 32;

Measurement make_measurement(const Box& box, double area, const Vec2& camera_shift) {
  return {{box.y0 - camera_shift[0], box.x0 - camera_shift[1]},
          {box.y1 - camera_shift[0], box.x1 - camera_shift[1]},
          area};
}

KalmanFilter predict_copy(KalmanFilter filter, FrameIndex frame_count) {
  filter.predict(static_cast<double>(frame_count));
  return filter;
}

}  // namespace

Box TrackState::to_box() const {
  const auto round_edge = [&](std::size_t i, double side) {
    return static_cast<int>(std::lround(center[i] + side * size[i] / 2));
  };
  return {round_edge(0, -1), round_edge(1, -1), std::max(round_edge(0, 1), round_edge(0, -1) + 1),
          std::max(round_edge(1, 1), round_edge(1, -1) + 1)};
}

Measurement Trajectory::Entry::to_measurement() const {
  return make_measurement(box, area, camera_shift);
}

void Trajectory::add_observation(FrameIndex frame, const Box& box, double area,
                                 const Vec2& camera_shift) {
  if (box.empty()) return;
  Entry entry{
      box, box, area, camera_shift, KalmanFilter(make_measurement(box, area, camera_shift)), frame};
  if (continues_segment(frame, entry)) {
    const auto& [last_frame, last] = *entries_.rbegin();
    entry.forward = predict_copy(last.forward, frame - last_frame);
    entry.forward.update(entry.to_measurement());
    entry.segment_start = last.segment_start;
  }
  entries_.insert_or_assign(frame, entry);
}

void Trajectory::set_amodal_box(FrameIndex frame, const Box& box) {
  if (const auto it = entries_.find(frame); it != entries_.end())
    it->second.amodal_box = it->second.box.union_with(box);
}

bool Trajectory::continues_segment(FrameIndex frame, const Entry& entry) const {
  if (entries_.empty()) return false;
  const auto& [last_frame, last] = *entries_.rbegin();
  const FrameIndex gap = frame - last_frame - 1;
  if (gap > kMaxGapFrames ||
      predict_copy(last.forward, gap + 1).compute_gating_distance(entry.to_measurement()) >
          kMaxGatingDistance)
    return false;
  if (gap == 0) return true;
  // An object that left at a frame border and returns at any border starts a new segment.
  const auto touches_border = [&](const Box& box) {
    return box.y0 == 0 || box.x0 == 0 || box.y1 == height_ || box.x1 == width_;
  };
  return !touches_border(last.box) || !touches_border(entry.box) ||
         is_in_frame(predict_copy(last.forward, gap), entry.camera_shift);
}

void Trajectory::merge(const Trajectory& other) {
  Entries merged = other.entries_;
  merged.merge(entries_);
  entries_.clear();
  for (const auto& [frame, entry] : merged) {
    add_observation(frame, entry.box, entry.area, entry.camera_shift);
    set_amodal_box(frame, entry.amodal_box);
  }
}

void Trajectory::evict_before(FrameIndex frame) {
  const auto later = entries_.upper_bound(frame);
  if (later != entries_.begin()) entries_.erase(entries_.begin(), std::prev(later));
}

bool Trajectory::is_in_frame(const KalmanFilter& filter, const Vec2& camera_shift) const {
  const Vec2 limits{static_cast<double>(height_), static_cast<double>(width_)};
  for (std::size_t i = 0; i < 2; ++i) {
    const double center = filter.center()[i] + camera_shift[i], size = filter.size()[i];
    const double inside = std::min(center + size / 2, limits[i]) - std::max(center - size / 2, 0.0);
    if (inside < kMinFractionInFrame * std::min(size, limits[i])) return false;
  }
  return true;
}

Trajectory::Entries::const_iterator Trajectory::find_last_used(Entries::const_iterator from,
                                                               FrameIndex horizon) const {
  auto it = std::prev(entries_.lower_bound(std::min(horizon, from->first + kLookaheadFrames + 1)));
  while (it->second.segment_start != from->second.segment_start) --it;
  return it;
}

KalmanFilter Trajectory::filter_backward(Entries::const_iterator to, FrameIndex horizon) const {
  auto it = find_last_used(to, horizon);
  KalmanFilter filter(it->second.to_measurement());
  for (; it != to; --it) {
    filter.predict(static_cast<double>(it->first - std::prev(it)->first));
    filter.update(std::prev(it)->second.to_measurement());
  }
  return filter;
}

std::optional<TrackState> Trajectory::estimate_state(FrameIndex frame, const Vec2& camera_shift,
                                                     FrameIndex horizon, bool live) const {
  const auto next = entries_.upper_bound(frame);
  const auto last = next == entries_.begin() ? entries_.end() : std::prev(next);
  const bool has_last = last != entries_.end(),
             has_next = next != entries_.end() && next->first < horizon;
  const bool is_bridged =
      has_last && has_next && last->second.segment_start == next->second.segment_start;
  const bool is_visible = has_last && last->first == frame;

  std::optional<KalmanFilter> filter;
  auto source = last;
  if (is_visible || is_bridged) {
    filter = predict_copy(last->second.forward, frame - last->first);
    if (is_bridged)
      filter->fuse_backward(
          is_visible ? filter_backward(last, horizon)
                     : predict_copy(filter_backward(next, horizon), next->first - frame));
  } else {
    // Extrapolate from one direction: the nearer one in which the object was becoming occluded.
    const auto try_extrapolate = [&](Entries::const_iterator entry, const KalmanFilter& from,
                                     FrameIndex frame_count) {
      const bool was_occluded =
          entry->second.area < kOccludedFraction * from.area() && frame_count <= kLookaheadFrames;
      if ((live || was_occluded) && is_in_frame(predict_copy(from, frame_count), camera_shift)) {
        filter = predict_copy(from, frame_count);
        source = entry;
      }
    };
    if (has_last) try_extrapolate(last, last->second.forward, frame - last->first);
    if (has_next && !live && (!filter || next->first - frame < frame - last->first)) {
      try_extrapolate(next, filter_backward(next, horizon), next->first - frame);
    }
    if (!filter) return std::nullopt;
  }

  const FrameRange segment{
      source->second.segment_start,
      find_last_used(source == last && is_bridged ? next : source, horizon)->first + 1};
  TrackState state{filter->center(), filter->size(), filter->get_position_std(), filter->area(), 0,
                   segment};
  for (std::size_t i = 0; i < 2; ++i) {
    if (is_visible) {  // the amodal box must contain the visible box
      const Measurement visible = last->second.to_measurement();
      const double size = state.size[i] = std::max(state.size[i], visible.high[i] - visible.low[i]);
      state.center[i] = std::min(std::max(state.center[i], visible.high[i] - size / 2),
                                 visible.low[i] + size / 2);
      state.visible_fraction = std::min(1.0, visible.area / filter->area());
    }
    state.center[i] += camera_shift[i];
  }
  return state;
}

BoxEstimate Trajectory::regress_box(FrameIndex frame, const Vec2& camera_shift,
                                    const TrackState& state) const {
  const auto [first, last] = state.track_segment;
  auto end = entries_.lower_bound(std::clamp(frame + 1, first, last)), begin = end;
  for (int i = 0; i < kMaxSamples / 2 && end != entries_.end() && end->first < last; ++i) ++end;
  const auto count =
      std::min<std::ptrdiff_t>(kLookaheadFrames, kMaxSamples - std::distance(begin, end));
  for (int i = 0; i < count && begin != entries_.begin() && std::prev(begin)->first >= first; ++i)
    --begin;

  std::vector<BoxSample> samples;
  for (; begin != end; ++begin) {
    const auto& [time, entry] = *begin;
    const Vec2 relative_shift{entry.camera_shift[0] - camera_shift[0],
                              entry.camera_shift[1] - camera_shift[1]};
    const Measurement amodal_box = make_measurement(entry.amodal_box, 0, relative_shift);
    samples.push_back({static_cast<double>(time - frame),
                       make_measurement(entry.box, entry.area, relative_shift), amodal_box.low,
                       amodal_box.high});
  }
  return regress_amodal_box(samples, {state.center, state.size}, state.area);
}

double Trajectory::compute_gating_distance(FrameIndex frame, const Box& box, double area,
                                           const Vec2& camera_shift) const {
  if (entries_.empty()) return HUGE_VAL;
  const auto& [last_frame, last] = *entries_.rbegin();
  const double excess_area_log2 = std::max(0.0, std::log2(area / last.forward.area()));
  return std::hypot(predict_copy(last.forward, frame - last_frame)
                        .compute_gating_distance(make_measurement(box, area, camera_shift)),
                    2 * excess_area_log2);
}

}  // namespace occjepa
