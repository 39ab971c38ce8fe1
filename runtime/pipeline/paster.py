"""Turns stored logits into full-size masks, when someone asks for them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime._native import Geometry, compute_nearest_indices
from runtime.backends.device import Device
from runtime.kernels.ops import StageOps
from runtime.kernels.paste import PasteRecord
from runtime.model.config import Calibration
from runtime.pipeline.boxes import Box, BoxedMask, draw_on_host
from runtime.pipeline.estimate import Estimate, Prediction
from runtime.pipeline.inputs import Array


class _Axis(NamedTuple):
    """It spans the image and a quarter of it on either side."""

    table: NDArray[np.int32]  # see kernels/paste.py
    shown: list[int]  # its first column
    sources: list[int]  # its second, within the image and from the image's edge
    margin: int

    def showing(self, start: int, end: int) -> tuple[int, int]:
        """The original pixels that show these working ones."""
        return bisect_left(self.shown, start) - self.margin, bisect_left(
            self.shown, end
        ) - self.margin

    def sourced_from(self, start: int, end: int) -> tuple[int, int]:
        return bisect_left(self.sources, start), bisect_left(self.sources, end)


@lru_cache(maxsize=16)
def _axis(full: int, working: int) -> _Axis:
    margin = full // 4
    pixels = np.arange(-margin, full + margin)
    table = np.stack([(2 * pixels + 1) * working // (2 * full), np.full_like(pixels, -1)], axis=1)
    shown = np.array(compute_nearest_indices(working, full))
    sources = np.array(compute_nearest_indices(full, working))[shown]
    table[margin : margin + full] = np.stack([shown, sources + margin], axis=1)
    return _Axis(table.astype(np.int32), table[:, 0].tolist(), sources.tolist(), margin)


class Pasted(NamedTuple):
    """Complete masks, with their parts outside the image, on the results' device."""

    masks: list[BoxedMask]
    adopt: Callable[[], None]  # to be called before they are read


class Paster:
    """Holds no network or workspace, so results outlive their Engine."""

    def __init__(
        self, device: Device, ops: StageOps, geometry: Geometry, calibration: Calibration
    ) -> None:
        self._device, self._paste, self.calibration = device, ops.paste, calibration
        self.geometry, self.masks_a_paste = geometry, device.masks_a_paste
        self._output: torch.device | None = None  # None stands for NumPy
        self._has_example = False
        self._axes = [_axis(*x) for x in zip(geometry.full_shape, geometry.shape, strict=True)]
        height, width = geometry.full_shape
        self.image = Box(0, 0, height, width)
        self.canvas = Box(-(height // 4), -(width // 4), height + height // 4, width + width // 4)

    def follow(self, masks: Array | None) -> None:
        """Results come in the kind of the first masks that the caller gives."""
        if masks is not None and not self._has_example:
            self._output = masks.device if isinstance(masks, Tensor) else None
            self._has_example = True

    @property
    def _to_host(self) -> bool:
        return self._output is None or self._output.type == "cpu"

    def draw(self, masks: Iterable[BoxedMask], count: int, area: Box) -> Tensor:
        """bool [count, H, W] that span `area`, from pasted masks."""
        if self._to_host:
            return draw_on_host(masks, count, area)
        images = torch.zeros(count, *area.shape, dtype=torch.bool, device=self._output)
        for image, mask in zip(images, masks, strict=True):
            mask.draw(image, area)
        return images

    def export(self, values: Array) -> Array:
        """As the kind of array that the caller's masks were."""
        if self._output is None:
            return values.numpy() if isinstance(values, Tensor) else values
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
        return (
            self._device.upload(tensor)
            if self._output == self._device.torch_device
            else tensor.to(self._output)
        )

    def paste(self, estimates: Sequence[Estimate]) -> Pasted:
        regions = [self._region(estimate) for estimate in estimates]
        with self.reading():
            out = self._paste_all(estimates, regions).view(torch.bool)
            out = self._device.download(out) if self._to_host else out.to(self._output)
            adopt = self._device.handover(out)
        parts = out.split_with_sizes([box.area for box in regions])
        return Pasted(
            [BoxedMask(b, x.view(b.shape)) for b, x in zip(regions, parts, strict=True)], adopt
        )

    def reading(self) -> AbstractContextManager[object]:
        """Stored masks may be read within this block."""
        return self._device.pasting(not self._to_host)

    def beside(self, mask: BoxedMask, other: Tensor) -> Tensor:
        """A stored mask's pixels, on the other's device."""
        return self._device.borrowed(mask.pixels).to(other.device)

    def on_host(self, stored: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Tensors of one type. Those on the device come over in one transfer."""
        remote, fetched = [x for x in stored if not x.is_cpu], iter(list[Tensor]())
        if remote:
            with self._device.pasting(False):
                joined = torch.cat([self._device.borrowed(x).flatten() for x in remote]).cpu()
            fetched = iter(joined.split_with_sizes([x.numel() for x in remote]))
        return [(x if x.is_cpu else next(fetched).view(x.shape)).numpy() for x in stored]

    def working_pixels(self) -> list[NDArray[np.int32]]:
        """The working row that each of the image's rows shows, and likewise for its columns."""
        return [
            axis.table[axis.margin :][:size, 0]
            for axis, size in zip(self._axes, self.image.shape, strict=True)
        ]

    def count_pixels(self, masks: Sequence[BoxedMask]) -> list[int]:
        """Those on the device come back in one transfer."""
        if all(mask.pixels.is_cpu for mask in masks):
            return [int(np.count_nonzero(mask.pixels.numpy())) for mask in masks]
        with self.reading():
            place = next(mask.pixels.device for mask in masks if not mask.pixels.is_cpu)
            counts = [self._device.borrowed(mask.pixels).sum() for mask in masks]
            return torch.stack([count.to(place) for count in counts]).tolist()

    def _region(self, estimate: Estimate) -> Box:
        """Encloses every pixel that can be set."""
        rows, columns = self._axes
        region = Box()
        if estimate.prediction and (box := estimate.prediction.working_box):
            (y0, y1), (x0, x1) = rows.showing(box.y0, box.y1), columns.showing(box.x0, box.x1)
            region = Box(y0, x0, y1, x1) or Box()
        if estimate.visible:
            box = estimate.visible.box
            (y0, y1), (x0, x1) = (
                rows.sourced_from(box.y0, box.y1),
                columns.sourced_from(box.x0, box.x1),
            )
            region = region | box | Box(y0, x0, y1, x1)
        return region or Box()

    def _paste_all(self, estimates: Sequence[Estimate], regions: list[Box]) -> Tensor:
        *offsets, total = accumulate((region.area for region in regions), initial=0)
        out = torch.empty(total, dtype=torch.uint8, device=self._device.torch_device)
        by_size = defaultdict(list)  # a carried shape has fewer logits than the model gives
        for work in zip(estimates, regions, offsets, strict=True):
            if work[1]:
                by_size[work[0].prediction and work[0].prediction.room.shape[-1]].append(work)
        for group in by_size.values():
            self._launch(group, out)
        return out

    def _launch(self, work: list[tuple[Estimate, Box, int]], out: Tensor) -> None:
        records, predictions, visible, visible_offset = [], [], [], 0
        top, left, device = self.canvas.y0, self.canvas.x0, self._device
        for image, ((shown, prediction, *_), region, offset) in enumerate(work):
            seen, crop = shown.box if shown else Box(), prediction.crop if prediction else (0, 0, 0)
            place = offset, region.y0 - top, region.x0 - left, *region.shape
            mask = visible_offset, seen.y0 - top, seen.x0 - left, *seen.shape
            records.append(PasteRecord(*place, image if prediction else 0, *crop, *mask))
            visible_offset += seen.area
            predictions += [prediction] if prediction else []
            visible += [shown.pixels] if shown else []
        size = predictions[0].room.shape[-1] if predictions else 1
        self._paste(
            self._joined(_runs(predictions), torch.float32).view(-1, size, size),
            self._joined(visible, torch.bool).view(torch.uint8),
            device.staged(np.array(records, np.int64)),
            device.send(device.staged(self._axes[0].table)),
            device.send(device.staged(self._axes[1].table)),
            out,
        )

    def _joined(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        """One flat tensor on the device, from parts that lie there or on the host."""
        device = self._device
        if not parts:
            return torch.zeros(1, dtype=dtype, device=device.torch_device)
        if len(parts) > 1 and all(part.is_cpu for part in parts):
            return device.send(device.staged_together(parts))
        parts = [device.upload(device.borrowed(part)).flatten() for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _runs(predictions: list[Prediction]) -> list[Tensor]:
    """Their logits, as few slices."""
    runs: list[tuple[Tensor, int, int]] = []
    for prediction in predictions:
        room, row = prediction.room, prediction.row
        if runs and runs[-1][0] is room and runs[-1][2] == row:
            runs[-1] = room, runs[-1][1], row + 1
        else:
            runs.append((room, row, row + 1))
    return [room[start:end] for room, start, end in runs]
