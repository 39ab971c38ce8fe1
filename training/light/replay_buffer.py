"""Examples on the training device, drawn as batches that all have the same shapes."""

from collections import Counter

import numpy as np
import torch
from numpy.random import Generator

from training.light.batch import Batch
from training.student import Example

# The fraction of a batch's tubelets by example length. Examples with one tubelet fill the rest.
# Short examples add variety; whole windows keep the model from relying on their length.
_TUBELET_FRACTIONS = {12: 0.17, 6: 0.22, 3: 0.25}
_MAX_MEMORY_FRACTION = 0.35  # of a GPU
_CAPACITY_BATCHES = {"cpu": 60, "cuda": 200}
_MIN_CAPACITY = 512  # tubelets; more than several chunks


def plan_lengths(tubelet_count: int, max_length: int) -> list[int]:
    """Return the ascending lengths of a batch's examples, which sum to `tubelet_count`."""
    lengths: list[int] = []
    fraction = 0.0
    for length, own_fraction in _TUBELET_FRACTIONS.items():
        length, fraction = min(length, max_length), fraction + own_fraction
        remaining = tubelet_count - sum(lengths)
        count = round((fraction * tubelet_count - sum(lengths)) / length)
        lengths += [length] * min(count, remaining // length)
    return sorted(lengths + [1] * (tubelet_count - sum(lengths)))


class ReplayBuffer:
    """A ring of tubelets. `select_batch` runs on the host, and `gather_batch` on the device alone.

    Unused examples are selected first, and then those that have waited longest.
    """

    def __init__(self, lengths: list[int], first_chunk: Batch, device: torch.device) -> None:
        self.lengths, self.inserted_count, self.selected_count = lengths, 0, 0
        capacity = _CAPACITY_BATCHES[device.type] * sum(lengths)
        if device.type == "cuda":
            tubelet_bytes = sum(x[0].nbytes for x in first_chunk.tensors.values())
            byte_limit = _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
            capacity = min(capacity, int(byte_limit / tubelet_bytes))
        capacity = max(capacity, _MIN_CAPACITY)
        self._storage = {
            name: torch.empty(capacity, *x.shape[1:], dtype=x.dtype, device=device)
            for name, x in first_chunk.tensors.items()
        }
        self._indices = torch.zeros(sum(lengths), dtype=torch.int64, device=device)
        self._length_at = np.zeros(capacity, int)  # of the example that starts there, or 0
        self._last_use = np.zeros(capacity)  # `selected_count` at that time; -capacity if unused
        self._write_offset = 0
        self.insert_chunk(first_chunk)

    def insert_chunk(self, chunk: Batch) -> None:
        """Overwrite the oldest examples."""
        count, capacity = sum(chunk.lengths), len(self._length_at)
        start = self._write_offset if self._write_offset + count <= capacity else 0
        for name, tensor in chunk.tensors.items():
            self._storage[name][start : start + count].copy_(tensor, non_blocking=True)
        self._length_at[start : start + count] = 0
        self._length_at[start + np.cumsum([0, *chunk.lengths[:-1]])] = chunk.lengths
        self._last_use[start : start + count] = -capacity
        self._write_offset = start + count
        self.inserted_count += count

    def has_batch(self) -> bool:
        """Whether there are enough examples of every length."""
        return all((self._length_at == x).sum() >= n for x, n in Counter(self.lengths).items())

    def select_batch(self, rng: Generator) -> None:
        """Choose the examples that `gather_batch` returns. Requires `has_batch()`."""
        indices = []
        for length, count in Counter(self.lengths).items():
            starts = np.flatnonzero(self._length_at == length)
            # The noise keeps examples from recurring in the same batches.
            keys = self._last_use[starts] + rng.random(len(starts)) * len(starts) * length / 2
            starts = starts[np.argpartition(keys, count - 1)[:count]]
            self._last_use[starts] = self.selected_count
            indices.append((starts[:, None] + np.arange(length)).ravel())
        selected = torch.from_numpy(np.concatenate(indices))
        # A copy from pageable memory would wait for the previous step.
        selected = selected.pin_memory() if self._indices.is_cuda else selected
        self._indices.copy_(selected, non_blocking=True)
        self.selected_count += len(selected)

    def gather_batch(self) -> Example:
        """Return the selected examples' tensors, in the order of `lengths`."""
        return {name: x[self._indices] for name, x in self._storage.items()}
