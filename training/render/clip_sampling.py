"""Samples one scene's frames from real footage."""

import cv2
import numpy as np
from numpy.random import Generator

from training.material import Clip
from training.render.model import Array
from training.render.scene_spec import FRAME_COUNT


def sample_frame_indices(frame_count: int, rng: Generator) -> Array:
    """Return FRAME_COUNT evenly spaced indices below `frame_count`, ascending or descending."""
    stride = min(int(rng.integers(1, 4)), (frame_count - 1) / (FRAME_COUNT - 1))
    first = rng.uniform(0, frame_count - 1 - stride * (FRAME_COUNT - 1) + 1e-6)
    return np.rint(first + stride * np.arange(FRAME_COUNT)).astype(int)[:: rng.choice([-1, 1])]


def sample_untruncated_indices(clip: Clip, rng: Generator) -> Array | None:
    """Return random frame indices of `clip`, or None if its object touches an image edge in them.

    The object's shape is unknown beyond the edge.
    """
    indices = sample_frame_indices(len(clip.frames), rng)
    masks = clip.masks[indices]
    return None if masks[:, [0, 1, -2, -1]].any() or masks[..., [0, 1, -2, -1]].any() else indices


def extract_object(clip: Clip, indices: Array) -> Array:
    """Return RGBA uint8 [FRAME_COUNT, H, W, 4]: a crop that tracks `clip`'s object at `indices`."""
    boxes = np.array([cv2.boundingRect(clip.masks[t]) for t in indices])
    corners, sizes, time = boxes[:, :2], boxes[:, 2:], np.arange(FRAME_COUNT)
    path = np.rint(np.vander(time, 3) @ np.polyfit(time, corners + sizes / 2, 2)).astype(int)
    offsets = corners - path - (corners - path).min(axis=0) + 2
    images = np.zeros((FRAME_COUNT, *(offsets + sizes + 2).max(axis=0)[::-1], 4), np.uint8)
    for image, t, shift in zip(images, indices, offsets - corners, strict=True):
        rgba = np.dstack([clip.frames[t], 255 * clip.masks[t]])
        image[...] = cv2.warpAffine(rgba, np.c_[np.eye(2), shift], image.shape[1::-1])
    return images
