"""Row-wise run-length encoding of a mask image, and soft-edge detection.

The number of runs is small at any image size.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError

IntArray = NDArray[np.integer[Any]]

_MAX_STEP_WIDTH_FRACTION = 1 / 200  # Of the image width. A wider run is an object, not a step.
_SOFT_EDGE_FRACTION = 0.15
_MAX_SAMPLED_ROWS = 256
# One frame is weak evidence, so two nested objects must not count as a soft edge.
MIN_SHADE_COUNT = 3


@dataclass(frozen=True)
class Runs:
    """Maximal horizontal runs of equal values, in row-major order.

    Each field is [N]: the run's row, start column, length in pixels and value.
    """

    rows: IntArray
    columns: IntArray
    lengths: IntArray
    values: IntArray

    @classmethod
    def from_image(cls, image: NDArray[Any]) -> "Runs":
        """Encode `image` [H, W]."""
        starts = np.ones(image.shape, bool)
        np.not_equal(image[:, 1:], image[:, :-1], out=starts[:, 1:])
        offsets = np.flatnonzero(starts)
        rows, columns = np.divmod(offsets, image.shape[1])
        return cls(rows, columns, np.diff(offsets, append=image.size), image[rows, columns])

    def get_neighbors(self) -> tuple[IntArray, IntArray]:
        """Return each run's left and right neighbor values [N]; its own at an image border."""
        starts_row = self.columns == 0
        left = np.where(starts_row, self.values, np.roll(self.values, 1))
        return left, np.where(np.roll(starts_row, -1), self.values, np.roll(self.values, -1))

    def find_steps(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return bool [N] arrays that mark the narrow runs on rising and on falling slopes."""
        left, right = self.get_neighbors()
        narrow = self.lengths <= max(
            2, _MAX_STEP_WIDTH_FRACTION * (self.columns[-1] + self.lengths[-1])
        )
        rising = narrow & (left < self.values) & (self.values < right)
        return rising, narrow & (left > self.values) & (self.values > right)


@dataclass
class EdgeStatistics:
    """Counts of value transitions, and of the rising and falling steps among them.

    An id map jumps between values, whereas blur and interpolation produce intermediate steps.
    """

    count: int = 0
    rising: int = 0
    falling: int = 0

    def add(self, runs: Runs) -> None:
        """Accumulate the transitions of `runs`."""
        rising, falling = runs.find_steps()
        self.count += int(np.count_nonzero(runs.columns))
        self.rising += int(rising.sum())
        self.falling += int(falling.sum())

    @property
    def is_soft(self) -> bool:
        """Whether enough transitions are gradual to indicate blur or interpolation."""
        # A mostly occluded object also produces steps, but in one direction only.
        return 2 * min(self.rising, self.falling) > _SOFT_EDGE_FRACTION * self.count


def has_soft_edges(id_map: NDArray[Any]) -> bool:
    """Return whether the values of `id_map` [H, W] are shades of an edge rather than ids."""
    edges, runs = EdgeStatistics(), Runs.from_image(id_map[:: -(-len(id_map) // _MAX_SAMPLED_ROWS)])
    edges.add(runs)
    return edges.is_soft and len(np.trim_zeros(np.unique(runs.values))) >= MIN_SHADE_COUNT


def require_id_map(id_map: NDArray[Any]) -> None:
    """Raise `InputError` if `id_map` [H, W] has soft edges."""
    if has_soft_edges(id_map):
        raise InputError(
            f"an id map has soft edges, with {len(np.unique(id_map))} values up to {id_map.max()}: "
            "threshold a soft mask first, and resize id maps with the nearest filter. If every "
            "value is an object, give {id: mask}"
        )
