// Multithreaded copies between the caller's arrays and the runtime's buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/geometry.h"

namespace occjepa {

struct ByteSpan {
  const std::uint8_t* data;
  std::size_t count;
};

// Concatenates `parts` into `out`, which must hold the sum of their sizes.
void concat_bytes(const std::vector<ByteSpan>& parts, std::uint8_t* out, int max_threads);

// A mask as one byte per pixel of `box`.
struct BoxedMask {
  Box box;
  const std::uint8_t* pixels;
};

// Writes each mask, clipped to `region`, to its own image in `images` [masks, region height, region
// width]. If `clear`, pixels outside the mask's box are zeroed.
void draw_masks(const std::vector<BoxedMask>& masks, const Box& region, bool clear,
                std::uint8_t* images, int max_threads);

}  // namespace occjepa
