#include "tracking/kalman_filter.h"

#include <algorithm>
#include <cmath>

namespace occjepa {
namespace {

// Standard deviations, as fractions of the object's size.
constexpr double kEdgeStd = 0.06, kAccelerationStd = 0.012, kInitialVelocityStd = 0.5;
// A smaller measurement is treated as the unoccluded object at a greater distance if it keeps these
// fractions of the size and the density.
constexpr double kMinScaleRatio = 0.8, kMinDensityRatio = 0.77;
constexpr double kUnoccludedAreaRatio = 0.77;  // of the estimated amodal area
// The per-frame gains of the area and the size for an unoccluded measurement, and for any
// measurement.
constexpr double kAreaGain = 0.6, kSizeGain = 0.5, kMinGain = 0.003;
// The standard deviations of position and velocity that each pixel of growth adds.
constexpr double kGrowthPositionStd = 0.5, kGrowthVelocityStd = 0.08;

double compute_ramp(double x, double from, double to) {
  return std::clamp((x - from) / (to - from), 0.0, 1.0);
}

}  // namespace

KalmanFilter::KalmanFilter(const Measurement& initial) : area_(initial.area) {
  for (std::size_t i = 0; i < 2; ++i) {
    axes_[i] = {(initial.low[i] + initial.high[i]) / 2, initial.high[i] - initial.low[i]};
  }
  for (Axis& axis : axes_) {
    axis.center_variance = square(kEdgeStd * get_scale());
    axis.velocity_variance = square(kInitialVelocityStd * get_scale());
  }
}

double KalmanFilter::get_scale() const {
  return std::max(4.0, std::sqrt(axes_[0].size * axes_[1].size));
}

double KalmanFilter::get_position_std() const {
  return std::sqrt(std::max(axes_[0].center_variance, axes_[1].center_variance));
}

void KalmanFilter::predict(double frame_count) {
  const double noise = square(kAccelerationStd * get_scale()), t = frame_count;
  for (Axis& axis : axes_) {
    axis.center += t * axis.velocity;
    axis.center_variance +=
        t * (2 * axis.covariance + t * (axis.velocity_variance + t * noise / 3));
    axis.covariance += t * (axis.velocity_variance + t * noise / 2);
    axis.velocity_variance += t * noise;
  }
  frames_since_unoccluded_ += frame_count;
}

void KalmanFilter::Axis::apply_innovation(double innovation, double variance) {
  const double innovation_variance = center_variance + variance;
  center += center_variance / innovation_variance * innovation;
  velocity += covariance / innovation_variance * innovation;
  velocity_variance -= covariance * covariance / innovation_variance;
  covariance *= variance / innovation_variance;
  center_variance *= variance / innovation_variance;
}

// Distance shrinks an object equally along both axes, whereas occlusion rarely does.
void KalmanFilter::update_size(const Measurement& measurement) {
  const Vec2 extent{measurement.high[0] - measurement.low[0],
                    measurement.high[1] - measurement.low[1]};
  const double scale_ratio = std::max(extent[0] / axes_[0].size, extent[1] / axes_[1].size);
  if (scale_ratio < 1 && scale_ratio > kMinScaleRatio &&
      measurement.area > kMinDensityRatio * area_ * scale_ratio * scale_ratio) {
    area_ *= scale_ratio * scale_ratio;
    for (Axis& axis : axes_) axis.size *= scale_ratio;
  }
  const double unoccluded_weight = compute_ramp(measurement.area / area_, kUnoccludedAreaRatio, 1);
  area_ = std::max(measurement.area,
                   area_ + (kAreaGain * unoccluded_weight + kMinGain) * (measurement.area - area_));
  for (std::size_t i = 0; i < 2; ++i) {
    Axis& axis = axes_[i];
    const double growth = extent[i] - axis.size;
    axis.size += growth * (growth > 0 ? 1 : kSizeGain * unoccluded_weight + kMinGain);
    // The object is emerging from an occluder, so the earlier center estimate was biased.
    if (growth > 0) axis.center_variance += square(kGrowthPositionStd * growth);
  }
  frames_since_unoccluded_ *= 1 - unoccluded_weight;
}

void KalmanFilter::update(const Measurement& measurement) {
  const double previous_scale = get_scale();
  update_size(measurement);
  const double visible_fraction = measurement.area / area_;
  for (std::size_t i = 0; i < 2; ++i) {
    Axis& axis = axes_[i];
    axis.velocity_variance +=
        square(kGrowthVelocityStd * std::max(0.0, get_scale() - previous_scale));
    // Either edge may belong to the object or to an occluder. The edge nearer its predicted
    // position is more likely the object's. If both are far inside the predicted box, neither is
    // informative.
    const double noise = square(kEdgeStd * get_scale() * (1 + (1 - visible_fraction)));
    const double variance = axis.center_variance + noise;
    const double low_innovation = measurement.low[i] + axis.size / 2 - axis.center;
    const double high_innovation = measurement.high[i] - axis.size / 2 - axis.center;
    if (low_innovation <= 0 || high_innovation >= 0) {
      axis.apply_innovation(low_innovation <= 0 ? low_innovation : high_innovation, noise);
      continue;
    }
    const double low_likelihood = std::exp(-square(low_innovation) / (2 * variance)),
                 high_likelihood = std::exp(-square(high_innovation) / (2 * variance));
    const double total_likelihood = low_likelihood + high_likelihood + 1e-9;
    axis.apply_innovation(
        (low_likelihood * low_innovation + high_likelihood * high_innovation) / total_likelihood,
        noise * (1 + 1 / total_likelihood));
  }
}

double KalmanFilter::compute_gating_distance(const Measurement& measurement) const {
  double max_distance = 0;
  for (std::size_t i = 0; i < 2; ++i) {
    const Axis& axis = axes_[i];
    const double offset = std::abs((measurement.low[i] + measurement.high[i]) / 2 - axis.center) -
                          std::abs(axis.size - (measurement.high[i] - measurement.low[i])) / 2;
    max_distance = std::max(max_distance,
                            offset / std::sqrt(axis.center_variance + square(0.25 * get_scale())));
  }
  return max_distance;
}

void KalmanFilter::fuse_backward(const KalmanFilter& backward) {
  // The direction that measured more of the object, more recently, has the better size estimate.
  const auto get_weight = [](const KalmanFilter& estimate) {
    return square(estimate.area_) / (0.5 + estimate.frames_since_unoccluded_);
  };
  const double backward_weight = get_weight(backward) / (get_weight(*this) + get_weight(backward));
  area_ += backward_weight * (backward.area_ - area_);
  frames_since_unoccluded_ = std::min(frames_since_unoccluded_, backward.frames_since_unoccluded_);
  for (std::size_t i = 0; i < 2; ++i) {
    Axis &forward = axes_[i], other = backward.axes_[i];
    const double size = forward.size + backward_weight * (other.size - forward.size);
    for (Axis* estimate : {&forward, &other})
      estimate->center_variance += square(std::max(0.0, size - estimate->size));
    forward.size = size;
    // The backward filter's velocity has the opposite sign.
    const double position_error = other.center - forward.center,
                 velocity_error = -other.velocity - forward.velocity;
    const double a = forward.center_variance + other.center_variance,
                 b = forward.covariance - other.covariance,
                 c = forward.velocity_variance + other.velocity_variance;
    const double position_gain =
        (forward.center_variance * c - forward.covariance * b) / (a * c - b * b);
    const double velocity_gain =
        (forward.covariance * a - forward.center_variance * b) / (a * c - b * b);
    forward.center += position_gain * position_error + velocity_gain * velocity_error;
    forward.center_variance -=
        position_gain * forward.center_variance + velocity_gain * forward.covariance;
  }
}

}  // namespace occjepa
