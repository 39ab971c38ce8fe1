#include "tracking/refiner.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "tracking/grid.h"

namespace occjepa {
namespace {

constexpr int kGridSize = RefinerInput::kGridSize, kArea = kGridSize * kGridSize;
constexpr double kSaturationDistance =
    0.2;  // distances saturate from this fraction of the object's size
constexpr int kFineChannels = 16, kCoarseChannels = 32;  // at 1/2 and 1/4 resolution
constexpr std::size_t kWeightCount = 32'052;

// A GCC and Clang vector type. With plain arrays, they keep the accumulators in memory.
using Float8 = float __attribute__((vector_size(32)));

template <int Side, int Channels>
struct FeatureMap {
  float data[Side][Side][Channels];
};

// Runs layers in order. Each consumes its parameters from the front of the remaining weights.
class LayerRunner {
 public:
  explicit LayerRunner(const float* weights) : next_weights_(weights) {}

  // A convolution with zero padding, followed by ReLU if `apply_relu`.
  template <int Out, int Kernel, int Stride = 1, int Dilation = 1, int Side, int In>
  FeatureMap<Side / Stride, Out> convolve(const FeatureMap<Side, In>& in, bool apply_relu = true) {
    constexpr int kSide = Side / Stride, kVectors = (Out + 7) / 8;
    constexpr int kTileWidth =
        // Cells per iteration, so that the accumulators fill the registers.
        std::min({kSide, 8 / kVectors, 4});
    static constexpr float kZeros[In] = {};
    const float *weights = next_weights_, *bias = weights + Kernel * Kernel * In * Out;
    next_weights_ = bias + Out;
    FeatureMap<kSide, Out> out;
    for (int cell = 0; cell < kSide * kSide; cell += kTileWidth) {
      const int y = cell / kSide, x = cell % kSide;
      Float8 sums[kTileWidth][kVectors] = {};
      for (int k = 0; k < Kernel * Kernel; ++k) {
        const int row = y * Stride + (k / Kernel - (Kernel - 1) / 2) * Dilation;
        if (row < 0 || row >= Side) continue;
        const float* values[kTileWidth];
        for (int i = 0; i < kTileWidth; ++i) {
          const int column = (x + i) * Stride + (k % Kernel - (Kernel - 1) / 2) * Dilation;
          values[i] = column >= 0 && column < Side ? in.data[row][column] : kZeros;
        }
        for (int c = 0; c < In; ++c) {
          for (int v = 0; v < kVectors; ++v) {
            Float8 weight = {};
            std::memcpy(&weight, weights + (k * In + c) * Out + 8 * v,
                        std::min(Out, 8) * sizeof(float));
            for (int i = 0; i < kTileWidth; ++i) sums[i][v] += values[i][c] * weight;
          }
        }
      }
      for (int i = 0; i < kTileWidth; ++i) {
        float* result = out.data[y][x + i];
        for (int v = 0; v < kVectors; ++v) {
          const Float8 sum = sums[i][v];
          std::memcpy(result + 8 * v, &sum, std::min(Out, 8) * sizeof(float));
        }
        for (int c = 0; c < Out; ++c)
          result[c] = std::max(result[c] + bias[c], apply_relu ? 0 : -INFINITY);
      }
    }
    return out;
  }

 private:
  const float* next_weights_;
};

// Adds `source` to `sum`, upsampled by nearest neighbor or, if it has more channels, by pixel
// shuffle.
template <int Side, int Channels, int SourceSide, int SourceChannels>
void add_upsampled(FeatureMap<Side, Channels>& sum,
                   const FeatureMap<SourceSide, SourceChannels>& source) {
  for (int y = 0; y < Side; ++y) {
    for (int x = 0; x < Side; ++x) {
      const float* pixel = source.data[y * SourceSide / Side][x * SourceSide / Side];
      if (SourceChannels > Channels) pixel += (y % 2 * 2 + x % 2) * Channels;
      for (int c = 0; c < Channels; ++c) sum.data[y][x][c] += pixel[c];
    }
  }
}

template <int Side, int Channels>
FeatureMap<1, Channels> global_average_pool(const FeatureMap<Side, Channels>& image) {
  FeatureMap<1, Channels> mean{};
  for (int i = 0; i < Side * Side; ++i) {
    for (int c = 0; c < Channels; ++c)
      mean.data[0][0][c] += image.data[i / Side][i % Side][c] / (Side * Side);
  }
  return mean;
}

// The clones' resolver would run before ThreadSanitizer is initialized, and crash.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
__attribute__((target_clones("avx2", "default"), flatten))
#endif
std::vector<float> run_network(const float* weights, const RefinerInput& input) {
  FeatureMap<kGridSize, RefinerInput::kPlaneCount> in;
  for (int c = 0; c < RefinerInput::kPlaneCount; ++c) {
    for (int i = 0; i < kArea; ++i)
      in.data[i / kGridSize][i % kGridSize][c] = input.planes.data()[c * kArea + i];
  }
  LayerRunner layers(weights);
  auto fine = layers.convolve<kFineChannels, 2, 2>(in);
  add_upsampled(fine, layers.convolve<kFineChannels, 3>(fine));
  auto coarse = layers.convolve<kCoarseChannels, 3, 2>(fine);
  add_upsampled(coarse, layers.convolve<kCoarseChannels, 3>(coarse));
  add_upsampled(coarse, layers.convolve<kCoarseChannels, 1>(global_average_pool(coarse)));
  add_upsampled(coarse, layers.convolve<kCoarseChannels, 3, 1, 2>(coarse));
  add_upsampled(fine, layers.convolve<4 * kFineChannels, 1>(coarse, false));
  add_upsampled(fine, layers.convolve<kFineChannels, 3>(fine));
  FeatureMap<kGridSize, 1> out{};
  add_upsampled(out, layers.convolve<4, 1>(fine, false));
  // Skip connection: the aligned shape has a higher resolution than the layers.
  std::vector<float> logits(kArea);
  for (int i = 0; i < kArea; ++i)
    logits.data()[i] = out.data[i / kGridSize][i % kGridSize][0] + 2 * input.planes.data()[i];
  return logits;
}

}  // namespace

RefinerInput RefinerInput::create(
    const Geometry& geometry, const ShapeAlignment& alignment,
    const std::array<std::pair<const SignedDistanceField*, Vec2>, kShapeCount>& shapes,
    const std::array<float, kScalarCount>& scalars) {
  const Crop& visible_region = shapes[0].first->region;
  const Crop region = make_enclosing_crop(alignment.bounds.union_with(
      {visible_region.y, visible_region.x, visible_region.y + visible_region.side,
       visible_region.x + visible_region.side}));
  RefinerInput input{region, {}};
  float* plane = input.planes.data();
  const auto inverse_scale = static_cast<float>(1 / (kSaturationDistance * alignment.size));
  for (std::size_t k = 0; k < alignment.shapes.size(); ++k)
    alignment.shapes[k].accumulate(region, kGridSize, plane,
                                   inverse_scale * static_cast<float>(alignment.weights[k]));
  for (const auto& [shape, shift] : shapes) {
    plane += kArea;
    if (shape)
      TransformedShape{shape, shift, {}}.accumulate(region, kGridSize, plane, inverse_scale);
  }
  plane += kArea;
  const auto get_border_distance = [&](int origin, int cell, int length) {
    const double position = get_cell_center(origin, region.side, cell, kGridSize);
    return inverse_scale * static_cast<float>(std::min(position, length - position));
  };
  for (int y = 0; y < kGridSize; ++y) {
    for (int x = 0; x < kGridSize; ++x) {
      *plane++ = std::min(get_border_distance(region.y, y, geometry.height()),
                          get_border_distance(region.x, x, geometry.width()));
    }
  }
  for (float* distance = input.planes.data(); distance < plane; ++distance)
    *distance = 2 * *distance / (0.5f + std::abs(*distance));
  for (const float scalar : scalars) plane = std::fill_n(plane, kArea, scalar);
  return input;
}

Refiner::Refiner(std::vector<float> weights) : weights_(std::move(weights)) {
  if (weights_.size() != kWeightCount) {
    throw std::invalid_argument("weights must have " + std::to_string(kWeightCount) +
                                " values, got " + std::to_string(weights_.size()));
  }
}

std::vector<float> Refiner::operator()(const RefinerInput& input) const {
  return run_network(weights_.data(), input);
}

}  // namespace occjepa
