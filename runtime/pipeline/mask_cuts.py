"""Finds and cuts out the visible masks of all objects at once, on the device that holds them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime import _native
from runtime.backends.device import Device
from runtime.errors import InputError
from runtime.kernels.ops import StageOps
from runtime.kernels.scan import Sources
from runtime.pipeline.inputs import MAX_OBJECTS, check_object_count

Masks = Tensor | dict[int, Tensor]  # ids [n, H, W], or each object's masks [n, H, W]

_NEGATIVE = "a mask has negative values: give bool masks, or 0 for the background"
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Found(NamedTuple):
    """One row for each object and frame that it shows in, by object and then frame."""

    objects: NDArray[np.int64]
    frames: NDArray[np.int64]
    boxes: NDArray[np.int64]  # [count, 2, 4]: at full size, and at working size or else zeros

    @property
    def areas(self) -> NDArray[np.int64]:
        """[count, 2]"""
        sides = self.boxes[..., 2:] - self.boxes[..., :2]
        return sides[..., 0] * sides[..., 1]


class Cuts(NamedTuple):
    """The boxes' pixels, as 0 or 1 and one box after another."""

    found: Found
    counts: NDArray[np.int64]  # the pixels that are set in each working box
    full: Tensor  # where the masks were
    working: Tensor  # on the device


class MaskCutter:
    def __init__(self, device: Device, ops: StageOps, geometry: _native.Geometry) -> None:
        self._device, self._ops, self._geometry = device, ops, geometry
        self._scanner = _native.MaskScanner(geometry, torch.get_num_threads())

    def __call__(self, masks: Masks) -> Cuts:
        tensors = list(masks.values()) if isinstance(masks, dict) else [masks]
        if self._device.torch_device.type == "cpu" or all(x.is_cpu for x in tensors):
            return self._on_host(masks)
        return self._on_device(masks)

    def _on_host(self, masks: Masks) -> Cuts:
        if isinstance(masks, dict):
            try:
                scan = self._scanner.scan_masks({k: x.cpu().numpy() for k, x in masks.items()})
            except _native.NegativeMaskError:
                raise InputError(_NEGATIVE) from None
        else:
            scan = self._scanner.scan_ids(masks.cpu().numpy(), MAX_OBJECTS)
        table = scan.table
        found = Found(table[:, 0], table[:, 1], table[:, 2:].reshape(-1, 2, 4))
        if not isinstance(masks, dict):
            _check_ids(found.objects.tolist(), _most_at_once(found))
        full_bytes, working_bytes = found.areas.sum(0).tolist()
        full = torch.empty(full_bytes, dtype=torch.uint8, device="cpu")
        working = self._device.staging((working_bytes,), torch.uint8)
        counts = np.array(scan.extract_masks(full.data_ptr(), working.data_ptr()), np.int64)
        return Cuts(found, counts, full, self._device.send(working))

    def _on_device(self, masks: Masks) -> Cuts:
        """It waits for the device once, and for an id map's ids, whatever the number of objects."""
        keys, sources = self._of_dict(masks) if isinstance(masks, dict) else self._of_map(masks)
        if not keys:
            return self._on_host({})
        geometry, place = self._geometry, self._device.torch_device
        every = [
            torch.arange(size, dtype=torch.int32, device=place) for size in geometry.full_shape
        ]
        sampled = [
            self._upload(_native.compute_nearest_indices(*sizes), np.int32)
            for sizes in zip(geometry.full_shape, geometry.shape, strict=True)
        ]
        scanned = every[0].new_empty(2, len(keys), len(sources.masks[0]), 5)
        for (rows, columns), out in zip((every, sampled), scanned, strict=True):
            self._ops.scan(sources, rows, columns, out)
        table = scanned.cpu().numpy().astype(np.int64).transpose(1, 2, 0, 3)
        boxes, counts = table[..., :4] * (table[..., 4:] > 0), table[..., 4]
        numbers, frames = counts[:, :, 0].nonzero()
        found = Found(np.array(keys, np.int64)[numbers], frames, boxes[numbers, frames])
        check_object_count(_most_at_once(found))

        def cut(size: int, rows: Tensor, columns: Tensor) -> Tensor:
            areas = found.areas[:, size]
            out = torch.empty(int(areas.sum()), dtype=torch.uint8, device=place)
            records = np.column_stack(
                [numbers, frames, found.boxes[:, size], areas.cumsum() - areas]
            )
            if len(out):
                self._ops.cut(sources, rows, columns, self._device.staged(records[areas > 0]), out)
            return out

        return Cuts(found, counts[numbers, frames, 1], cut(0, *every), cut(1, *sampled))

    def _of_dict(self, masks: dict[int, Tensor]) -> tuple[list[int], Sources]:
        keys = sorted(masks)
        tensors = [self._device.upload(masks[key]) for key in keys]
        if (signed := [x.min() for x in tensors if x.is_signed()]) and torch.stack(
            signed
        ).min() < 0:
            raise InputError(_NEGATIVE)
        flags = [x if x.itemsize == 1 else _computable(x) != 0 for x in tensors]
        return keys, self._sources(
            [x.contiguous().view(torch.uint8) for x in flags], [0] * len(keys)
        )

    def _of_map(self, ids: Tensor) -> tuple[list[int], Sources]:
        bits = _computable(self._device.upload(ids).contiguous())
        values = [x for x in bits.flatten().unique_consecutive().unique().tolist() if x]
        keys = (
            values
            if ids.is_signed() or ids.itemsize == 8
            else [x % 256**ids.itemsize for x in values]
        )
        _check_ids(keys, -(-len(keys) // len(ids)))  # some frame has at least the mean
        pairs = sorted(zip(keys, values, strict=True))
        return [key for key, _ in pairs], self._sources([bits] * len(keys), [x for _, x in pairs])

    def _sources(self, masks: list[Tensor], ids: list[int]) -> Sources:
        table = [(x.data_ptr(), wanted) for x, wanted in zip(masks, ids, strict=True)]
        return Sources(masks, ids, self._upload(table, np.int64))

    def _upload(self, values: list[Any], dtype: type[np.generic]) -> Tensor:
        return self._device.send(self._device.staged(np.array(values, dtype)))


def _computable(masks: Tensor) -> Tensor:
    """Torch can store the wide unsigned types, but not compute with them."""
    return masks.view(_SIGNED.get(masks.dtype, masks.dtype))


def _most_at_once(found: Found) -> int:
    return int(np.bincount(found.frames).max(initial=0))


def _check_ids(ids: list[int], at_once: int) -> None:
    if min(ids, default=0) < 0:
        raise InputError(f"an id map holds {min(ids)}: use 0 for the background, and ids from 1")
    check_object_count(at_once)
