#include "scheduler/crop_rule.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace occjepa {
namespace {

constexpr double kSmoothingStd = 3;  // the Gaussian's standard deviation, in frames
// Relative to the side of the unsmoothed request, whose box extends 0.25 from the center.
constexpr double kMinSideRatio = 0.75, kMaxSideRatio = 3, kMinHalfSideRatio = 0.33;

// The visible fractions at which a crop starts to widen, and at which it covers the amodal box.
constexpr double kWidenStartFraction = 0.7, kWidenEndFraction = 0.35;

const std::array<double, kMaxWindowLength> kWeightAtDistance = [] {
  std::array<double, kMaxWindowLength> weights{};
  for (std::size_t i = 0; i < weights.size(); ++i) {
    weights[i] = std::exp(-0.5 * std::pow(static_cast<double>(i) / kSmoothingStd, 2));
  }
  return weights;
}();

// Evaluates a weighted linear fit at `index`. A weighted mean would lag at the window's ends.
CropRequest smooth_request(const std::vector<CropRequest>& requests, std::size_t index) {
  const auto weight = [&](std::size_t i) {
    return kWeightAtDistance[i < index ? index - i : i - index];
  };
  const auto time = [&](std::size_t i) {
    return static_cast<double>(i) - static_cast<double>(index);
  };
  double weight_sum = 0, first_moment = 0, second_moment = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    weight_sum += weight(i);
    first_moment += weight(i) * time(i);
    second_moment += weight(i) * time(i) * time(i);
  }
  const double scale = 1 / (weight_sum * second_moment - first_moment * first_moment);
  const CropRequest& original = requests[index];
  CropRequest delta{0, 0, 0};  // relative, so that rounding cannot move a static object's crop
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const double blend_weight = weight(i) * (second_moment - first_moment * time(i)) * scale;
    delta.center_y += blend_weight * (requests[i].center_y - original.center_y);
    delta.center_x += blend_weight * (requests[i].center_x - original.center_x);
    delta.side += blend_weight * (requests[i].side - original.side);
  }
  const double side = std::clamp(original.side + delta.side, kMinSideRatio * original.side,
                                 kMaxSideRatio * original.side);
  const double max_offset = side / 2 - kMinHalfSideRatio * original.side;
  return {original.center_y + std::clamp(delta.center_y, -max_offset, max_offset),
          original.center_x + std::clamp(delta.center_x, -max_offset, max_offset), side};
}

}  // namespace

Box select_crop_box(const TrackState& state, const Box& visible) {
  if (visible.empty()) return state.to_box();
  const double blend_weight = std::clamp(
      (kWidenStartFraction - state.visible_fraction) / (kWidenStartFraction - kWidenEndFraction),
      0.0, 1.0);
  const auto lerp = [&](int original, int amodal) {
    return original + static_cast<int>(std::lround(blend_weight * (amodal - original)));
  };
  const Box amodal = state.to_box().union_with(visible);
  return {lerp(visible.y0, amodal.y0), lerp(visible.x0, amodal.x0), lerp(visible.y1, amodal.y1),
          lerp(visible.x1, amodal.x1)};
}

Crops CropGenerator::operator()(const BoxHistory& boxes, const FrameRange& frames,
                                FrameIndex horizon) const {
  const std::vector<CropRequest> requests = boxes.get_crop_requests(frames, horizon);
  const bool smooth = rule != CropRule::kPaper && requests.size() >= 3;
  Crops crops;
  crops.reserve(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const CropRequest request = smooth ? smooth_request(requests, i) : requests[i];
    crops.push_back(rule == CropRule::kRemembered ? geometry.fit_extended_crop(request)
                                                  : geometry.fit_crop(request));
  }
  return crops;
}

}  // namespace occjepa
