"""Host memory for logits. A crowd's can take many gigabytes, so past a budget it lies in files."""

import os
import tempfile
from functools import partial
from math import prod

import torch
from torch import Tensor

from runtime.backends.budget import Budget
from runtime.cache import get_cache_directory


class HostRooms:
    def __init__(self, budget: int = 1 << 30) -> None:
        self._budget = Budget(budget)

    def __call__(self, *shape: int) -> Tensor:
        """fp32, with any contents."""
        in_memory = partial(torch.empty, shape, dtype=torch.float32, device="cpu")
        if (room := self._budget.spend(4 * prod(shape), in_memory)) is not None:
            return room
        try:
            return _in_file(shape)
        except OSError:  # without room on the disk, memory may still do
            return in_memory()


def _in_file(shape: tuple[int, ...]) -> Tensor:
    """The system keeps such pages in memory only while it has memory to spare."""
    # /tmp is often memory itself
    (folder := get_cache_directory()).mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix="logits-") as file:
        os.posix_fallocate(file.fileno(), 0, 4 * prod(shape))  # or a full disk would be a SIGBUS
        room = torch.from_file(file.name, True, prod(shape), dtype=torch.float32, device="cpu")
    return room.view(shape)
