// CPU implementation of kernels/rotary.py.
#include "cpu/simd.h"

namespace occjepa::cpu {
namespace {

FloatVector swap_adjacent_lanes(FloatVector values) {
  using Pairs = std::uint64_t __attribute__((vector_size(sizeof(FloatVector))));
  const auto pairs = bit_cast<Pairs>(values);
  return bit_cast<FloatVector>(pairs << 32 | pairs >> 32);
}

template <typename Value>
void rotate_rows(Value* qkv, const float* cos, const float* sin, Index row_count, Index head_count,
                 Index head_size, int thread_count) {
#pragma omp parallel for num_threads(thread_count)
  for (Index row = 0; row < row_count; ++row) {
    Value* cursor = qkv + row * 3 * head_count * head_size;
    for (Index head = 0; head < 2 * head_count; ++head) {
      for (Index c = row * head_size; c < (row + 1) * head_size; c += kLanes, cursor += kLanes) {
        const FloatVector x = load(cursor);
        store(cursor, x * load(cos + c) + swap_adjacent_lanes(x) * load(sin + c));
      }
    }
  }
}

}  // namespace

// Rotates the queries and keys of qkv [row_count, 3, head_count, head_size] in place. cos and the
// signed sin are [row_count, head_size]. head_size must be a multiple of kLanes.
extern "C" void apply_rotary(void* qkv, const float* cos, const float* sin, Index row_count,
                             Index head_count, Index head_size, Index is_bf16, Index thread_count) {
  const auto run = [&](auto* values) {
    rotate_rows(values, cos, sin, row_count, head_count, head_size, static_cast<int>(thread_count));
  };
  is_bf16 ? run(static_cast<Bf16*>(qkv)) : run(static_cast<float*>(qkv));
}

}  // namespace occjepa::cpu
