"""The host's share of a GPU's job: the product's own pipeline, with the device's work made free.

What is left is real: checking, scanning and cutting masks, copying frames to staging memory,
scheduling, and building results. Filling a pasted mask stands for its download. The cost of
launching copies and kernels is not counted.
"""

import os
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from bench.variants import TimedEngine
from bench.workload import Workload, draw_workload, timed
from runtime import Engine, _native
from runtime.backends.base import Backend
from runtime.backends.device import Device
from runtime.backends.gpu import Gpu
from runtime.kernels.language import next_power_of_2
from runtime.kernels.ops import TWIN_STAGES
from runtime.model.config import ModelConfig
from runtime.model.network import empty_network
from runtime.pipeline.inputs import Visible

SIZES = {"720p": (720, 1280), "1080p": (1080, 1920), "4K": (2160, 3840)}
OBJECTS = (1, 8, 32)
_LARGE_BYTES = 16 << 20


@cache
def _middle_square(size: int) -> Tensor:
    return torch.nn.functional.pad(torch.full((size // 2,) * 2, 8.0), (size // 4,) * 4, value=-8)


@cache
def _block(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8)


class _FreeDevice(Device):
    masks_a_paste = Gpu.masks_a_paste

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A GPU's pinned blocks are used again, where malloc would map large ones afresh."""
        if (count := prod(shape) * dtype.itemsize) < _LARGE_BYTES:
            return super().staging(shape, dtype)
        return _block(next_power_of_2(count))[:count].view(dtype).view(shape)

    def upload(self, tensor: Tensor) -> Tensor:
        return self.staged_together([tensor]).view(tensor.shape)

    def room_for_logits(self, frames: int, size: int) -> Tensor:
        return _middle_square(size).clone().expand(frames, -1, -1)  # a room is known by its address


class _FreeExecutor:
    """Every mask fills the middle half of its crop, as one that is cropped for does."""

    def __init__(self, scheduler: _native.Scheduler, backend: Backend) -> None:
        self._scheduler = scheduler
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        sides = [_native.SLOT_FIELDS.index(name) for name in ("crop_side", "full_side")]
        while not self._scheduler.is_stopped():
            if job := self._scheduler.pop_job(60):
                extents = job.slots[:, sides, None] * np.array([1, 1, 3, 3], np.int32) // 4
                if self._scheduler.complete_job(job, np.ascontiguousarray(extents)):
                    self._scheduler.commit_job(job)

    def close(self) -> None:
        self._thread.join()


def free_engine(config: ModelConfig) -> Engine:
    ops = replace(TWIN_STAGES, resize=lambda *_: None, paste=lambda *x: x[-1].fill_(1))
    backend = Backend("free", "fp32", config, _FreeDevice(), empty_network(config), ops=ops)
    return TimedEngine(replace(backend, largest_batch=8), _FreeExecutor)


def _offline(engine: Engine, frames: np.ndarray, visible: Visible) -> None:
    for track in engine.segment(frames, visible).values():
        _ = track.boxes, [found.cutout for found in track]


def _live(
    engine: Engine,
    work: Workload,
    visible: list[Visible],
    cutouts: bool,
    laps: int,
    latest: bool = False,
) -> float:
    """Mean seconds a frame, with every box read, after a lap to fill the window."""
    seconds = []
    with engine.stream(min(8, engine.config.window)) as stream:
        for _ in range(1 + laps):
            started = time.perf_counter()
            for frame, masks in zip(work.frames, visible, strict=True):
                results = stream.push(frame, masks)
                for done in [*results, stream.latest()] if latest else results:
                    _ = [(x.box, cutouts and x.cutout) for x in done.objects.values()]
            seconds.append((time.perf_counter() - started) / len(visible))
    return statistics.median(seconds[1:])


def host_times(
    config: ModelConfig,
    sizes: dict[str, tuple[int, int]],
    counts: tuple[int, ...],
    repeats: int,
) -> Iterator[tuple[str, dict[str, float]]]:
    """Milliseconds an object, on one thread, for masks given as an id map and as {id: mask}."""
    threads, memory = (
        torch.get_num_threads(),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
    )
    torch.set_num_threads(1)
    try:
        with free_engine(config) as engine:
            for (name, shape), count in ((x, n) for x in sizes.items() for n in counts):
                if 24 * shape[0] * shape[1] * count > memory / 2:
                    continue
                work = draw_workload(24, count, shape)
                ids = np.full(work.frames.shape[:3], 0, np.uint8 if count < 256 else np.uint16)
                for key, masks in work.visible.items():
                    np.putmask(ids, masks, key)
                by_frame: list[Visible] = [
                    {k: x[t] for k, x in work.visible.items()} for t in range(24)
                ]
                forms: dict[str, tuple[Visible, list[Visible]]] = {
                    "id map": (ids, list(ids)),
                    "dict": (work.visible, by_frame),
                }
                for form, (whole, each) in forms.items():
                    clip = timed(partial(_offline, engine, work.frames, whole), repeats, warm_up=2)
                    seconds = {
                        "clip": statistics.median(clip),
                        "push": _live(engine, work, each, False, repeats),
                        "push_and_latest": _live(engine, work, each, False, repeats, latest=True),
                        "push_and_cutouts": _live(engine, work, each, True, repeats),
                    }
                    yield (
                        f"{name}, {count} objects, {form}",
                        {k: 1000 * x / count for k, x in seconds.items()},
                    )
    finally:
        torch.set_num_threads(threads)
