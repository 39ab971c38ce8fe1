// The quantization before an int8 matmul, and its epilogue. runtime/backends/cpu_int8.py describes
// the method.
#include <algorithm>
#include <vector>

#include "cpu/simd.h"

namespace occjepa::cpu {
namespace {

constexpr int kHadamardSize = 128, kHadamardVectors = kHadamardSize / kLanes;

template <int Distance>
FloatVector swap_lanes(FloatVector x) {
  FloatVector out{};
  for (int i = 0; i < kLanes; ++i) out[i] = x[i ^ Distance];
  return out;
}

template <int Distance = kLanes / 2>
FloatVector hadamard_within_vector(FloatVector x) {
  FloatVector signs{};
  for (int i = 0; i < kLanes; ++i) signs[i] = i & Distance ? -1.0f : 1.0f;
  x = swap_lanes<Distance>(x) + signs * x;
  if constexpr (Distance > 1) x = hadamard_within_vector<Distance / 2>(x);
  return x;
}

FloatVector vector_abs(FloatVector x) { return vector_max(x, -x); }

// Applies the unnormalized Walsh-Hadamard transform to each block of kHadamardSize values.
void hadamard_transform(const float* row, Index width, float* out) {
  for (Index start = 0; start < width; start += kHadamardSize) {
    FloatVector x[kHadamardVectors];
    for (int i = 0; i < kHadamardVectors; ++i)
      x[i] = hadamard_within_vector(load(row + start + i * kLanes));
#pragma GCC unroll 8
    for (int distance = 1; distance < kHadamardVectors; distance *= 2) {
#pragma GCC unroll 32
      for (int i = 0; i < kHadamardVectors; ++i) {
        if (i & distance) continue;
        const FloatVector a = x[i], b = x[i + distance];
        x[i] = a + b;
        x[i + distance] = a - b;
      }
    }
    for (int i = 0; i < kHadamardVectors; ++i) store(out + start + i * kLanes, x[i]);
  }
}

// Returns the largest magnitude of a value or, if `include_pair_sums`, of the sum of an adjacent
// pair. Returns NaN if any value is not finite.
float compute_abs_max(const float* row, Index width, bool include_pair_sums) {
  FloatVector maxima{}, nan_accumulator{};
  for (Index c = 0; c < width; c += kLanes) {
    const FloatVector x = load(row + c);
    maxima = vector_max(maxima, vector_abs(x));
    if (include_pair_sums) maxima = vector_max(maxima, vector_abs(x + swap_lanes<1>(x)));
    nan_accumulator += 0 * x;
  }
  float abs_max = 1e-30f;
  for (int i = 0; i < kLanes; ++i) abs_max = std::max(abs_max, maxima[i]);
  return abs_max + reduce_sum(nan_accumulator);
}

}  // namespace

// Quantizes the Hadamard transform of x [row_count, width] to out [row_count, width], with scales
// [row_count]. Weights are signed; activations have a zero point of 128. `width` must be a multiple
// of kHadamardSize.
extern "C" void quantize_rows(const void* x, std::uint8_t* out, float* scales, Index row_count,
                              Index width, Index are_weights, Index is_bf16, Index thread_count) {
#pragma omp parallel num_threads(static_cast<int>(thread_count))
  {
    std::vector<float> buffer(static_cast<std::size_t>(width));
    float* const transformed = buffer.data();
    // Adding this leaves the nearest integer in the low mantissa bits.
    const float rounding_bias = 12582912.0f + (are_weights ? 0 : 128);
#pragma omp for
    for (Index row = 0; row < row_count; ++row) {
      // Convert to fp32 first: inside hadamard_transform, GCC would scalarize the conversion.
      for (Index c = 0; is_bf16 && c < width; c += kLanes)
        store(transformed + c, load(static_cast<const Bf16*>(x) + row * width + c));
      hadamard_transform(is_bf16 ? transformed : static_cast<const float*>(x) + row * width, width,
                         transformed);
      scales[row] = compute_abs_max(transformed, width, are_weights) / 127;
      const float inverse_scale = 1 / scales[row];
      std::uint8_t* __restrict const bytes = out + row * width;
      for (Index c = 0; c < width; ++c) {
        bytes[c] = static_cast<std::uint8_t>(
            bit_cast<std::uint32_t>(transformed[c] * inverse_scale + rounding_bias));
      }
    }
  }
}

// In place: x [row_count, width] * scales [row_count] + bias [width], then GELU if `with_gelu`.
// `width` must be a multiple of kLanes.
extern "C" void apply_int8_epilogue(void* x, const float* scales, const float* bias,
                                    Index row_count, Index width, Index with_gelu, Index is_bf16,
                                    Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index row = 0; row < row_count; ++row) {
    const auto run = [&, scale = scales[row]](auto* values) {
      for (Index c = 0; c < width; c += kLanes) {
        const FloatVector y = load(values + c) * scale + load(bias + c);
        store(values + c, with_gelu ? gelu(y) : y);
      }
    };
    is_bf16 ? run(static_cast<Bf16*>(x) + row * width) : run(static_cast<float*>(x) + row * width);
  }
}

}  // namespace occjepa::cpu
