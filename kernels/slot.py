"""The slot: one frame of one window, as int32 fields. csrc/common/slot.h defines them."""

import torch
from torch import Tensor

from runtime._native import SLOT_FIELDS
from runtime.kernels.language import constant, offsets

SLOT_SIZE = constant(len(SLOT_FIELDS))
FRAME_OFFSET, HEIGHT, WIDTH = offsets(SLOT_FIELDS, "frame_offset height width")
CROP_Y, CROP_X, CROP_SIDE, FULL_SIDE = offsets(SLOT_FIELDS, "crop_y crop_x crop_side full_side")
MASK_OFFSET, MASK_Y, MASK_X = offsets(SLOT_FIELDS, "mask_offset mask_y mask_x")
MASK_HEIGHT, MASK_WIDTH = offsets(SLOT_FIELDS, "mask_height mask_width")


def make_slots(count: int, **fields: Tensor | int) -> Tensor:
    """int32 [count, fields], on the host. Fields that are not given are 0."""
    slots = torch.zeros(count, len(SLOT_FIELDS), dtype=torch.int32, device="cpu")
    for name, value in fields.items():
        slots[:, SLOT_FIELDS.index(name)] = value
    return slots


def slot_fields(slots: Tensor) -> dict[str, Tensor]:
    """slots [..., fields] -> each field as int32 [frames, 1]."""
    return dict(zip(SLOT_FIELDS, slots.flatten(0, -2)[:, :, None].unbind(1), strict=True))
