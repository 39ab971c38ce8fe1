#include "tracking/camera_motion.h"

#include <algorithm>
#include <cmath>

#include "common/thread_pool.h"

namespace occjepa {
namespace {

constexpr int kLevels = 3, kCoarseSearchRadius = 4;
constexpr int kMinSide = 12;  // of the coarsest pyramid level
// Copying this many bytes takes as long as either parallel loop's body.
constexpr std::size_t kCostBytesPerFrame = 200 << 10;
// A shift must reduce the difference to this fraction of that of a zero shift. Otherwise it is
// attributed to a large moving object.
constexpr double kMaxDifferenceRatio = 0.85;

// Fits a V to three equally spaced values, and returns its minimum's offset in [-0.5, 0.5].
double find_subpixel_minimum(double previous, double center, double next) {
  const double slope = std::max(previous, next) - center;
  return slope > 0 ? std::clamp((previous - next) / (2 * slope), -0.5, 0.5) : 0;
}

}  // namespace

CameraMotionEstimator::GrayImage CameraMotionEstimator::GrayImage::downsample() const {
  GrayImage half{height / 2, width / 2,
                 std::vector<std::uint8_t>(static_cast<std::size_t>(height / 2 * (width / 2)))};
  for (int y = 0; y < half.height; ++y) {
    const std::uint8_t *top = pixels.data() + 2 * y * width, *bottom = top + width;
    std::uint8_t* out = half.pixels.data() + y * half.width;
    for (int x = 0, end = half.width; x < end; ++x) {
      out[x] = static_cast<std::uint8_t>(
          (top[2 * x] + top[2 * x + 1] + bottom[2 * x] + bottom[2 * x + 1] + 2) / 4);
    }
  }
  return half;
}

double CameraMotionEstimator::GrayImage::compute_difference(const GrayImage& previous, int dy,
                                                            int dx) const {
  const int rows = height - std::abs(dy), columns = width - std::abs(dx);
  int total = 0;
  for (int y = 0; y < rows; ++y) {
    const std::uint8_t* current = pixels.data() + (y + std::max(dy, 0)) * width + std::max(dx, 0);
    const std::uint8_t* previous_row =
        previous.pixels.data() + (y + std::max(-dy, 0)) * width + std::max(-dx, 0);
    for (int x = 0; x < columns; ++x) total += std::abs(current[x] - previous_row[x]);
  }
  return static_cast<double>(total) / (rows * columns);
}

CameraMotionEstimator::Pyramid CameraMotionEstimator::build_pyramid(const ImageView& frame) {
  if (std::min(frame.height, frame.width) < kMinSide << kLevels) return {};
  GrayImage gray{frame.height, frame.width,
                 std::vector<std::uint8_t>(static_cast<std::size_t>(frame.height * frame.width))};
  for (int y = 0; y < frame.height; ++y) {
    const std::uint8_t* source = frame.data + y * frame.row_stride;
    std::uint8_t* out = gray.pixels.data() + y * frame.width;
    for (int x = 0, end = frame.width; x < end; ++x, source += frame.column_stride) {
      out[x] = source[frame.channel_stride];  // green, in RGB and in BGR
    }
  }
  Pyramid pyramid{gray.downsample()};
  while (pyramid.size() < kLevels) pyramid.push_back(pyramid.back().downsample());
  return pyramid;
}

Vec2 CameraMotionEstimator::estimate_shift(const Pyramid& previous, const Pyramid& current) {
  if (previous.empty() || current.empty()) return {};
  int dy = 0, dx = 0;
  double min_difference = 0;
  for (std::size_t level = kLevels; level-- > 0;) {
    const int radius = level == kLevels - 1 ? kCoarseSearchRadius : 1, y0 = dy *= 2, x0 = dx *= 2;
    min_difference = current[level].compute_difference(previous[level], y0, x0);
    for (int y = y0 - radius; y <= y0 + radius; ++y) {
      for (int x = x0 - radius; x <= x0 + radius; ++x) {
        const double difference = current[level].compute_difference(previous[level], y, x);
        if (difference < min_difference) min_difference = difference, dy = y, dx = x;
      }
    }
  }
  const auto get_difference = [&](int y, int x) {
    return current[0].compute_difference(previous[0], y, x);
  };
  if (const double static_difference = get_difference(0, 0);
      min_difference > kMaxDifferenceRatio * static_difference)
    min_difference = static_difference, dy = dx = 0;
  return {2 * (dy + find_subpixel_minimum(get_difference(dy - 1, dx), min_difference,
                                          get_difference(dy + 1, dx))),
          2 * (dx + find_subpixel_minimum(get_difference(dy, dx - 1), min_difference,
                                          get_difference(dy, dx + 1)))};
}

std::vector<Vec2> CameraMotionEstimator::estimate_shifts(const std::vector<ImageView>& frames,
                                                         int max_threads) {
  const int thread_count = choose_thread_count(frames.size() * kCostBytesPerFrame, max_threads);
  std::vector<Pyramid> pyramids(1 + frames.size());
  pyramids[0] = std::move(previous_pyramid_);
  parallel_for(frames.size(), thread_count,
               [&](std::size_t t) { pyramids[t + 1] = build_pyramid(frames[t]); });
  std::vector<Vec2> shifts(frames.size());
  parallel_for(frames.size(), thread_count,
               [&](std::size_t t) { shifts[t] = estimate_shift(pyramids[t], pyramids[t + 1]); });
  for (Vec2& shift : shifts)
    shift = total_shift_ = {total_shift_[0] + shift[0], total_shift_[1] + shift[1]};
  previous_pyramid_ = std::move(pyramids.back());
  return shifts;
}

}  // namespace occjepa
