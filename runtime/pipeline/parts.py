"""A light model's pass over the part of each window that is read: a still, or an excerpt.

Each stands in for `Stages`, on a workspace of whole windows.
"""

from dataclasses import replace

import torch
from torch import Tensor

from runtime._native import SLOT_FIELDS, get_subwindow_length
from runtime.backends.base import Backend
from runtime.model.observer import other_views
from runtime.pipeline.stages import Stages
from runtime.pipeline.workspace import Workspace

EXCERPT = SLOT_FIELDS.index("subwindow_start")


def runs_parts(backend: Backend) -> bool:
    return bool(backend.config.observer) and backend.name != "tensorrt"  # its shapes are fixed


class Part:
    def __init__(self, backend: Backend, stages: Stages, whole: Workspace, frames: int) -> None:
        self.backend = replace(backend, config=replace(backend.config, window=frames))
        self._stages = stages
        own = Workspace.allocate(self.backend, whole.staged, len(whole.slots))
        self.space = replace(own, selection=own.selection._replace(counts=whole.selection.counts))


class Stills(Part):
    """Windows that each repeat one frame need one tubelet."""

    def __init__(self, backend: Backend, stages: Stages, whole: Workspace) -> None:
        super().__init__(backend, stages, whole, 2)

    def prepare(self, whole: Workspace) -> None:
        space = self.space.first(len(whole.slots))
        space.slots.copy_(whole.slots[:, :2])
        self._stages.prepare(space)

    def infer(self, whole: Workspace, bucket: int) -> None:
        space = self.space.first(len(whole.slots))
        self._stages.infer(space, bucket)
        # A window's last frame is read from its last slot.
        whole.logits[:, -1].copy_(space.logits[:, 0])
        whole.extents[:, -1].copy_(space.extents[:, 0])


class Excerpts(Part):
    """A stream's windows overlap. Only the new frames are encoded, with the masks of all."""

    def __init__(self, backend: Backend, stages: Stages, whole: Workspace) -> None:
        super().__init__(backend, stages, whole, get_subwindow_length(backend.config.window))

    def prepare(self, whole: Workspace) -> None:
        space = self.space.first(len(whole.slots))
        # First, since both count their kept tokens in the same place.
        self._stages.ops.select(whole.staged, whole.slots, whole.selection)
        space.slots.copy_(whole.slots[self._places(whole)])
        self._stages.prepare(space)

    def infer(self, whole: Workspace, bucket: int) -> None:
        space, (windows, frames) = self.space.first(len(whole.slots)), self._places(whole)
        views = other_views(whole.selection.half)[windows, frames[:, ::2] // 2]
        self._stages.infer(space, bucket, views=views)
        whole.logits[windows, frames] = space.logits
        whole.extents[windows, frames] = space.extents

    def _places(self, whole: Workspace) -> tuple[Tensor, Tensor]:
        """[B, 1] and [B, frames]. They stay on the device, so that one graph serves any start."""
        counts = len(whole.slots), self.backend.config.window
        windows, steps = (torch.arange(x, device=whole.slots.device) for x in counts)
        return windows[:, None], whole.slots[:, :1, EXCERPT] + steps


def excerpts_for(backend: Backend, stages: Stages, whole: Workspace) -> Excerpts | None:
    possible = runs_parts(backend) and get_subwindow_length(backend.config.window)
    return Excerpts(backend, stages, whole) if possible else None
