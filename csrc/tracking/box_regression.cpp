#include "tracking/box_regression.h"

#include <algorithm>
#include <cmath>

namespace occjepa {
namespace {

// Standard deviations, in units of the object's size and of frames. Only their ratios matter.
constexpr double kPriorCenterStd = 0.5, kVelocityStd = 0.2, kCenterAccelerationStd = 0.006,
                 kPoseCenterStd = 0.07;
constexpr double kPriorSizeStd = 1, kGrowthRateStd = 0.02, kPoseSizeStd = 0.07,
                 kEdgeNoiseStd = 0.01;
// The time constant of a pose's effect on center and size.
constexpr double kPoseTimeConstant = 16;
// An edge's standard deviation per pixel that its box is too small, and per pixel that the model
// added.
constexpr double kTruncationStd = 2.2, kPredictionStd = 1;
constexpr double kPriorWeight = 0.005;      // equals a sample with a visible fraction of 0.4
constexpr double kStaticThreshold = 0.005;  // an edge that moves less than this fraction is static

// Returns the mean size, weighted toward the most visible and the nearest samples.
Vec2 estimate_typical_size(const std::vector<BoxSample>& samples, const Vec2& prior_size,
                           double area) {
  double total = kPriorWeight;
  Vec2 size{total * prior_size[0], total * prior_size[1]};
  for (const auto& [time, visible, low, high] : samples) {
    const double weight = square(square(visible.area / area)) / (4 + std::abs(time));
    total += weight;
    for (std::size_t i = 0; i < 2; ++i) size[i] += weight * (visible.high[i] - visible.low[i]);
  }
  return {size[0] / total, size[1] / total};
}

// Returns the probability that the low edge, rather than the high edge, belongs to an occluder. The
// more static edge is the more likely one.
double estimate_low_edge_occlusion(const std::vector<BoxSample>& samples, std::size_t index,
                                   std::size_t axis, double object_size) {
  const auto get_neighbor = [&](std::size_t i) -> const Measurement& {
    return samples[std::abs(samples[i].time - samples[index].time) <= 4 ? i : index].visible;
  };
  const Measurement &before = get_neighbor(index - std::min<std::size_t>(index, 2)),
                    &after = get_neighbor(std::min(index + 2, samples.size() - 1));
  const double min_motion = square(kStaticThreshold * object_size);
  const double low = square(after.low[axis] - before.low[axis]) + min_motion,
               high = square(after.high[axis] - before.high[axis]) + min_motion;
  return high / (low + high);
}

// `rows` is [count, width] and starts with a square matrix L L^T, of which only the upper triangle
// is read. Multiplies the remaining columns by L^-1, in place.
void whiten_columns(std::vector<double>& rows, std::size_t count, std::size_t width) {
  for (std::size_t i = 0; i < count; ++i) {
    double* row = rows.data() + i * width;
    const double scale = 1 / std::sqrt(row[i]);
    for (std::size_t k = i; k < width; ++k) row[k] *= scale;
    for (std::size_t j = i + 1; j < count; ++j) {
      double* below = rows.data() + j * width;
      const double factor = row[j];
      for (std::size_t k = j; k < width; ++k) below[k] -= factor * row[k];
    }
  }
}

// Returns the prior covariances of the center and of the size between times `a` and `b`.
Vec2 compute_covariances(double a, double b) {
  const double time_gap = std::abs(a - b),
               shared_time = a * b > 0 ? std::min(std::abs(a), std::abs(b)) : 0;
  const double pose_correlation = std::exp(-time_gap / kPoseTimeConstant);
  return {square(kPriorCenterStd) + square(kVelocityStd) * a * b +
              square(kCenterAccelerationStd * shared_time) * (shared_time / 3 + time_gap / 2) +
              square(kPoseCenterStd) * pose_correlation,
          square(kPriorSizeStd) + square(kGrowthRateStd) * a * b +
              square(kPoseSizeStd) * pose_correlation};
}

}  // namespace

BoxEstimate regress_amodal_box(const std::vector<BoxSample>& samples, const BoxEstimate& prior_box,
                               double area) {
  const Vec2 size = estimate_typical_size(samples, prior_box.size, area);
  const double object_size = std::sqrt(size[0] * size[1]);
  // Two rows per sample, for its low and high edge. The columns are the covariances with all edges,
  // the covariances with the queried center and size, and the measured residual.
  const std::size_t count = 2 * samples.size(), width = count + 3;
  const auto get_edge_offset = [](std::size_t edge) { return edge % 2 ? 0.5 : -0.5; };
  std::vector<double> prior(count * width);
  for (std::size_t i = 0; i < count; i += 2) {
    for (std::size_t j = i; j <= count; j += 2) {
      const auto [center_covariance, size_covariance] =
          compute_covariances(samples[i / 2].time, j < count ? samples[j / 2].time : 0);
      for (const std::size_t edge : {i, i + 1}) {
        double* cell = prior.data() + edge * width + j;
        cell[0] = j < count ? center_covariance - get_edge_offset(edge) * size_covariance / 2
                            : center_covariance;
        cell[1] = j < count ? center_covariance + get_edge_offset(edge) * size_covariance / 2
                            : get_edge_offset(edge) * size_covariance;
      }
    }
  }

  BoxEstimate result{prior_box.center, size};
  for (std::size_t axis = 0; axis < 2; ++axis) {
    std::vector<double> rows = prior;
    for (std::size_t edge = 0; edge < count; ++edge) {
      const auto& [time, visible, low, high] = samples[edge / 2];
      const double position = (edge % 2 ? high : low)[axis],
                   predicted_length = position - (edge % 2 ? visible.high : visible.low)[axis];
      const double missing_length = std::max(0.0, size[axis] - (high[axis] - low[axis]));
      const double low_occluded = estimate_low_edge_occlusion(samples, edge / 2, axis, object_size);
      const double occluded = std::pow(edge % 2 ? 1 - low_occluded : low_occluded, 0.2);
      rows[edge * width + edge] +=
          square(kEdgeNoiseStd) + (square(kTruncationStd * missing_length * occluded) +
                                   square(kPredictionStd * predicted_length)) /
                                      (object_size * object_size);
      rows[edge * width + count + 2] =
          position - prior_box.center[axis] - get_edge_offset(edge) * size[axis];
    }
    whiten_columns(rows, count, width);
    for (std::size_t edge = 0; edge < count; ++edge) {
      const double* row = rows.data() + edge * width + count;
      result.center[axis] += row[0] * row[2];
      result.size[axis] += row[1] * row[2];
    }
    result.size[axis] = std::clamp(result.size[axis], size[axis] / 2, 2 * size[axis]);
  }
  return result;
}

}  // namespace occjepa
