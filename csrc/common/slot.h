// The records that the scheduler exchanges with the kernels.
#pragma once

#include <cstdint>

#include "common/geometry.h"

namespace occjepa {

// The fields of a Slot, which describes one frame of one window. kernels/slot.py derives its field
// offsets from this list. The *_offset fields are byte offsets into the staging buffer, full_side
// is the crop's side at full resolution, and subwindow_start is copied from the Task.
#define OCCJEPA_SLOT_FIELDS(FIELD) \
  FIELD(frame_offset)              \
  FIELD(height)                    \
  FIELD(width)                     \
  FIELD(crop_y)                    \
  FIELD(crop_x)                    \
  FIELD(crop_side)                 \
  FIELD(full_side)                 \
  FIELD(mask_offset)               \
  FIELD(mask_y)                    \
  FIELD(mask_x)                    \
  FIELD(mask_height)               \
  FIELD(mask_width)                \
  FIELD(subwindow_start)

struct Slot {
#define OCCJEPA_DECLARE(name) std::int32_t name;
  OCCJEPA_SLOT_FIELDS(OCCJEPA_DECLARE)
#undef OCCJEPA_DECLARE
};

// The bounding box of a slot's positive logits relative to its crop, at working and at full
// resolution.
struct SlotBoxes {
  Box working, full;

  // Returns whether a logit was not finite.
  bool has_overflow() const { return working.y0 < 0; }
};
static_assert(sizeof(SlotBoxes) == 8 * sizeof(std::int32_t));

}  // namespace occjepa
