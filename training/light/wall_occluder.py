"""Adds a straight-edged occluder to a sample, like a table, a hedge, a door frame or a truck.

Rendered scenes rarely have one that occludes the object in every frame. Without such examples, a
model predicts the visible mask as the amodal mask.
"""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from training.light.track_samples import MIN_VISIBLE_AREA, WINDOW, TrackSample
from training.render.model import Array

_WALL_ID = 255
_BEHIND_PROBABILITY = 0.15  # of a wall behind the object, so that a seam is no cue to occlusion
_MIN_VISIBLE_FRACTION = 0.55  # of the object, before the wall is added
_PROFILE_LENGTH = 4096  # pixels along a wall, after which its edge profile repeats


def _sample_wall_path(sample: TrackSample, size: float, rng: Generator) -> Array:
    """Return the wall's (x, y) [T, 2]. It is fixed to the background, or follows the object."""
    time = np.linspace(-0.5, 0.5, len(sample.visible))
    if rng.random() < 0.35:
        return np.array(sample.camera)[:, ::-1]
    boxes = np.array([cv2.boundingRect(x.view(np.uint8)) for x in sample.amodal])
    coefficient_count = min(3, len(time))
    fit = np.polyfit(
        time, boxes[:, :2] + boxes[:, 2:] / 2, coefficient_count - 1, w=(boxes[:, 2] > 0) + 1e-3
    )
    drift = rng.normal(0, [0.3, 0.06]) * size * len(time) / WINDOW
    return np.asarray(np.vander(time, coefficient_count) @ fit + np.outer(time, drift))


def _sample_edge_profile(size: float, rng: Generator) -> Array:
    """Return the edge's offset from a straight line, in pixels, along its length."""
    bumps = rng.normal(0, rng.choice([0, 0, 0.015]) * size, (1, rng.integers(40, 400)))
    return np.asarray(cv2.resize(bumps, (_PROFILE_LENGTH, 1), interpolation=cv2.INTER_CUBIC)[0])


def _sample_wall_masks(sample: TrackSample, path: Array, size: float, rng: Generator) -> Array:
    """Return bool [T, H, W], which hides 10 to 65% of the object in its most visible frame."""
    quarter_turns = rng.choice(4, p=[0.27, 0.34, 0.27, 0.12])  # most occluders stand on the ground
    angle = quarter_turns * np.pi / 2 + rng.normal(
        0, rng.choice([0.05, 0.17, 0.5], p=[0.3, 0.55, 0.15])
    )
    cos, sin = np.cos(angle), np.sin(angle)
    height, image_width = sample.visible.shape[1:]
    rows, columns = np.arange(height)[:, None], np.arange(image_width)
    depth, along = columns * cos + rows * sin, (rows * cos - columns * sin).astype(int)
    most_visible_frame = int(np.count_nonzero(sample.visible, axis=(1, 2)).argmax())
    depth = (depth + _sample_edge_profile(size, rng)[along % _PROFILE_LENGTH]).astype(np.float32)
    edge = np.quantile(depth[sample.visible[most_visible_frame]], rng.uniform(0.35, 0.9))
    edges = edge + (path - path[most_visible_frame]) @ [cos, sin]
    width = size * rng.uniform(0.4, 1.5) if rng.random() < 0.2 else np.inf
    return np.stack([(depth > x) & (depth < x + width) for x in edges.tolist()])


def _tile_texture(
    texture: Array, path: Array, shape: tuple[int, ...], rng: Generator
) -> list[Array]:
    """Return each frame's view of `texture`, tiled by reflection and moved along `path`."""
    zoom = np.exp(rng.normal(0.1, 0.4))
    texture = cv2.resize(texture, None, fx=zoom, fy=zoom)
    period = 2 * np.array(texture.shape[:2])
    corners = (rng.integers(period) - path[:, ::-1].round().astype(int)) % period
    pad_bottom, pad_right = (period // 2 + shape).tolist()
    tiled = cv2.copyMakeBorder(texture, 0, pad_bottom, 0, pad_right, cv2.BORDER_REFLECT)
    return [tiled[y : y + shape[0], x : x + shape[1]] for y, x in corners]


def add_wall_occluder(sample: TrackSample, texture: Array, rng: Generator) -> TrackSample:
    """Return `sample` with a wall that is textured with `texture`, uint8 [H, W, 3].

    `sample` is returned unchanged if too little of the object would be visible.
    """
    if np.count_nonzero(sample.visible) < _MIN_VISIBLE_FRACTION * np.count_nonzero(sample.amodal):
        return sample
    size = 1.4 * float(np.sqrt(np.count_nonzero(sample.amodal, axis=(1, 2)).max()))
    path = _sample_wall_path(sample, size, rng)
    wall_masks = _sample_wall_masks(sample, path, size, rng)
    is_behind = sample.ids is not None and rng.random() < _BEHIND_PROBABILITY
    if is_behind:
        wall_masks &= (sample.ids == 0) & ~sample.visible
    visible = sample.visible & ~wall_masks
    if np.count_nonzero(visible) < max(
        MIN_VISIBLE_AREA * len(visible), 0.25 * sample.visible.sum()
    ):
        return sample

    frames, blur_sigma = sample.frames.copy(), rng.uniform(0.3, 1.2)
    wall_images = _tile_texture(texture, path, wall_masks.shape[1:], rng)
    for frame, wall_mask, wall_image in zip(frames, wall_masks, wall_images, strict=True):
        alpha = cv2.GaussianBlur(wall_mask.astype(np.float32), (5, 5), blur_sigma)
        frame[:] = cv2.blendLinear(wall_image, frame, alpha, 1 - alpha)
    ids = None if sample.ids is None else np.where(wall_masks, np.uint8(_WALL_ID), sample.ids)
    return replace(sample, frames=frames, visible=visible, ids=ids)
