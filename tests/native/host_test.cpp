// Mask scanning and copies against per-pixel references. Every buffer has its exact size, so that
// AddressSanitizer reports any access past it.
#include <algorithm>
#include <numeric>
#include <random>

#include "check.h"
#include "host/copies.h"
#include "host/mask_scan.h"

namespace {

using namespace occjepa;
using Buffer = std::vector<std::uint8_t>;

constexpr int kFrameCount = 3, kThreadCount = 4;

// Returns the tight box of the pixels for which `is_set(y, x)`, and appends that box to `pixels`.
template <typename Predicate>
Box extract_reference(int height, int width, Predicate is_set, Buffer& pixels) {
  Box box;
  for (int i = 0; i < height * width; ++i) {
    const int y = i / width, x = i % width;
    if (is_set(y, x)) box = box.union_with({y, x, y + 1, x + 1});
  }
  for (int y = box.y0; y < box.y1; ++y) {
    for (int x = box.x0; x < box.x1; ++x) pixels.push_back(is_set(y, x));
  }
  return box;
}

template <typename Value>
MaskStack make_stack(const std::vector<Value>& values, int height, int width) {
  constexpr int kBytes = sizeof(Value);
  return {reinterpret_cast<const std::uint8_t*>(values.data()),
          kFrameCount,
          height * width * kBytes,
          width * kBytes,
          kBytes,
          std::is_signed_v<Value>};
}

template <typename Value>
void test_scan_matches_reference(int height, int width) {
  std::minstd_rand random(7);
  std::vector<Value> id_buffer(std::size_t(kFrameCount * height * width));
  Value* const ids = id_buffer.data();
  // Frame 1 has runs of random ids, frame 2 only its last pixel, and frame 0 nothing.
  for (int run = 0; run < 12; ++run) {
    const int y = int(random() % unsigned(height)), x = int(random() % unsigned(width));
    std::fill_n(ids + (height + y) * width + x, std::min(width - x, 170), Value(1 + run % 3));
  }
  id_buffer.back() = 2;

  const Geometry geometry(height, width);
  const MaskScanner scanner(geometry, kThreadCount);
  const MaskStack stack = make_stack(id_buffer, height, width);
  const auto rows = compute_nearest_indices(height, geometry.height()),
             columns = compute_nearest_indices(width, geometry.width());
  for (const ScanResult& scan : {scanner.scan_ids(stack, 3), scanner.scan_masks({{1, stack}})}) {
    Buffer expected_full, expected_working;
    std::vector<int> expected_areas;
    for (int id = 1; id <= (scan.by_id ? 3 : 1); ++id) {
      for (int frame = 0; frame < kFrameCount; ++frame) {
        const auto is_set = [&](int y, int x) {
          const Value value = ids[(frame * height + y) * width + x];
          return scan.by_id ? value == Value(id) : value != 0;
        };
        const auto is_set_working = [&](int y, int x) {
          return is_set(rows.data()[y], columns.data()[x]);
        };
        const Box full = extract_reference(height, width, is_set, expected_full);
        if (full.empty()) continue;
        const auto start = std::ptrdiff_t(expected_working.size());
        const Box working = extract_reference(geometry.height(), geometry.width(), is_set_working,
                                              expected_working);
        const MaskRecord& mask = scan.records.at(expected_areas.size());
        CHECK(mask.object_id == id && mask.frame == frame);
        CHECK(is_same_box(mask.full, full) && is_same_box(mask.working, working));
        expected_areas.push_back(
            std::accumulate(expected_working.begin() + start, expected_working.end(), 0));
      }
    }
    CHECK(scan.records.size() == expected_areas.size());
    Buffer full(expected_full.size()), working(expected_working.size());
    CHECK(scanner.extract_masks(scan, full.data(), working.data()) == expected_areas);
    CHECK(full == expected_full && working == expected_working);
  }
}

void test_scan_rejects_negative_mask() {
  std::vector<std::int16_t> values(kFrameCount * 4 * 5);
  values.back() = -1;
  try {
    MaskScanner(Geometry(4, 5), 1).scan_masks({{1, make_stack(values, 4, 5)}});
    CHECK(false);
  } catch (const NegativeMaskError&) {
  }
}

void test_concatenation_keeps_order() {
  std::minstd_rand random(3);
  std::vector<Buffer> buffers;
  std::vector<ByteSpan> parts;
  Buffer expected;
  for (const int size : {0, 1, 256 << 10, (1 << 20) + 3, 17}) {
    Buffer& buffer = buffers.emplace_back(std::size_t(size));
    for (auto& byte : buffer) expected.push_back(byte = std::uint8_t(random()));
    parts.push_back({buffer.data(), buffer.size()});
  }
  Buffer actual(expected.size());
  concat_bytes(parts, actual.data(), kThreadCount);
  CHECK(actual == expected);
}

void test_draw_masks_clips_to_region(bool clear) {
  const Box region{-2, 3, 6, 12};
  Buffer pixels(4 * 5);
  std::iota(pixels.begin(), pixels.end(), 1);
  std::vector<BoxedMask> masks;
  Buffer expected;
  for (int i = 0; i < 25; ++i) {  // inside, across each edge and corner, and outside
    const Box box = Box{0, 0, 4, 5}.translate(i / 5 * 4 - 8, i % 5 * 4 - 3);
    masks.push_back({box, pixels.data()});
    for (int y = region.y0; y < region.y1; ++y) {
      for (int x = region.x0; x < region.x1; ++x) {
        const bool inside = y >= box.y0 && y < box.y1 && x >= box.x0 && x < box.x1;
        expected.push_back(inside ? pixels.data()[(y - box.y0) * 5 + x - box.x0] : clear ? 0 : 99);
      }
    }
  }
  Buffer actual(expected.size(), 99);
  draw_masks(masks, region, clear, actual.data(), kThreadCount);
  CHECK(actual == expected);
}

}  // namespace

int main() {
  for (const int width : {1, 31, 32, 129, 257, 1501}) {
    test_scan_matches_reference<std::uint8_t>(9, width);
    test_scan_matches_reference<std::int16_t>(1, width);
    test_scan_matches_reference<std::uint32_t>(9, width);
    test_scan_matches_reference<std::int64_t>(9, width);
  }
  test_scan_matches_reference<std::int8_t>(750, 500);  // large enough for several threads
  test_scan_rejects_negative_mask();
  test_concatenation_keeps_order();
  for (const bool clear : {false, true}) test_draw_masks_clips_to_region(clear);
}
