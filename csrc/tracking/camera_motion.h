// Estimates camera motion as one global translation per frame.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/geometry.h"

namespace occjepa {

// A subsampled frame, a few hundred pixels on each side: uint8 [height, width, 3], with strides in
// bytes.
struct ImageView {
  const std::uint8_t* data;
  int height, width;
  std::ptrdiff_t row_stride, column_stride, channel_stride;
};

// Coarse-to-fine matching of consecutive frames. It keeps the last frame between calls.
class CameraMotionEstimator {
 public:
  // Returns the background's cumulative shift for each of `frames`, relative to the first frame of
  // the first call, in pixels of the subsampled frames.
  std::vector<Vec2> estimate_shifts(const std::vector<ImageView>& frames, int max_threads);

 private:
  struct GrayImage {
    int height = 0, width = 0;
    std::vector<std::uint8_t> pixels;

    GrayImage downsample() const;
    // Returns the mean absolute difference from `previous` translated by (dy, dx).
    double compute_difference(const GrayImage& previous, int dy, int dx) const;
  };

  // Finest level first; empty if the frame is too small to match.
  using Pyramid = std::vector<GrayImage>;

  static Pyramid build_pyramid(const ImageView& frame);
  static Vec2 estimate_shift(const Pyramid& previous, const Pyramid& current);

  Pyramid previous_pyramid_;
  Vec2 total_shift_{};
};

}  // namespace occjepa
