// CPU implementations of kernels/crop.py and of the mask cropping in kernels/select.py.
// kernels/sampling.py defines the arithmetic.
#include <algorithm>
#include <vector>

#include "common/slot.h"
#include "cpu/simd.h"

namespace occjepa::cpu {
namespace {

constexpr Index kPatch = 16, kColorChannels = 3;

// The two bilinear taps of a sample along one axis. A tap outside the image has weight 0.
struct Taps {
  std::int32_t offsets[2], weights[2];
};

std::vector<Taps> compute_taps(Index origin, Index side, Index length, Index stride, Index size) {
  std::vector<Taps> all_taps;
  for (Index step = 0; step < size; ++step) {
    const Index position = (2 * step + 1) * side + size, fraction = position % (2 * size);
    Taps& taps = all_taps.emplace_back();
    for (Index i = 0; i < 2; ++i) {
      if (const Index source = origin + position / (2 * size) - 1 + i;
          source >= 0 && source < length) {
        taps.offsets[i] = static_cast<std::int32_t>(source * stride);
        taps.weights[i] = static_cast<std::int32_t>(i ? fraction : 2 * size - fraction);
      }
    }
  }
  return all_taps;
}

// Calls `consume_row(y, values)` for each crop row. `values` is [size, Channels], scaled by (2 *
// size)^2.
template <Index Channels, typename RowConsumer>
void sample_crop(const std::uint8_t* image, Index height, Index width, Index y, Index x, Index side,
                 Index size, const RowConsumer& consume_row) {
  const auto rows = compute_taps(y, side, height, width * Channels, size),
             columns = compute_taps(x, side, width, Channels, size);
  std::vector<std::int32_t> values(static_cast<std::size_t>(size * Channels));
  for (Index row = 0; row < size; ++row) {
    const auto [row_offsets, row_weights] = rows.data()[row];
    std::int32_t* out = values.data();
    if (width == 0 || row_weights[0] + row_weights[1] == 0) {
      std::fill(values.begin(), values.end(), 0);
    } else {
      for (const auto& [source, column_weights] : columns) {
        for (Index c = 0; c < Channels; ++c) {
          const std::uint8_t *upper = image + row_offsets[0] + c,
                             *lower = image + row_offsets[1] + c;
          *out++ =
              row_weights[0] *
                  (upper[source[0]] * column_weights[0] + upper[source[1]] * column_weights[1]) +
              row_weights[1] *
                  (lower[source[0]] * column_weights[0] + lower[source[1]] * column_weights[1]);
        }
      }
    }
    consume_row(row, values.data());
  }
}

// `tubelet` points to this frame's offset in the first token of its tubelet.
template <typename Value>
void crop_frame(const std::uint8_t* staged, const Slot& slot, const float* gains,
                const float* shifts, Index size, Value* tubelet) {
  constexpr Index kPlane = 2 * kPatch * kPatch, kRow = kColorChannels * kPlane;
  const auto consume_row = [&](Index y, const std::int32_t* values) {
    Value* out_row = tubelet + y / kPatch * (size / kPatch) * kRow + y % kPatch * kPatch;
    for (Index x = 0; x < size; x += kLanes) {
      for (Index c = 0; c < kColorChannels; ++c) {
        FloatVector colors{};
        for (int i = 0; i < kLanes; ++i)
          colors[i] = static_cast<float>(values[(x + i) * kColorChannels + c]);
        store(out_row + x / kPatch * kRow + c * kPlane + x % kPatch, colors * gains[c] + shifts[c]);
      }
    }
  };
  sample_crop<kColorChannels>(staged + slot.frame_offset, slot.height, slot.width, slot.crop_y,
                              slot.crop_x, slot.crop_side, size, consume_row);
}

}  // namespace

// Crops one window, slots [frame_count], into rows [tokens, 1536], as sample * gains [3] + shifts
// [3]. `size` must be a multiple of kPatch, and frame_count even.
extern "C" void crop_frames(const std::uint8_t* staged, const Slot* slots, const float* gains,
                            const float* shifts, void* rows, Index frame_count, Index size,
                            Index is_bf16, Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index frame = 0; frame < frame_count; ++frame) {
    const Index start = frame / 2 * 2 * kColorChannels * size * size + frame % 2 * kPatch * kPatch;
    const auto run = [&](auto* values) {
      crop_frame(staged, slots[frame], gains, shifts, size, values + start);
    };
    is_bf16 ? run(static_cast<Bf16*>(rows)) : run(static_cast<float*>(rows));
  }
}

// Crops the masks of slots [frame_count] into out [frame_count, size, size].
extern "C" void crop_masks(const std::uint8_t* staged, const Slot* slots, bool* out,
                           Index frame_count, Index size, Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index frame = 0; frame < frame_count; ++frame) {
    const Slot& slot = slots[frame];
    const auto consume_row = [=](Index y, const std::int32_t* values) {
      std::transform(
          values, values + size, out + (frame * size + y) * size,
          [threshold = 2 * size * size](std::int32_t value) { return value > threshold; });
    };
    sample_crop<1>(staged + slot.mask_offset, slot.mask_height, slot.mask_width,
                   slot.crop_y - slot.mask_y, slot.crop_x - slot.mask_x, slot.crop_side, size,
                   consume_row);
  }
}

}  // namespace occjepa::cpu
