"""Brings a chunk of frames and masks to the device, at working resolution."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime._native import CameraMotionEstimator, Geometry
from runtime.backends.device import Device
from runtime.kernels.ops import StageOps
from runtime.pipeline.boxes import Box, BoxedMask
from runtime.pipeline.frame_record import FrameRecord, Sighting, VisibleMasks
from runtime.pipeline.inputs import Chunk
from runtime.pipeline.mask_cuts import Found, MaskCutter
from runtime.runs import MIN_SHADE_COUNT, require_id_map
from runtime.trace import span

_UPLOAD_BYTES = (
    64 << 20
)  # at a time: each part costs the host 0.3 ms, and its size in pinned memory
_CAMERA_SAMPLES = 320  # along the longer side


@dataclass(frozen=True)
class Ingested:
    frames: Tensor  # uint8 [n, h, w, 3], RGB
    masks: Tensor  # uint8, flat: the pixels that `sightings` point to
    sightings: NDArray[np.int64]  # [count, 8]: object, frame, box, address, area
    records: list[FrameRecord]


class Ingest:
    """Nothing that it returns shares memory with the caller's arrays."""

    def __init__(
        self, device: Device, ops: StageOps, geometry: Geometry, swap_colours: bool
    ) -> None:
        self._device, self._resize, self._swap_colours = device, ops.resize, swap_colours
        self._shape, self._cut = geometry.shape, MaskCutter(device, ops, geometry)
        self._camera = CameraMotionEstimator()
        self._step = -(-max(geometry.full_shape) // _CAMERA_SAMPLES)
        self._sample_pixels = self._step * max(geometry.shape) / max(geometry.full_shape)
        self._last_ids: set[int] = set()

    def __call__(self, chunk: Chunk, first_frame: int) -> Ingested:
        with span("ingest"), self._device.ingesting(*chunk.tensors()):
            # First, so that the device resizes them while the host scans the masks.
            frames = self._frames(chunk.frames)
            found, counts, full, working = self._cut(chunk.visible)
            if isinstance(chunk.visible, Tensor):
                self._refuse_shades(chunk.visible, found)
            records = [
                FrameRecord(index, shift, VisibleMasks(self._device))
                for index, shift in enumerate(self._camera_shifts(chunk.frames), first_frame)
            ]
        full_areas, areas = found.areas.T
        parts = full.view(torch.bool).split_with_sizes(full_areas.tolist())
        rows = zip(*(x.tolist() for x in (*found, counts)), parts, strict=True)
        for key, index, (edges, working_edges), count, pixels in rows:
            box = Box(*edges)
            records[index].visible[key] = BoxedMask(box, pixels.view(box.shape))
            if count:
                records[index].sightings[key] = Sighting(Box(*working_edges), count)
        addresses = working.data_ptr() + areas.cumsum() - areas
        columns = found.objects, first_frame + found.frames, found.boxes[:, 1], addresses, counts
        return Ingested(frames, working, np.column_stack(columns), records)

    def sight(self, mask: Tensor) -> Sighting | None:
        with self._device.ingesting(mask):
            found, counts, _, _ = self._cut({0: mask})
        return Sighting(Box(*found.boxes[0, 1].tolist()), int(counts[0])) if counts.any() else None

    def _refuse_shades(self, maps: Tensor, found: Found) -> None:
        """A soft mask brings many new ids. A GPU is waited for only if the largest is white."""
        ids = set(found.objects.tolist())
        if len(ids - self._last_ids) >= MIN_SHADE_COUNT and (maps.is_cpu or max(ids) == 255):
            require_id_map(maps[int(np.bincount(found.frames).argmax())].cpu().numpy())
        self._last_ids = ids

    def _camera_shifts(self, frames: Tensor) -> list[tuple[float, float]]:
        samples = frames[:, :: self._step, :: self._step].cpu().numpy()
        shifts = self._camera.estimate_shifts(samples, torch.get_num_threads())
        return [(y * self._sample_pixels, x * self._sample_pixels) for y, x in shifts]

    def _frames(self, frames: Tensor) -> Tensor:
        shape, place = (len(frames), *self._shape, 3), self._device.torch_device
        out = torch.empty(shape, dtype=torch.uint8, device=place)
        step = max(1, _UPLOAD_BYTES // frames[0].numel())
        for part, into in zip(frames.split(step), out.split(step), strict=True):
            self._resize(self._device.upload(part).contiguous(), self._swap_colours, into)
        return out
