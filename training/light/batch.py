"""Concatenated examples, so that transfers and training steps use a few large tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from training.student import Example


def count_tubelets(example: Example) -> int:
    """Return the number of tubelets in `example`."""
    return example["tubelets"].shape[0]


@dataclass(frozen=True)
class Batch:
    """Examples that are concatenated along the tubelet axis."""

    tensors: Example
    lengths: list[int]  # each example's tubelet count; equal neighbors share an attention call

    @staticmethod
    def from_examples(examples: list[Example]) -> "Batch":
        """Concatenate `examples`, sorted by tubelet count."""
        examples = sorted(examples, key=count_tubelets)
        tensors = {name: torch.cat([x[name] for x in examples]) for name in examples[0]}
        return Batch(tensors, [count_tubelets(x) for x in examples])

    def get_frames(self, name: str) -> Tensor:
        """Return the per-frame tensor `name`, reshaped from [tubelets, 2, ...] to [frames, ...]."""
        return self.tensors[name].flatten(0, 1)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on `device`. The copy is non-blocking."""
        moved = {name: x.to(device, non_blocking=True) for name, x in self.tensors.items()}
        return Batch(moved, self.lengths)

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned host memory. `DataLoader` calls this."""
        return Batch({name: x.pin_memory() for name, x in self.tensors.items()}, self.lengths)
