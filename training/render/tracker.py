"""Adds tracker-like noise to exact masks when they are read, so that each use differs."""

import cv2
import numpy as np
from numpy.random import Generator

from training.render.model import Array
from training.render.scene import Scene, Target


def _sample_noise_field(shape: tuple[int, ...], cell_size: float, rng: Generator) -> Array:
    coarse = rng.standard_normal([int(side / cell_size) + 2 for side in shape], np.float32)
    return np.asarray(cv2.resize(coarse, shape[::-1]))


def add_mask_noise(masks: Array, rng: Generator) -> Array:
    """Return a noisy copy of `masks`, bool [T, H, W].

    Boundaries jitter, dilate or erode, and thin parts and small holes are lost. Some frames lose a
    region, or the entire mask.
    """
    size = np.sqrt(masks.sum(axis=(1, 2)).max())
    blur_sigma, threshold = rng.uniform(0.7, 1 + size / 45), rng.uniform(0.33, 0.62)
    threshold_std, dropout_probability = rng.uniform(0.02, 0.15), rng.choice([0, 0.1], p=[0.8, 0.2])
    noisy, margin = np.zeros_like(masks), int(3 * blur_sigma) + 1
    for mask, result in zip(masks.view(np.uint8), noisy, strict=True):
        x, y, width, height = cv2.boundingRect(mask)
        if not width or rng.random() < dropout_probability / 4:
            continue
        box = np.s_[
            max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin
        ]
        blurred = cv2.GaussianBlur(mask[box].astype(np.float32), (0, 0), blur_sigma)
        result[box] = blurred > (
            threshold + threshold_std * _sample_noise_field(blurred.shape, 10, rng)
        ).clip(0.1, 0.9)
        if rng.random() < dropout_probability:
            result[box] &= _sample_noise_field(blurred.shape, size / 2 + 1, rng) < 0.7
    return noisy


def tracked(scene: Scene, target: Target, rng: Generator) -> tuple[Array, Array]:
    """Return `target`'s noisy visible mask [T, H, W] and its amodal label [T, 1.5 H, 1.5 W].

    The label keeps the noisy boundary where that is within 3 pixels, since correcting it would
    teach a model to dilate every mask. Larger missing regions stay in the label.
    """
    visible, amodal = scene.visible(target), scene.complete(target)
    noisy, inside = add_mask_noise(visible, rng), amodal[scene.window]
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))
    for visible_mask, noisy_mask, amodal_mask in zip(visible, noisy, inside, strict=True):
        near = cv2.dilate(noisy_mask.view(np.uint8), kernel) > 0
        amodal_mask[...] = noisy_mask | (amodal_mask & ~(visible_mask & near))
    return noisy, amodal
