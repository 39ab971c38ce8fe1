"""Converts between regions and COCO RLE or polygon masks, without allocating a full frame."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco

from runtime.errors import InputError
from runtime.io.annotations.records import parse_integer
from runtime.io.regions import EMPTY_REGION, Region, Shape

# Each count is up to six continuation characters and one final character.
_COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}[0-O])+")


def encode(region: Region, shape: Shape) -> dict[str, Any]:
    """Return `region` as compressed COCO RLE. It must be inside the frame of `shape` (H, W)."""
    height, width = shape
    padded = np.zeros((region.mask.shape[0] + 2, region.mask.shape[1]), bool)
    padded[1:-1] = region.mask
    rows, columns = np.divmod(np.flatnonzero(padded[1:] != padded[:-1]), max(padded.shape[1], 1))
    # A run that wraps from one column to the next has two coincident edges, which cancel.
    edges, multiplicity = np.unique(
        (columns + region.x) * height + rows + region.y, return_counts=True
    )
    edges = edges[(multiplicity == 1) & (edges < height * width)]
    counts = np.diff(edges, prepend=0, append=height * width).tolist()
    encoded = coco.frPyObjects({"size": shape, "counts": counts}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def decode(segmentation: Any, shape: Shape) -> Region:
    """Return the region of `segmentation`, COCO RLE or polygons, in a frame of `shape` (H, W).

    Raises `InputError` if it is malformed or was made for another size.
    """
    counts = _parse_counts(segmentation, shape)
    if counts.sum() != shape[0] * shape[1] or counts.min() < 0:
        raise InputError(
            f"a mask's run lengths must be non-negative and sum to {shape[0] * shape[1]}, "
            f"got a sum of {counts.sum()} and a minimum of {counts.min(initial=0)}"
        )
    ends = np.cumsum(counts)[1::2]
    starts = ends - counts[1::2]
    starts, ends = starts[starts < ends], ends[starts < ends]
    if not len(starts):
        return EMPTY_REGION
    (left, top), (right, bottom) = np.divmod(starts, shape[0]), np.divmod(ends - 1, shape[0])
    y0, y1 = (top.min(), bottom.max() + 1) if (left == right).all() else (0, shape[0])
    height, width = y1 - y0, right[-1] - left[0] + 1
    first = (left - left[0]) * height + top - y0
    edges = np.stack([first, first + ends - starts], axis=1).ravel()
    lengths = np.diff(edges, prepend=0, append=height * width)
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Region(int(left[0]), int(y0), np.ascontiguousarray(pixels.reshape(width, height).T))


def has_area(segmentation: Any) -> bool:
    """Return False if `segmentation` is empty, or is polygons with under three points in total."""
    if not isinstance(segmentation, list):
        return bool(segmentation)
    parts = [x if isinstance(x, list) else [x] for x in segmentation]
    return sum(len(x) if isinstance(x, list) else 1 for part in parts for x in part) >= 6


def _parse_counts(segmentation: Any, shape: Shape) -> NDArray[np.int64]:
    if isinstance(segmentation, list):
        merged = coco.merge(coco.frPyObjects(_parse_polygons(segmentation, shape), *shape))
        return _decompress_counts(merged["counts"].decode())
    match segmentation:
        case {"size": [height, width]} if (parse_integer(height), parse_integer(width)) != shape:
            raise InputError(
                f"a mask has size {width} x {height}, but the frames {shape[1]} x {shape[0]}"
            )
        case {"size": [_, _], "counts": str(text)}:
            return _decompress_counts(text)
        case {"size": [_, _], "counts": list(counts)} if all(
            isinstance(n, int | float) and 0 <= n < 2**32 and n % 1 == 0 for n in counts
        ):
            return np.array(counts, np.int64)
    raise InputError(
        "a segmentation is neither a list of polygons nor {size, counts}: " + str(segmentation)[:80]
    )


def _decompress_counts(text: str) -> NDArray[np.int64]:
    """Decode RLE counts. pycocotools does not expose them, and reads out of bounds on bad ones."""
    if not _COMPRESSED_COUNTS.fullmatch(text):
        raise InputError(f"a mask's counts are truncated or not COCO RLE: {text[:80]!r}")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    last = np.flatnonzero(codes < 32)
    sizes = np.diff(last, prepend=-1)
    first = last - sizes + 1
    digits = np.arange(len(codes)) - np.repeat(first, sizes)
    counts = np.add.reduceat((codes & 31) << 5 * digits, first) - (codes[last] >> 4 << 5 * sizes)
    counts[1::2], counts[2::2] = np.cumsum(counts[1::2]), np.cumsum(counts[2::2])
    return np.asarray(counts)


def _parse_polygons(segmentation: list[Any], shape: Shape) -> list[list[float]]:
    """Return flat coordinate lists. Also accepts one unnested polygon, and points as pairs."""
    is_single_polygon = all(not isinstance(part, list) or len(part) == 2 for part in segmentation)
    try:
        parts = [
            np.array(part, float).ravel()
            for part in ([segmentation] if is_single_polygon else segmentation)
        ]
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            f"a polygon has values other than numbers: {str(segmentation)[:80]}"
        ) from None
    polygons = [points for points in parts if len(points) >= 6]  # The others have no area.
    if not polygons or any(len(points) % 2 for points in polygons):
        raise InputError(
            f"a polygon needs x and y for at least three points: {str(segmentation)[:80]}"
        )
    points = np.concatenate(polygons).reshape(-1, 2)
    max_coordinate = np.abs(points).max()
    if not max_coordinate <= 4 * max(shape) or (points.min(axis=0) > shape[::-1]).any():
        raise InputError(
            f"a polygon with coordinates up to {max_coordinate:g} is outside the "
            f"{shape[1]} x {shape[0]} frame: was it drawn for another size?"
        )
    if 0 < max_coordinate <= 1 and (points % 1).any():
        raise InputError("a polygon's coordinates range from 0 to 1: scale them to pixels")
    return [points.tolist() for points in polygons]
