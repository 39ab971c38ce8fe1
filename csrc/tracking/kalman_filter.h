// Estimates an object's amodal position, size and velocity from its visible part.
#pragma once

#include <array>

#include "common/geometry.h"

namespace occjepa {

inline double square(double x) { return x * x; }

// The box corners and the area of a visible mask, in camera-compensated working pixels.
struct Measurement {
  Vec2 low, high;
  double area;
};

// A constant-velocity Kalman filter per axis, with a running estimate of amodal size and area.
class KalmanFilter {
 public:
  explicit KalmanFilter(const Measurement& initial);

  // The prediction step: advances the state by `frame_count` frames.
  void predict(double frame_count);
  // The update step, with a measurement that may be truncated by an occluder.
  void update(const Measurement& measurement);
  // Fuses this estimate with one for the same frame that was filtered backward from later frames.
  void fuse_backward(const KalmanFilter& backward);

  Vec2 center() const { return {axes_[0].center, axes_[1].center}; }
  Vec2 size() const { return {axes_[0].size, axes_[1].size}; }
  // Returns the standard deviation of the center on the less certain axis.
  double get_position_std() const;
  double area() const { return area_; }
  // Returns the distance of `measurement` from the predicted box, in standard deviations.
  double compute_gating_distance(const Measurement& measurement) const;

 private:
  // The state and covariance along one axis.
  struct Axis {
    double center, size, velocity = 0;
    double center_variance = 0, covariance = 0, velocity_variance = 0;

    void apply_innovation(double innovation, double variance);
  };

  double get_scale() const;
  void update_size(const Measurement& measurement);

  std::array<Axis, 2> axes_;
  double area_;
  double frames_since_unoccluded_ = 0;
};

}  // namespace occjepa
