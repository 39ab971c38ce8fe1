"""The kernels around the networks, for a CPU (csrc/cpu). Their twins describe the tensors."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from runtime._native import SLOT_FIELDS
from runtime.backends.cpu_library import (
    DTYPES,
    Library,
    check_multiple,
    get_address,
    get_launch_arguments,
)
from runtime.kernels.crop import DEVIATION, MEAN, crop_twin
from runtime.kernels.layout import FAR, PATCH
from runtime.kernels.ops import TWIN_STAGES, StageOps
from runtime.kernels.paste import PasteRecord
from runtime.kernels.select import select_twin

_MAX_CROP_SIZE = 1024  # so that 255 * (2 * size) ** 2, the largest scaled sample, fits in int32


def compiled_stages(instruction_set: str) -> StageOps:
    kernels = _StageKernels(instruction_set)
    select = partial(select_twin, crop_masks=kernels.crop_masks)
    return replace(
        TWIN_STAGES, select=select, crop=kernels.crop, extent=kernels.extent, paste=kernels.paste
    )


def _check_sampling(
    staged: Tensor, slots: Tensor, size: int, fields: tuple[str, str, str], channels: int
) -> None:
    """Raise ValueError unless `size` is in range and each slot's image is inside `staged`.

    `fields` names the slot fields that hold the image's offset, height and width.
    """
    if not 1 <= size <= _MAX_CROP_SIZE:
        raise ValueError(f"size must be in [1, {_MAX_CROP_SIZE}], got {size}")
    byte_count, indices = staged.numel(), [SLOT_FIELDS.index(name) for name in fields]
    for offset, height, width in slots.numpy()[:, indices].tolist():
        if min(offset, height, width) < 0 or offset + height * width * channels > byte_count:
            raise ValueError(
                f"a slot's {fields} must be within the {byte_count} bytes of staged,"
                f" got {offset, height, width}"
            )


def _check_paste_record(
    record: PasteRecord, images: int, visible_bytes: int, rows: int, columns: int, out_bytes: int
) -> None:
    """Raise ValueError unless all that `record` indexes is inside tensors of these lengths."""
    r, visible_area = record, record.visible_height * record.visible_width
    spans = {
        "rows": (r.y, r.height, rows),
        "columns": (r.x, r.width, columns),
        "out": (r.offset, r.height * r.width, out_bytes),
    }
    if r.crop_side:
        spans["logits"] = r.image, 1, images
    if visible_area:
        spans["visible"] = r.visible_offset, visible_area, visible_bytes
        spans["its own columns"] = r.visible_x - r.x, r.visible_width, r.width
    for name, (start, length, limit) in spans.items():
        if start < 0 or not 0 <= length <= limit - start:
            raise ValueError(
                f"a record must index {name} within [0, {limit}), got [{start}, {start + length})"
            )


class _StageKernels(Library):
    """A tensor of the wrong dtype, shape or device, or an index outside one, raises ValueError."""

    def crop(self, staged: Tensor, slots: Tensor, size: int, rows: Tensor) -> None:
        if rows.dtype not in DTYPES:
            return crop_twin(staged, slots, size, rows)
        frames = slots.shape[1]
        check_multiple("size", size, PATCH)
        check_multiple("the frame count of slots", frames, 2)
        mean, deviation = torch.tensor([MEAN, DEVIATION], dtype=torch.float32, device="cpu")
        gains, shifts = 1 / (deviation * 255 * (2 * size) ** 2), -mean / deviation
        out_shape = frames // 2 * (size // PATCH) ** 2, 3 * 2 * PATCH**2
        for window, out in zip(slots.contiguous(), rows, strict=True):
            slots_address = get_address("slots", window, torch.int32, (frames, len(SLOT_FIELDS)))
            _check_sampling(staged, window, size, ("frame_offset", "height", "width"), 3)
            self.functions.crop_frames(
                get_address("staged", staged, torch.uint8, staged.shape),
                *(slots_address, gains.data_ptr(), shifts.data_ptr()),
                get_address("rows", out, out.dtype, out_shape),
                *(frames, size),
                *get_launch_arguments("rows", out),
            )

    def crop_masks(self, staged: Tensor, slots: Tensor, size: int) -> Tensor:
        slots = slots.flatten(0, 1).contiguous()
        slots_address = get_address("slots", slots, torch.int32, (len(slots), len(SLOT_FIELDS)))
        _check_sampling(staged, slots, size, ("mask_offset", "mask_height", "mask_width"), 1)
        out = slots.new_empty(len(slots), size, size, dtype=torch.bool)
        self.functions.crop_masks(
            get_address("staged", staged, torch.uint8, staged.shape),
            *(slots_address, out.data_ptr(), len(slots), size, torch.get_num_threads()),
        )
        return out

    def extent(self, logits: Tensor, slots: Tensor, out: Tensor) -> None:
        logits, slots, boxes = logits.contiguous(), slots.contiguous(), out.new_empty(out.shape)
        frames, size = logits.shape[:2]
        check_multiple("the side of logits", size, 1)
        self.functions.logits_to_boxes(
            get_address("logits", logits, torch.float32, (frames, size, size)),
            get_address("slots", slots, torch.int32, (frames, len(SLOT_FIELDS))),
            get_address("out", boxes, torch.int32, (frames, 2, 4)),
            *(frames, size, FAR, torch.get_num_threads()),
        )
        out.copy_(boxes)

    def paste(
        self,
        logits: Tensor,
        visible: Tensor,
        records: Tensor,
        rows: Tensor,
        columns: Tensor,
        out: Tensor,
    ) -> None:
        logits, visible, size = logits.contiguous(), visible.contiguous(), logits.shape[-1]
        check_multiple("the side of logits", size, 1)
        lengths = [x.shape[0] for x in (logits, visible, rows, columns, out)]
        image_count, visible_bytes, row_count, column_count, out_bytes = lengths
        sources = (
            get_address("logits", logits, torch.float32, (image_count, size, size)),
            get_address("visible", visible, torch.uint8, (visible_bytes,)),
        )
        targets = (
            get_address("rows", rows, torch.int32, (row_count, 2)),
            get_address("columns", columns, torch.int32, (column_count, 2)),
            get_address("out", out, torch.uint8, (out_bytes,)),
        )
        table, field_count = records.tolist(), len(PasteRecord._fields)
        address = get_address("records", records, torch.int64, (len(table), field_count))
        for fields in table:
            _check_paste_record(PasteRecord(*fields), *lengths)
            self.functions.paste_mask(*sources, address, *targets, size)
            address += field_count * records.itemsize
