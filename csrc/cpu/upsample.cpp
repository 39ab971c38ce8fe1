// CPU implementations of kernels/extent.py and kernels/paste.py, which both threshold upsampled
// logits at 0.
#include <algorithm>
#include <vector>

#include "common/slot.h"
#include "cpu/simd.h"

namespace occjepa::cpu {
namespace {

// Bilinearly resizes logits [size, size] to [side, side], one row at a time.
class UpsampledLogits {
 public:
  UpsampledLogits(const float* logits, Index size, Index side)
      : logits_(logits), size_(size), side_(side), row_values_(static_cast<std::size_t>(size)) {
    for (Index index = 0; index < side; ++index) {
      const Index position = std::max<Index>((2 * index + 1) * size - side, 0);
      const Index low = position / (2 * side);
      taps_.push_back({low, std::min(low + 1, size - 1),
                       static_cast<float>(position % (2 * side)) / static_cast<float>(2 * side)});
    }
  }

  // Interpolates `row`, and returns the half-open range of columns that can be positive in it.
  std::pair<Index, Index> seek_row(Index row) {
    const auto [top, bottom, weight] = taps_.data()[row];
    const float *upper = logits_ + top * size_, *lower = logits_ + bottom * size_;
    float* const row_values = row_values_.data();
    const int size = static_cast<int>(size_);
    int max_distance_to_end = 0, end = 0;
    for (int x = 0; x < size; ++x) {
      row_values[x] = upper[x] + (lower[x] - upper[x]) * weight;
      const int is_set =
          -static_cast<int>(row_values[x] > 0);  // a bit mask, so that the loop is branch-free
      max_distance_to_end = std::max(max_distance_to_end, is_set & (size - x));
      end = std::max(end, is_set & (x + 1));
    }
    if (end == 0) return {0, 0};
    return {std::max(size - max_distance_to_end - 1, 0) * side_ / size_,
            std::min((end + 1) * side_ / size_ + 1, side_)};
  }

  bool is_positive(Index column) const {
    const auto [left, right, weight] = taps_.data()[column];
    const float* row_values = row_values_.data();
    return row_values[left] + (row_values[right] - row_values[left]) * weight > 0;
  }

 private:
  struct Tap {
    Index low, high;
    float weight;
  };
  const float* logits_;
  Index size_, side_;
  std::vector<Tap> taps_;
  std::vector<float> row_values_;
};

Box compute_positive_box(const float* logits, Index size, Index side, Index empty_origin) {
  UpsampledLogits upsampled(logits, size, side);
  Index top = empty_origin, left = empty_origin, bottom = 0, right = 0;
  for (Index y = 0; y < side; ++y) {
    auto [first, end] = upsampled.seek_row(y);
    while (first < end && !upsampled.is_positive(first)) ++first;
    while (first < end && !upsampled.is_positive(end - 1)) --end;
    if (first == end) continue;
    top = std::min(top, y), left = std::min(left, first);
    bottom = y + 1, right = std::max(right, end);
  }
  return {static_cast<int>(top), static_cast<int>(left), static_cast<int>(bottom),
          static_cast<int>(right)};
}

}  // namespace

// These two layouts must match kernels/paste.py.
struct PasteRecord {
  std::int64_t offset, y, x, height, width, image, crop_y, crop_x, crop_side;
  std::int64_t visible_offset, visible_y, visible_x, visible_height, visible_width;
};
struct AxisPixel {
  std::int32_t working, source;
};

// Writes out [frame_count] from logits [frame_count, size, size] and slots [frame_count]. An empty
// box has y0 = x0 = empty_origin.
extern "C" void logits_to_boxes(const float* logits, const Slot* slots, SlotBoxes* out,
                                Index frame_count, Index size, Index empty_origin,
                                Index thread_count) {
#pragma omp parallel for num_threads(static_cast<int>(thread_count))
  for (Index frame = 0; frame < frame_count; ++frame) {
    const auto compute_box = [&](int side) {
      return compute_positive_box(logits + frame * size * size, size, std::max(side, 1),
                                  empty_origin);
    };
    out[frame] = {compute_box(slots[frame].crop_side), compute_box(slots[frame].full_side)};
  }
}

// Pastes one record from logits [images, size, size]. Every index in it must be in bounds.
extern "C" void paste_mask(const float* logits, const std::uint8_t* visible,
                           const PasteRecord* record, const AxisPixel* rows,
                           const AxisPixel* columns, std::uint8_t* out, Index size) {
  const PasteRecord r = *record;
  const auto get_visible_row = [&](Index y) {
    const bool inside = y >= r.visible_y && y < r.visible_y + r.visible_height;
    return inside ? visible + r.visible_offset + (y - r.visible_y) * r.visible_width : nullptr;
  };
  UpsampledLogits upsampled(logits + r.image * size * size, size, r.crop_side);
  const AxisPixel* column_map = columns + r.x;
  for (Index y = r.y; y < r.y + r.height; ++y) {
    std::uint8_t* row_values = out + r.offset + (y - r.y) * r.width;
    const Index row = rows[y].working - r.crop_y;
    const auto [first, end] =
        row >= 0 && row < r.crop_side ? upsampled.seek_row(row) : std::pair<Index, Index>{};
    for (Index x = 0; x < r.width; ++x) {
      const Index column = column_map[x].working - r.crop_x;
      row_values[x] = column >= first && column < end && upsampled.is_positive(column);
    }
    if (const std::uint8_t* visible_row = get_visible_row(rows[y].source)) {
      for (Index x = 0; x < r.width; ++x) {
        const Index column = column_map[x].source - r.visible_x;
        if (column >= 0 && column < r.visible_width) row_values[x] |= visible_row[column];
      }
    }
    if (const std::uint8_t* visible_row = get_visible_row(y)) {
      for (Index x = 0; x < r.visible_width; ++x)
        row_values[r.visible_x - r.x + x] |= visible_row[x];
    }
  }
}

}  // namespace occjepa::cpu
