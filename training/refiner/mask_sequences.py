"""Mask sequences of a partly occluded object, longer and more varied than rendered scenes."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from training.render.model import Array
from training.render.posing import sample_noise
from training.render.scene import Scene, Target
from training.render.tracker import add_mask_noise

_FRAME_COUNT, _HEIGHT, _WIDTH = 40, 200, 352


@dataclass(frozen=True)
class MaskSequence:
    """One object's visible and amodal masks over T frames, without images."""

    visible: Array  # bool [T, H, W]
    amodal: Array
    camera: Array  # [T, 2]: the background's displacement (y, x), in pixels


def extract_silhouettes(scene: Scene) -> list[Array]:
    """Return the untruncated amodal masks of `scene`'s targets, each cropped, uint8 [T, H, W].

    People and animals are listed four times, since they deform.
    """
    silhouettes = []
    for target in scene.targets:
        masks = scene.complete(target)
        if min(target.complete_area) > 800 and not (
            masks[:, [0, -1]].any() or masks[..., [0, -1]].any()
        ):
            x, y, width, height = cv2.boundingRect(np.asarray(masks.any(0), np.uint8))
            is_deformable = scene.kinds[target.id - 1] in ("person", "animal")
            silhouettes += [masks[:, y : y + height, x : x + width].astype(np.uint8)] * (
                1 + 3 * is_deformable
            )
    return silhouettes


def extract_sequence(scene: Scene, target: Target, camera: Array) -> MaskSequence:
    """Return the masks of `target` in `scene`, with the camera motion `camera` [T, 2]."""
    return MaskSequence(scene.visible(target), scene.complete(target)[scene.window], camera)


def _animate_silhouette(
    silhouettes: list[Array], times: Array, path: Array, size: float, rng: Generator
) -> Array:
    """Play a silhouette forward and backward along `path` (x, y), with zoom and distortion."""
    silhouette = silhouettes[rng.integers(len(silhouettes))]
    frame_times, last = times * _FRAME_COUNT, len(silhouette) - 1
    frame_positions = rng.integers(last) + frame_times * rng.choice([0, 1, 2], p=[0.15, 0.6, 0.25])
    order = np.abs(frame_positions.astype(int) % (2 * last) - last)
    boxes = np.array([cv2.boundingRect(x) for x in silhouette])
    steps = np.arange(len(silhouette))
    centers = np.vander(steps, 2) @ np.polyfit(steps, boxes[:, :2] + boxes[:, 2:] / 2, 1)
    zoom = size / np.median(np.sqrt(boxes[:, 2:].prod(1))) * np.exp(times * rng.normal(0, 0.25))
    distortion = sample_noise(frame_times / 20, rng, 4).reshape(-1, 2, 2) * rng.choice(
        [0, 0.03, 0.1]
    )
    linear = zoom[:, None, None] * (np.diag([rng.choice([-1, 1]), 1]) + distortion)
    matrices = (
        np.c_[a, position - a @ centers[t]]
        for a, position, t in zip(linear, path, order, strict=True)
    )
    frames = zip(order, matrices, strict=True)
    return np.stack([cv2.warpAffine(silhouette[t], x, (_WIDTH, _HEIGHT)) > 0 for t, x in frames])


def _create_strip_masks(path: Array, width: float, radians: float) -> Array:
    normal = np.array([np.cos(radians), np.sin(radians)], np.float32)
    distances = (
        np.arange(_WIDTH, dtype=np.float32) * normal[0]
        + np.arange(_HEIGHT, dtype=np.float32)[:, None] * normal[1]
    )
    return np.stack([np.abs(distances - float(offset)) < width / 2 for offset in path @ normal])


def _sample_occluder(
    silhouettes: list[Array],
    times: Array,
    occluder_path: Array,
    size: float,
    max_width: float,
    rng: Generator,
) -> Array:
    choice, tilt = rng.random(), rng.normal(0, 0.15) + np.pi / 2 * (rng.random() < 0.2)
    if choice < 0.35:
        return _animate_silhouette(
            silhouettes, times, occluder_path, size * rng.uniform(0.5, 1.4), rng
        )
    if choice < 0.8:
        return _create_strip_masks(occluder_path, size * rng.uniform(0.1, max_width), tilt)
    tilt += np.pi * rng.integers(2)
    return _create_strip_masks(
        occluder_path + 500 * np.array([np.cos(tilt), np.sin(tilt)]), 1000, tilt
    )


def synthesize_sequence(silhouettes: list[Array], rng: Generator) -> MaskSequence:
    """Return a sequence of one of `silhouettes` behind up to two walls, poles or silhouettes."""
    times = np.linspace(-0.5, 0.5, _FRAME_COUNT)
    shake = sample_noise(times, rng, 2, 1) * rng.choice([0, 8])
    if rng.random() < 0.25:  # everything but the camera stops, often during an occlusion
        times = np.minimum(times + 0.2, rng.normal(0, 0.12))
    travel = rng.choice([0, 0.3, 1], p=[0.2, 0.3, 0.5]) * rng.uniform(0.5, 1)
    size = rng.uniform(45, 100) * (1 - 0.35 * travel)
    path = np.outer(times, [330 * travel * rng.choice([-1, 1]), rng.normal(0, 20)])
    path += sample_noise(times, rng, 2) * rng.uniform(0, 12)
    camera = shake - path * rng.choice([0, 0, rng.random()])
    origin = camera + np.array([_WIDTH, _HEIGHT]) / 2
    amodal = _animate_silhouette(silhouettes, times, origin + path, size, rng)
    visible = amodal.copy()
    for _ in range(rng.choice(3, p=[0.1, 0.75, 0.15])):
        occluder_path = origin + rng.normal(0, [0.35, 0.2]) * size
        if rng.random() < 0.4:  # a moving occluder
            occluder_path += path * rng.choice([1, rng.normal()])
            occluder_path += np.outer(times, rng.normal(0, [0.7, 0.1])) * size
        visible &= ~_sample_occluder(
            silhouettes, times, occluder_path, size, 0.5 + 2.5 * travel, rng
        )
    if rng.random() < 0.15:
        noisy = add_mask_noise(visible, rng)
        visible, amodal = noisy, noisy | amodal & ~visible
    return MaskSequence(visible, amodal, (camera - camera[0])[:, ::-1])
