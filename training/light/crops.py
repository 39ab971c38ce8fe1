"""A sample's crops, from the runtime's crop rule plus random jitter."""

import cv2
import numpy as np
from numpy.random import Generator

from runtime import _native
from training.light.track_samples import TrackSample
from training.render.model import Array

_EMPTY_BOX = 0, 0, 0, 0


def _compute_box(mask: Array, margin: tuple[int, int] = (0, 0)) -> "_native.BoxTuple":
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    y, x = y - margin[0], x - margin[1]
    return (y, x, y + height, x + width) if width else _EMPTY_BOX


def get_amodal_margin(sample: TrackSample) -> tuple[int, int]:
    """Return the (y, x) margin in pixels by which `sample`'s amodal masks exceed its frames."""
    height, width = np.subtract(sample.amodal.shape[1:], sample.visible.shape[1:]) // 2
    return int(height), int(width)


def _estimate_boxes(
    sample: TrackSample, geometry: _native.Geometry, live: bool
) -> "list[_native.BoxTuple]":
    trajectory = _native.Trajectory(geometry)
    visible_boxes = [_compute_box(mask) for mask in sample.visible]
    for t, (box, mask) in enumerate(zip(visible_boxes, sample.visible, strict=True)):
        if box != _EMPTY_BOX:
            trajectory.add_observation(t, box, int(np.count_nonzero(mask)), sample.camera[t])
    estimates = (
        trajectory.estimate_state(t, camera, len(visible_boxes), live)
        for t, camera in enumerate(sample.camera)
    )
    return [
        _native.select_crop_box(x, box) if x else box
        for x, box in zip(estimates, visible_boxes, strict=True)
    ]


def _simulate_first_pass(
    sample: TrackSample, boxes: "list[_native.BoxTuple]", rng: Generator
) -> "list[_native.BoxTuple]":
    """Widen `boxes` like a first pass, which recovers part of the hidden extent and adds noise."""
    recovery = rng.uniform(0.2, 1.1, 4)
    noise = rng.exponential(0.04, 4)
    widened = []
    outward = np.array([-1, -1, 1, 1])
    for box, visible, amodal in zip(boxes, sample.visible, sample.amodal, strict=True):
        if visible.any():
            overhang = (
                np.subtract(_compute_box(amodal, get_amodal_margin(sample)), box) * outward
            ).clip(min=0)
            size = max(box[2] - box[0], box[3] - box[1])
            growth = np.minimum(overhang, size / 2) * recovery + noise * size
            box = tuple((box + outward * growth).round().astype(int).tolist())
        widened.append(box)
    return widened


def plan_crops(sample: TrackSample, second_pass: bool, rng: Generator) -> Array:
    """Return `sample`'s crops [T, 3]: y, x and side, in pixels.

    With `second_pass`, they are widened as if the model had run once.
    """
    geometry = _native.Geometry(*sample.visible.shape[1:])
    boxes = _estimate_boxes(sample, geometry, live=rng.random() < 0.2)
    boxes = _simulate_first_pass(sample, boxes, rng) if second_pass else boxes
    rule = _native.CropRule.__members__["remembered"]
    crops = np.array(_native.compute_crops(geometry, rule, boxes), float)
    sides, growth = crops[:, 2:], np.exp(rng.normal(0, 0.08))
    corners = crops[:, :2] + sides * ((1 - growth) / 2 + rng.normal(0, 0.02, 2))
    return np.column_stack([corners, sides * growth])
