#include "host/mask_scan.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <string>
#include <type_traits>

#include "common/thread_pool.h"

namespace occjepa {
namespace {

// Calls `function` with a zero of the stack's element type.
template <typename Function>
void dispatch_dtype(const MaskStack& stack, Function function) {
  const auto dispatch_signedness = [&](auto zero) {
    stack.is_signed ? function(zero) : function(std::make_unsigned_t<decltype(zero)>{});
  };
  if (stack.item_size == 1) return dispatch_signedness(std::int8_t{});
  if (stack.item_size == 2) return dispatch_signedness(std::int16_t{});
  if (stack.item_size == 4) return dispatch_signedness(std::int32_t{});
  dispatch_signedness(std::int64_t{});
}

template <typename Value>
const Value* get_row(const MaskStack& stack, FrameIndex frame, int y) {
  return reinterpret_cast<const Value*>(stack.data + frame * stack.frame_stride +
                                        y * stack.row_stride);
}

// Branch-free, so that the compiler vectorizes it.
template <int Count, typename Value>
bool all_equal(const Value* values, Value expected) {
  Value difference = 0;
  for (int i = 0; i < Count; ++i) difference |= static_cast<Value>(values[i] ^ expected);
  return difference == 0;
}

// Returns the first index at or after `x` whose element is not `value`, or `width`.
template <typename Value>
int find_run_end(const Value* row, int x, int width, Value value) {
  while (x + 128 <= width && all_equal<128>(row + x, value)) x += 128;
  while (x + 32 <= width && all_equal<32>(row + x, value)) x += 32;
  while (x < width && row[x] == value) ++x;
  return x;
}

// Returns the end of row[0, x) without its trailing zeros, but at least `min_end`.
template <typename Value>
int find_nonzero_end(const Value* row, int min_end, int x) {
  while (x - 128 >= min_end && all_equal<128>(row + x - 128, Value{})) x -= 128;
  while (x - 32 >= min_end && all_equal<32>(row + x - 32, Value{})) x -= 32;
  while (x > min_end && row[x - 1] == 0) --x;
  return x;
}

// Calls `function` with a zero of the element type, and a predicate for the mask's pixel values.
template <typename Function>
void dispatch_predicate(const MaskRecord& mask, bool by_id, Function function) {
  dispatch_dtype(mask.stack, [&](auto zero) {
    using Value = decltype(zero);
    const auto id = static_cast<Value>(mask.object_id);
    by_id ? function(zero, [id](Value value) { return value == id; })
          : function(zero, [](Value value) { return value != 0; });
  });
}

std::size_t get_area(const Box& box) {
  return static_cast<std::size_t>(box.height() * box.width());
}

int find_first_at_or_after(const std::vector<std::int32_t>& sources, int position) {
  return static_cast<int>(std::lower_bound(sources.begin(), sources.end(), position) -
                          sources.begin());
}

}  // namespace

MaskScanner::MaskScanner(const Geometry& geometry, int max_threads)
    : geometry_(geometry),
      max_threads_(max_threads),
      source_rows_(compute_nearest_indices(geometry.full_height(), geometry.height())),
      source_columns_(compute_nearest_indices(geometry.full_width(), geometry.width())) {}

int MaskScanner::choose_scan_threads(std::size_t frame_count) const {
  return choose_thread_count(
      frame_count * get_area({0, 0, geometry_.full_height(), geometry_.full_width()}),
      max_threads_);
}

ScanResult MaskScanner::scan_ids(const MaskStack& ids, std::size_t max_objects) const {
  const int height = geometry_.full_height(), width = geometry_.full_width();
  std::vector<std::vector<MaskRecord>> by_frame(static_cast<std::size_t>(ids.frame_count));
  // One such frame is enough for the caller to reject the input.
  std::atomic<bool> limit_exceeded = false;
  parallel_for(by_frame.size(), choose_scan_threads(by_frame.size()), [&](std::size_t index) {
    if (limit_exceeded) return;
    const auto frame = static_cast<FrameIndex>(index);
    std::map<ObjectId, Box> boxes;
    dispatch_dtype(ids, [&](auto zero) {
      for (int y = 0; y < height && boxes.size() <= max_objects; ++y) {
        const auto* row = get_row<decltype(zero)>(ids, frame, y);
        for (int x = 0, end = 0; (x = find_run_end(row, end, width, zero)) < width;) {
          end = find_run_end(row, x, width, row[x]);
          Box& box = boxes[static_cast<ObjectId>(row[x])];
          box = box.union_with({y, x, y + 1, end});
        }
      }
    });
    if (boxes.size() > max_objects) limit_exceeded = true;
    for (const auto& [object_id, box] : boxes) {
      MaskRecord& mask = by_frame[index].emplace_back(MaskRecord{object_id, frame, box, {}, ids});
      mask.working = compute_working_box(mask, true);
    }
  });
  ScanResult scan{this, true, {}};
  for (const auto& records : by_frame)
    scan.records.insert(scan.records.end(), records.begin(), records.end());
  std::stable_sort(
      scan.records.begin(), scan.records.end(),
      [](const MaskRecord& a, const MaskRecord& b) { return a.object_id < b.object_id; });
  return scan;
}

ScanResult MaskScanner::scan_masks(const std::map<ObjectId, MaskStack>& masks) const {
  const int height = geometry_.full_height(), width = geometry_.full_width();
  std::vector<MaskRecord> records;
  for (const auto& [object_id, stack] : masks) {
    for (FrameIndex frame = 0; frame < stack.frame_count; ++frame)
      records.push_back({object_id, frame, {}, {}, stack});
  }
  parallel_for(records.size(), choose_scan_threads(records.size()), [&](std::size_t index) {
    MaskRecord& mask = records[index];
    Box box;
    dispatch_dtype(mask.stack, [&](auto zero) {
      using Value = decltype(zero);
      for (int y = 0; y < height; ++y) {
        const Value* row = get_row<Value>(mask.stack, mask.frame, y);
        const int x = find_run_end(row, 0, width, zero);
        if (x == width) continue;
        box = box.union_with({y, x, y + 1, find_nonzero_end(row, std::max(x + 1, box.x1), width)});
        if constexpr (std::is_signed_v<Value>) {
          const Value min_value = *std::min_element(row + x, row + box.x1);
          if (min_value < 0)
            throw NegativeMaskError("the mask of object " + std::to_string(mask.object_id) +
                                    " must be >= 0, got " + std::to_string(min_value));
        }
      }
    });
    mask.full = box;
    mask.working = compute_working_box(mask, false);
  });
  const auto is_empty = [](const MaskRecord& mask) { return mask.full.empty(); };
  records.erase(std::remove_if(records.begin(), records.end(), is_empty), records.end());
  return {this, false, std::move(records)};
}

// Shrinks the box from each side until it touches the mask, so it reads few interior pixels.
Box MaskScanner::compute_working_box(const MaskRecord& mask, bool by_id) const {
  Box box{find_first_at_or_after(source_rows_, mask.full.y0),
          find_first_at_or_after(source_columns_, mask.full.x0),
          find_first_at_or_after(source_rows_, mask.full.y1),
          find_first_at_or_after(source_columns_, mask.full.x1)};
  dispatch_predicate(mask, by_id, [&](auto zero, auto is_set) {
    const auto has_pixel_in = [&](const Box& region) {
      for (int y = region.y0; y < region.y1; ++y) {
        const auto* row = get_row<decltype(zero)>(mask.stack, mask.frame, source_rows_.data()[y]);
        for (int x = region.x0; x < region.x1; ++x) {
          if (is_set(row[source_columns_.data()[x]])) return true;
        }
      }
      return false;
    };
    while (!box.empty() && !has_pixel_in({box.y0, box.x0, box.y0 + 1, box.x1})) ++box.y0;
    while (!box.empty() && !has_pixel_in({box.y1 - 1, box.x0, box.y1, box.x1})) --box.y1;
    while (!box.empty() && !has_pixel_in({box.y0, box.x0, box.y1, box.x0 + 1})) ++box.x0;
    while (!box.empty() && !has_pixel_in({box.y0, box.x1 - 1, box.y1, box.x1})) --box.x1;
  });
  return box.empty() ? Box{} : box;
}

std::vector<int> MaskScanner::extract_masks(const ScanResult& scan, std::uint8_t* full,
                                            std::uint8_t* working) const {
  std::vector<std::pair<std::uint8_t*, std::uint8_t*>> outputs;
  std::size_t bytes = 0;
  for (const MaskRecord& mask : scan.records) {
    outputs.emplace_back(full + bytes, working);
    bytes += get_area(mask.full);
    working += get_area(mask.working);
  }
  std::vector<int> areas(outputs.size());
  // The cost is about 4 accesses per byte: a read, a write, and a scalar gather.
  parallel_for(
      outputs.size(), choose_thread_count(4 * bytes, max_threads_), [&](std::size_t index) {
        const MaskRecord& mask = scan.records[index];
        std::uint8_t* const full_mask = outputs[index].first;
        std::uint8_t* const working_mask = outputs[index].second;
        const Box box = mask.full, working_bounds = mask.working;
        dispatch_predicate(mask, scan.by_id, [&](auto zero, auto is_set) {
          for (int y = box.y0; y < box.y1; ++y) {
            const auto* row = get_row<decltype(zero)>(mask.stack, mask.frame, y);
            std::transform(row + box.x0, row + box.x1, full_mask + (y - box.y0) * box.width(),
                           is_set);
          }
        });
        std::uint8_t* end = working_mask;
        // Downsample from full_mask, which is still in the cache.
        for (int y = working_bounds.y0; y < working_bounds.y1; ++y) {
          const std::uint8_t* row = full_mask + (source_rows_.data()[y] - box.y0) * box.width();
          end = std::transform(source_columns_.data() + working_bounds.x0,
                               source_columns_.data() + working_bounds.x1, end,
                               [row, left = box.x0](int x) { return row[x - left]; });
        }
        areas[index] = std::accumulate(working_mask, end, 0);
      });
  return areas;
}

}  // namespace occjepa
