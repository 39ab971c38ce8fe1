// SIMD vectors of the native width of the instruction set that this file is compiled for. Loads and
// stores are unaligned, and always access kLanes elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace occjepa::cpu {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Index = std::ptrdiff_t;
using Bf16 = std::uint16_t;
using FloatVector = float __attribute__((vector_size(4 * kLanes)));
using Uint32Vector = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Bf16Vector = Bf16 __attribute__((vector_size(2 * kLanes)));

template <typename To, typename From>
inline To bit_cast(From source) {
  static_assert(sizeof(To) == sizeof(From));
  To target;
  std::memcpy(&target, &source, sizeof target);
  return target;
}

template <typename Value>
inline Value load_unaligned(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline FloatVector broadcast(float value) { return value - FloatVector{}; }
inline FloatVector vector_max(FloatVector a, FloatVector b) { return a > b ? a : b; }

inline float reduce_sum(FloatVector values) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += values[i];
  return total;
}

// Rounds to nearest even. The bf16 result is in the upper half of each 32-bit word.
inline Uint32Vector round_to_bf16(FloatVector values) {
  const auto bits = bit_cast<Uint32Vector>(values);
  return bits + 0x7FFF + (bits >> 16 & 1);
}

// These convert between kLanes fp32 or bf16 values in memory and an fp32 vector.
inline FloatVector load(const float* source) { return load_unaligned<FloatVector>(source); }
inline FloatVector load(const Bf16* source) {
  return bit_cast<FloatVector>(
      __builtin_convertvector(load_unaligned<Bf16Vector>(source), Uint32Vector) << 16);
}

inline void store(float* target, FloatVector values) {
  std::memcpy(target, &values, sizeof values);
}
inline void store(Bf16* target, FloatVector values) {
  const auto packed = __builtin_convertvector(round_to_bf16(values) >> 16, Bf16Vector);
  std::memcpy(target, &packed, sizeof packed);
}

// Returns 2^x for x <= 0, by a Taylor polynomial. Degree 6 is accurate to fp32 precision, and
// degree 4 to 1e-4.
template <int Degree>
inline FloatVector exp2_approx(FloatVector x) {
  constexpr float kSeries[] = {1.0f,        0.69314718f, 0.24022651f, 0.05550411f,
                               0.00961813f, 0.00133336f, 0.00015404f};
  // Adding this leaves the nearest integer, plus the exponent bias, in the low mantissa bits.
  constexpr float kShift = 12582912.0f + 127;
  x = vector_max(broadcast(-100), x);  // avoids subnormal products, which are slow
  const FloatVector shifted = x + kShift, fraction = x - (shifted - kShift);
  FloatVector series = broadcast(kSeries[Degree]);
  for (int i = Degree - 1; i >= 0; --i) series = series * fraction + kSeries[i];
  return series * bit_cast<FloatVector>(bit_cast<Uint32Vector>(shifted) << 23);
}

inline constexpr float kLog2E = 1.44269504f;

// GELU, with erf from formula 7.1.26 of Abramowitz and Stegun, whose error is at most 1.5e-7.
inline FloatVector gelu(FloatVector x) {
  const FloatVector magnitude = vector_max(x, -x),
                    t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude);
  const FloatVector series =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return 0.5f * (x + magnitude - magnitude * series * exp2_approx<6>(-0.5f * kLog2E * x * x));
}

}  // namespace occjepa::cpu
