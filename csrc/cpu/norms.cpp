// CPU implementations of kernels/add_norm.py and kernels/group_norm_gelu.py.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/simd.h"

namespace occjepa::cpu {
namespace {

template <typename Value>
void add_norm_row(float* residual, const Value* update, const float* weight, const float* bias,
                  Value* normed, Index width, float epsilon) {
  FloatVector total{}, squared_deviations{};
  for (Index c = 0; c < width; c += kLanes) {
    const FloatVector x = load(residual + c) + load(update + c);
    store(residual + c, x);
    total += x;
  }
  const float mean = reduce_sum(total) / static_cast<float>(width);
  for (Index c = 0; c < width; c += kLanes) {
    const FloatVector centered = load(residual + c) - mean;
    squared_deviations += centered * centered;
  }
  const float scale =
      1 / std::sqrt(reduce_sum(squared_deviations) / static_cast<float>(width) + epsilon);
  for (Index c = 0; c < width; c += kLanes) {
    store(normed + c, (load(residual + c) - mean) * scale * load(weight + c) + load(bias + c));
  }
}

struct Moments {
  double sum = 0, squares = 0;
};

constexpr Index kTilePixels = 128;

// Each tile is accumulated in fp32 relative to its first pixel, which keeps the squares small.
template <typename Value>
void accumulate_moments(const Value* tile, Index pixel_count, Index channel_count,
                        Moments* moments) {
  for (Index c = 0; c < channel_count; c += kLanes) {
    const FloatVector pivot = load(tile + c);
    FloatVector total{}, squares{};
    for (Index pixel = 0; pixel < pixel_count; ++pixel) {
      const FloatVector x = load(tile + pixel * channel_count + c) - pivot;
      total += x;
      squares += x * x;
    }
    for (int i = 0; i < kLanes; ++i) {
      const double shift = pivot[i], total_shift = shift * static_cast<double>(pixel_count);
      moments[c + i].sum += total[i] + total_shift;
      moments[c + i].squares += squares[i] + shift * (2.0 * total[i] + total_shift);
    }
  }
}

template <typename Value>
void normalize_image(Value* image, const float* weight, const float* bias, Index pixel_count,
                     Index channel_count, Index group_count, float epsilon) {
  const auto count = static_cast<std::size_t>(channel_count);
  std::vector<Moments> moments(count);
  for (Index pixel = 0; pixel < pixel_count; pixel += kTilePixels) {
    accumulate_moments(image + pixel * channel_count, std::min(kTilePixels, pixel_count - pixel),
                       channel_count, moments.data());
  }
  std::vector<float> means(count), gains(count);
  const auto group_size = static_cast<std::size_t>(channel_count / group_count);
  for (std::size_t first = 0; first < count; first += group_size) {
    double mean = 0, mean_square = 0;
    const double value_count = static_cast<double>(pixel_count) * static_cast<double>(group_size);
    for (std::size_t c = first; c < first + group_size; ++c) {
      mean += moments[c].sum / value_count;
      mean_square += moments[c].squares / value_count;
    }
    const double scale = 1 / std::sqrt(std::max(mean_square - mean * mean, 0.0) + epsilon);
    for (std::size_t c = first; c < first + group_size; ++c) {
      means[c] = static_cast<float>(mean);
      gains[c] = static_cast<float>(scale * weight[c]);
    }
  }
  const float *mean = means.data(), *gain = gains.data();
  for (Value* pixel = image; pixel < image + pixel_count * channel_count; pixel += channel_count) {
    for (Index c = 0; c < channel_count; c += kLanes) {
      store(pixel + c, gelu((load(pixel + c) - load(mean + c)) * load(gain + c) + load(bias + c)));
    }
  }
}

}  // namespace

// Returns the floats in one vector. Callers must pass channel counts that are multiples of it.
extern "C" int get_lane_count() { return kLanes; }

// Adds `update` to `residual` in place, and writes the layer norm of the sum to `normed`. These are
// [row_count, width]; weight and bias are [width]. `width` must be a multiple of kLanes.
extern "C" void add_norm(float* residual, const void* update, const float* weight,
                         const float* bias, void* normed, Index row_count, Index width,
                         float epsilon, Index is_bf16, Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index row = 0; row < row_count; ++row) {
    const auto run = [&](auto zero) {
      using Value = decltype(zero);
      const Index offset = row * width;
      add_norm_row(residual + offset, static_cast<const Value*>(update) + offset, weight, bias,
                   static_cast<Value*>(normed) + offset, width, epsilon);
    };
    is_bf16 ? run(Bf16{}) : run(float{});
  }
}

// Group norm and GELU of x [image_count, pixel_count, channel_count], in place. weight and bias are
// [channel_count], which must be a multiple of kLanes and of group_count.
extern "C" void group_norm_gelu(void* x, const float* weight, const float* bias, Index image_count,
                                Index pixel_count, Index channel_count, Index group_count,
                                float epsilon, Index is_bf16, Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index image = 0; image < image_count; ++image) {
    const auto run = [&](auto* values) {
      normalize_image(values + image * pixel_count * channel_count, weight, bias, pixel_count,
                      channel_count, group_count, epsilon);
    };
    is_bf16 ? run(static_cast<Bf16*>(x)) : run(static_cast<float*>(x));
  }
}

}  // namespace occjepa::cpu
