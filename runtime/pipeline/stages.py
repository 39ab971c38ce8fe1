"""One pass over a batch of windows. The same code runs eagerly and under graph capture."""

import torch
from torch import Tensor

from runtime.model.wiring import Wiring
from runtime.pipeline.workspace import Workspace
from runtime.trace import span


class Stages(Wiring):
    @torch.no_grad()
    def prepare(self, space: Workspace) -> None:
        """All that comes before the host learns how many tokens are kept."""
        with span("select"):
            self.ops.select(space.staged, space.slots, space.selection)
        with span("crop"):
            self.ops.crop(space.staged, space.slots, space.logits.shape[-1], space.pixels)

    @torch.no_grad()
    def infer(
        self,
        space: Workspace,
        bucket: int,
        tubelets: slice = slice(None),
        views: Tensor | None = None,
    ) -> None:
        """`tubelets` picks those that the head decodes, counted through the whole batch."""
        mask, half, _, kept, rank, _ = space.selection
        logits, slots, extents = (
            x.flatten(0, 1).unflatten(0, (-1, 2))[tubelets].flatten(0, 1)
            for x in (space.logits, space.slots, space.extents)
        )
        kept = kept[:, :bucket].contiguous()
        logits.copy_(self(space.pixels, kept, rank, mask, half, tubelets, views).flatten(0, 1))
        with span("extent"):
            self.ops.extent(logits, slots, extents)
            # See SlotBoxes::has_overflow. The sum is finite only if every logit is.
            extents.masked_fill_(~logits.sum((1, 2)).isfinite()[:, None, None], -1)
