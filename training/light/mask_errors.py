"""A tracker's false positives, added to the visible masks of a sample."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from training.light.track_samples import TrackSample
from training.render.model import Array


def _draw_ellipse(
    mask: Array, reference: Array, offset: Array, area_fraction: float, rng: Generator
) -> None:
    """`offset` (x, y) and `area_fraction` are relative to the box of the `reference` mask."""
    x, y, width, height = cv2.boundingRect(reference.view(np.uint8))
    if width:
        center = np.array([x + width / 2, y + height / 2]) + offset * max(width, height)
        axes = np.sqrt(area_fraction * width * height / np.pi) * np.exp(rng.normal(0, 0.4, 2))
        geometry = center.astype(int).tolist(), axes.astype(int).tolist(), rng.uniform(0, 180)
        cv2.ellipse(mask.view(np.uint8), *geometry, 0, 360, 1, cv2.FILLED)


def add_specks(sample: TrackSample, rng: Generator) -> TrackSample:
    """Add up to three small blobs, near or far from the object, each in some or all frames."""
    visible = sample.visible.copy()
    frame_probability = rng.choice([0.1, 0.4, 1.0], p=[0.45, 0.35, 0.2])
    for _ in range(rng.integers(1, 4)):
        offset = rng.normal(0, rng.choice([0.5, 1.0]), 2)
        area_fraction = float(np.exp(rng.uniform(-8, -4)))
        for t in np.flatnonzero(rng.random(len(visible)) < frame_probability):
            jitter = rng.normal(0, 0.03, 2)
            _draw_ellipse(visible[t], sample.visible[t], offset + jitter, area_fraction, rng)
    return replace(sample, visible=visible)


def add_leak(sample: TrackSample, rng: Generator) -> TrackSample:
    """Let the mask of one frame spill far over the object's surroundings."""
    visible, t = sample.visible.copy(), rng.integers(len(sample.visible))
    _draw_ellipse(visible[t], sample.visible[t], rng.normal(0, 0.4, 2), rng.uniform(0.2, 1.5), rng)
    return replace(sample, visible=visible)
