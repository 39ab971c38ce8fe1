"""Occlusion scenes with known complete masks, cropped as the runtime would crop them."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from runtime._native import Geometry
from runtime.errors import InputError
from training import layers
from training.layers import HEIGHT, LENGTH, WIDTH, Layer, Path2D
from training.material import Clip, Floats, Material, Pixels

Masks = NDArray[np.bool_]
Bounds = tuple[int, int, int, int]  # left, top, right, bottom

TUBELETS = LENGTH // 2
_ATTEMPTS = 500


@dataclass(frozen=True)
class PastedWindow:
    source: str  # the clip that the target comes from, or "" for a silhouette
    tubelets: NDArray[np.int64]  # which of a window's 12 are drawn
    frames: Pixels  # [F, HEIGHT, WIDTH, 3], black outside the image
    visible: Masks
    complete: Masks
    known: Masks  # False where the source clip cannot tell
    crops: NDArray[np.int64]  # [F, 3]: y, x, side


@dataclass(frozen=True)
class _Target:
    source: str
    backdrop: Callable[[int], Pixels]
    pasted: Layer | None  # None where the target is part of the backdrop
    cover: Callable[[int], Floats]
    known: Callable[[int], Masks]
    path: Path2D
    extent: Path2D


def _target(material: Material, clip: Clip, pasted: bool, rng: Generator) -> _Target:
    picked, recolour = layers.excerpt(clip, rng), layers.recolouring(rng)
    shape = np.array(clip.masks.shape[:0:-1])
    zoom = rng.uniform(1.25, 2.0) if rng.random() < 0.15 else rng.uniform(0.75, 1.25)
    linear = layers.distortion(rng, 8) * zoom * 360 / shape.min()
    middle = np.array([WIDTH, HEIGHT]) / 2
    matrix = layers.placing(shape / 2, linear, middle)
    everywhere = np.ones((HEIGHT, WIDTH), bool)

    def backdrop(t: int) -> Pixels:
        return layers.warp(recolour(clip.frames[picked[t]]), matrix, cv2.BORDER_REPLICATE)

    if pasted:
        size = zoom * rng.uniform(60, 190)
        drift = np.linspace(-1, 1, LENGTH)[:, None] * rng.normal(0, [50, 15])
        path = middle + rng.normal(0, [80, 35]) + drift
        donor = material.clips[rng.integers(len(material.clips))]
        layer = layers.silhouette(material.whole_silhouettes, donor, path, size, rng)
        extent = layers.centre_and_size((layer.cover(LENGTH // 2) > 0.5).astype(np.uint8))[1]
        return _Target("", backdrop, layer, layer.cover, lambda _: everywhere, path, extent)

    def cover(t: int) -> Floats:
        return layers.warp_cover(clip.masks[picked[t]], matrix)

    def known(t: int) -> Masks:
        mask = clip.masks[picked[t]]
        if mask[2:-2, 2:-2].sum() == mask.sum():
            return everywhere
        return layers.warp_cover(np.ones_like(mask), matrix) > 0.5

    boxes = np.array([layers.centre_and_size(clip.masks[index]) for index in picked])
    steps = np.arange(LENGTH)
    smooth = np.vander(steps, 3) @ np.polyfit(steps, boxes[:, 0], 2)
    extent = np.abs(linear) @ np.median(boxes[:, 1], axis=0)
    return _Target(
        clip.name, backdrop, None, cover, known, smooth @ linear.T + matrix[:, 2], extent
    )


def _image_bounds(target: _Target, rng: Generator) -> Bounds:
    """Usually 360 x 640; sometimes one edge cuts through the target."""
    bounds = [160, 90, 800, 450]
    if rng.random() < 0.12:
        edge = int(rng.choice(4, p=[0.35, 0.08, 0.35, 0.22]))
        axis, outward = edge % 2, 1 if edge >= 2 else -1
        cut = target.path[LENGTH // 2, axis] + outward * rng.uniform(0, 0.4) * target.extent[axis]
        if outward * (cut - bounds[edge - 2]) > 200 and outward * (bounds[edge] - cut) > 0:
            bounds[edge] = int(cut)
    return bounds[0], bounds[1], bounds[2], bounds[3]


def _roughen(masks: Masks, size: float, rng: Generator) -> Masks:
    """Edges that wander by a pixel or three, as a tracker's do."""
    blur, level = rng.uniform(0.8, 1 + size / 80), rng.uniform(0.35, 0.65)
    rough = []
    for mask in masks:
        noise = cv2.resize(rng.normal(0, 0.1, (36, 64)).astype(np.float32), (WIDTH, HEIGHT))
        soft = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), blur)
        rough.append(soft > np.clip(level + noise, 0.1, 0.9))
    return np.stack(rough)


def _crops(visible: Masks, complete: Masks, bounds: Bounds, rng: Generator) -> NDArray[np.int64]:
    """First-pass crops follow the visible mask, second-pass ones a guess at the complete one."""
    trust = 0.0 if rng.random() < 0.3 else rng.uniform(0.45, 1.1)
    left, top, right, bottom = bounds
    geometry, crops = Geometry(bottom - top, right - left), []
    for seen, whole in zip(visible, complete, strict=True):
        truth = np.array(layers.centre_and_size(whole.astype(np.uint8)))
        box = np.array(layers.centre_and_size(seen.astype(np.uint8))) if seen.any() else truth
        centre, extent = box + trust * (truth - box) + rng.normal(0, 0.015 * box[1].max(), (2, 2))
        y, x, side = geometry.fit_crop(centre[1] - top, centre[0] - left, 2 * extent.max())
        crops.append((y + top, x + left, side))
    return np.array(crops, np.int64)


def _blend(frame: Pixels, paint: Pixels, cover: Floats, softness: float) -> Pixels:
    alpha = cv2.GaussianBlur(cover, (0, 0), softness)
    return np.asarray(cv2.blendLinear(paint, frame, alpha, 1 - alpha), np.uint8)


def draw_scene(material: Material, tubelets: int, rng: Generator, source: str = "") -> PastedWindow:
    """Draws only `tubelets` of a window's 12. `source` asks for that clip's object, occluded."""
    chosen = np.sort(rng.choice(TUBELETS, tubelets, replace=False))
    times = (2 * chosen[:, None] + np.arange(2)).flatten().tolist()
    if not source and rng.random() < 0.04:
        times = [times[0]] * len(times)  # a still image, which the runtime repeats
    clips = [clip for clip in material.clips if source in ("", clip.name)]
    obstacles = 1 if source else rng.choice(4, p=[0.12, 0.66, 0.17, 0.05])
    most_hidden = 1.0 if not source and rng.random() < 0.06 else 0.65
    pasted = not source and rng.random() < 0.25
    for _ in range(_ATTEMPTS):
        clip = clips[rng.integers(len(clips))]
        target = _target(material, clip, pasted, rng)
        bounds = left, top, right, bottom = _image_bounds(target, rng)
        image = np.zeros((HEIGHT, WIDTH), bool)
        image[top:bottom, left:right] = True
        covers = np.stack([target.cover(t) for t in times])
        complete = covers > 0.5
        front = [
            layers.obstacle(material, clip, target.path, target.extent, rng)
            for _ in range(obstacles)
        ]
        front_covers = [np.stack([layer.cover(t) for t in times]) for layer in front]
        visible = complete & image
        for cover in front_covers:
            visible &= cover < 0.5
        hidden = 1 - visible.sum() / max(complete.sum(), 1)
        if visible.sum() > 40 * len(times) and 0.1 * bool(front) <= hidden <= most_hidden:
            break
    else:
        raise InputError("the clips' objects are too small to hide in part")

    # Things behind the target are pasted just as those in front are, so a seam proves nothing.
    behind = None
    if rng.random() < (0.2 if front else 0.65):
        behind = layers.obstacle(material, clip, target.path, target.extent, rng)
    softness, focus = rng.uniform(0.4, 1.3), rng.uniform(0.2, 0.9)
    frames = []
    for index, t in enumerate(times):
        frame = target.backdrop(t)
        if behind:
            spared = 0 if target.pasted else covers[index]
            frame = _blend(frame, behind.paint(t), behind.cover(t) * (1 - spared), softness)
        if target.pasted:
            frame = _blend(frame, target.pasted.paint(t), covers[index], softness)
        for layer, cover in zip(front, front_covers, strict=True):
            frame = _blend(frame, layer.paint(t), cover[index], softness)
        frames.append(cv2.GaussianBlur(frame, (3, 3), focus) * image[..., None])
    if not source and rng.random() < 0.2:
        # The tracker's outline stands: mending it would teach the model to grow every mask.
        rough = _roughen(visible, target.extent.max(), rng) & image
        visible, complete = rough, rough | (complete & ~visible)
    known = np.stack([target.known(t) for t in times])
    crops = _crops(visible, complete, bounds, rng)
    return PastedWindow(target.source, chosen, np.stack(frames), visible, complete, known, crops)
