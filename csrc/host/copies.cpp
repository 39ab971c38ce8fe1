#include "host/copies.h"

#include <algorithm>

#include "common/thread_pool.h"

namespace occjepa {

void concat_bytes(const std::vector<ByteSpan>& parts, std::uint8_t* out, int max_threads) {
  constexpr std::size_t kChunkBytes = 256 << 10;
  std::vector<std::pair<ByteSpan, std::size_t>> chunks;  // each with its offset in `out`
  std::size_t total_bytes = 0;
  for (const auto& [data, count] : parts) {
    for (std::size_t offset = 0; offset < count; offset += kChunkBytes) {
      chunks.push_back(
          {{data + offset, std::min(kChunkBytes, count - offset)}, total_bytes + offset});
    }
    total_bytes += count;
  }
  parallel_for(chunks.size(), choose_thread_count(total_bytes, max_threads),
               [&](std::size_t index) {
                 const auto& [chunk, out_offset] = chunks[index];
                 std::copy_n(chunk.data, chunk.count, out + out_offset);
               });
}

void draw_masks(const std::vector<BoxedMask>& masks, const Box& region, bool clear,
                std::uint8_t* images, int max_threads) {
  const std::ptrdiff_t width = region.width();
  const auto image_bytes = static_cast<std::size_t>(region.height() * width);
  parallel_for(masks.size(), choose_thread_count(masks.size() * image_bytes, max_threads),
               [&](std::size_t index) {
                 const auto& [box, pixels] = masks[index];
                 std::uint8_t* const image = images + index * image_bytes;
                 if (clear) std::fill_n(image, image_bytes, 0);
                 const int left = std::max(box.x0, region.x0), right = std::min(box.x1, region.x1);
                 for (int y = std::max(box.y0, region.y0);
                      left < right && y < std::min(box.y1, region.y1); ++y) {
                   std::copy_n(pixels + std::ptrdiff_t{y - box.y0} * box.width() + (left - box.x0),
                               right - left, image + (y - region.y0) * width + (left - region.x0));
                 }
               });
}

}  // namespace occjepa
