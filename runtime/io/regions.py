"""Masks cropped to their bounding boxes, so that cost scales with object size, not frame size."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime.runs import MIN_SHADE_COUNT, Runs, has_soft_edges

Shape: TypeAlias = tuple[int, int]  # height, width

MIN_OCCLUDED_FRACTION = 0.05  # A smaller hidden fraction is within the error of a mask's edge.


class Region(NamedTuple):
    """A bool `mask` [h, w] whose top left pixel is at (`x`, `y`) in the frame."""

    x: int
    y: int
    mask: NDArray[np.bool_]

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that the region covers in the frame."""
        height, width = self.mask.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)

    @property
    def area(self) -> int:
        """The number of set pixels."""
        return int(np.count_nonzero(self.mask))

    def clip_to_frame(self, shape: Shape) -> "Region":
        """Return the part of the region inside a frame of `shape`, or `EMPTY_REGION`."""
        x, y = max(self.x, 0), max(self.y, 0)
        clipped = self.mask[y - self.y :, x - self.x :]
        clipped = clipped[: max(shape[0] - y, 0), : max(shape[1] - x, 0)]
        return Region(x, y, clipped) if clipped.size else EMPTY_REGION

    def to_mask(self, shape: Shape, x: int = 0, y: int = 0) -> NDArray[np.bool_]:
        """Return the region as a bool array of `shape` whose top left pixel is at (`x`, `y`)."""
        canvas = np.zeros(shape, bool)
        clipped = Region(self.x - x, self.y - y, self.mask).clip_to_frame(shape)
        canvas[clipped.slices] = clipped.mask
        return canvas


EMPTY_REGION = Region(0, 0, np.zeros((0, 0), bool))

Regions: TypeAlias = dict[int, Region]  # The visible objects of one frame, by object id.


def extract_regions(id_map: NDArray[Any]) -> Regions:
    """Return a tight region for each nonzero value of `id_map` [H, W]. A bool mask is object 1."""
    runs = Runs.from_image(id_map)
    order = np.argsort(runs.values, kind="stable")
    ids, group_starts = np.unique(runs.values[order], return_index=True)
    rows, columns = runs.rows[order], runs.columns[order]
    bounds = (
        np.minimum.reduceat(columns, group_starts),
        np.minimum.reduceat(rows, group_starts),
        np.maximum.reduceat(columns + runs.lengths[order], group_starts),
        np.maximum.reduceat(rows + 1, group_starts),
    )
    return {
        int(object_id): Region(x0, y0, id_map[y0:y1, x0:x1] == object_id)
        for object_id, (x0, y0, x1, y1) in zip(ids, np.transpose(bounds).tolist(), strict=True)
        if object_id
    }


def stack_masks(frames: Sequence[Regions], object_id: int, shape: Shape) -> NDArray[np.bool_]:
    """Return the masks of `object_id` in `frames` as bool [T, H, W], where `shape` is (H, W)."""
    masks = np.zeros((len(frames), *shape), bool)
    for mask, regions in zip(masks, frames, strict=True):
        region = regions.get(object_id, EMPTY_REGION)
        mask[region.slices] = region.mask
    return masks


def to_engine_masks(regions: Mapping[int, Region], shape: Shape) -> Any:
    """Convert `regions` to the Engine's input for a frame of `shape`.

    Returns an id map [H, W] if one can represent them, otherwise {object id: bool [H, W]}.
    """
    if min(regions, default=1) > 0:
        id_map = np.zeros(shape, np.uint8 if max(regions, default=0) < 256 else np.int64)
        for object_id, region in regions.items():
            existing = id_map[region.slices]
            if np.logical_and(existing, region.mask).any():
                break
            existing += region.mask * id_map.dtype.type(object_id)
        else:
            # The Engine rejects id maps with soft edges, even if the reader accepted the ids.
            if len(regions) < MIN_SHADE_COUNT or not has_soft_edges(id_map):
                return id_map
    return {object_id: region.to_mask(shape) for object_id, region in regions.items()}
