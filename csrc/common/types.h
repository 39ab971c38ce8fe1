// Types that the scheduler, the tracker and the host passes share.
#pragma once

#include <cstdint>

#include "common/geometry.h"

namespace occjepa {

using ObjectId = std::int64_t;
using FrameIndex = std::int64_t;
// Host or device memory; the scheduler never dereferences it.
using Address = std::uintptr_t;

// The frames in [begin, end).
struct FrameRange {
  FrameIndex begin = 0, end = 0;

  FrameIndex size() const { return end - begin; }
  bool overlaps(const FrameRange& other) const { return begin < other.end && other.begin < end; }
};

// The crop and the bounding boxes of one predicted amodal mask.
struct Prediction {
  Crop crop;
  Box working, full;  // in frame coordinates, excluding the visible mask
};

}  // namespace occjepa
