"""Crops samples as the runtime does. An example holds only some of a window's tubelets."""

import cv2
import numpy as np
import torch
from numpy.random import Generator

from runtime.model.config import ModelConfig
from runtime.model.observer import other_views
from training.light.crops import get_amodal_margin, plan_crops
from training.light.track_samples import TrackSample
from training.render.model import Array
from training.student import Example

# Two kinds of example with one tubelet, given in place of a length.
STILL = 0  # one frame, twice
CAUSAL = -1  # frames t and t - 1, with the visible masks of earlier frames only
_LOW_VISIBLE_FRACTION = 0.25  # frames with less of the object visible get a lower weight
_SECOND_PASS_PROBABILITY = 0.08  # low, since those crops reveal the object's extent


def _crop_image(image: Array, crop: Array, size: int, flags: int = cv2.INTER_LINEAR) -> Array:
    y, x, side = crop
    step = side / size
    matrix = np.array([[step, 0, x + step / 2 - 0.5], [0, step, y + step / 2 - 0.5]])
    return np.asarray(
        cv2.warpAffine(image, matrix, (size, size), flags=flags | cv2.WARP_INVERSE_MAP)
    )


def _crop_masks(masks: "Array | list[Array]", crops: Array, size: int) -> Array:
    cropped = []
    for mask, (y, x, side) in zip(masks, crops, strict=True):
        top, left = max(0, int(y) - 1), max(0, int(x) - 1)
        region = mask[top : max(0, int(y + side) + 2), left : max(0, int(x + side) + 2)]
        region = (
            region.view(np.uint8) * np.uint8(255) if region.size else np.zeros((1, 1), np.uint8)
        )
        cropped.append(_crop_image(region, np.array([y - top, x - left, side]), size) > 128)
    return np.stack(cropped)


def _compute_inside_masks(shape: tuple[int, ...], crops: Array, size: int) -> Array:
    """Return bool [frames, size, size]: whether each crop pixel is inside an image of `shape`."""
    centers = crops[:, :2, None] + crops[:, 2:, None] * (np.arange(size) + 0.5) / size
    is_inside = (centers >= 0) & (centers < np.array(shape)[:, None])
    return np.asarray(is_inside[:, 0, :, None] & is_inside[:, 1, None])


def _jitter_colors(colors: Array, rng: Generator) -> Array:
    """Jitter `colors`. Black stays black, since the runtime pads crops with it."""
    gray = rng.choice([1, rng.normal(0, 0.25)], p=[0.05, 0.95])
    matrix = ((1 - gray) * np.eye(3) + gray / 3) * np.exp(
        rng.normal(0, 0.06, (3, 1)) + rng.normal(0, 0.15)
    )
    curve = (255 * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.2))).astype(np.uint8)
    rows = cv2.LUT(cv2.transform(colors.reshape(-1, *colors.shape[2:]), matrix), curve)
    return np.asarray(rows).reshape(colors.shape)


def _crop_occluders(sample: TrackSample, frames: Array, crops: Array, hidden: Array) -> Array:
    """Return the visible masks of the object's occluders, at a quarter of the crop's size."""
    assert sample.ids is not None
    planes = []
    for t, crop, mask in zip(frames, crops, hidden, strict=True):
        ids = _crop_image(sample.ids[t], crop, len(mask), cv2.INTER_NEAREST)
        is_occluder = np.bincount(ids[mask], minlength=256) > 1
        is_occluder[[0, sample.id]] = False
        planes.append(is_occluder[ids])
    return np.stack(planes)


def _compute_frame_weights(sample: TrackSample) -> Array:
    """Return each frame's sampling weight.

    It is low where little is visible, and about 0 where nothing is, since the object memory handles
    those frames.
    """
    visible_areas, amodal_areas = (
        np.array([*map(np.count_nonzero, x)]) for x in (sample.visible, sample.amodal)
    )
    return np.where(
        visible_areas > 0,
        np.clip(visible_areas / (_LOW_VISIBLE_FRACTION * amodal_areas + 1), 0.1, 1),
        1e-6,
    )


def _select_frames(sample: TrackSample, indices: Array, image_count: int) -> TrackSample:
    """Keep the masks at `indices`, and the images at the first `image_count` of them."""
    ids = None if sample.ids is None else sample.ids[indices[:image_count]]
    frames, camera = sample.frames[indices[:image_count]], [sample.camera[t] for t in indices]
    return TrackSample(
        frames, sample.visible[indices], sample.amodal[indices], ids, sample.id, camera
    )


def _select_history(sample: TrackSample, is_causal: bool, rng: Generator) -> TrackSample:
    """Return a frame twice, or with `is_causal` the frames from it back to the first."""
    # A live stream mostly has a full history, so late frames are favored.
    weights = _compute_frame_weights(sample) * (np.arange(len(sample.visible)) + 4) ** is_causal
    newest = int(rng.choice(len(weights), p=weights / weights.sum()))
    if not (is_causal and newest):
        return _select_frames(sample, np.full(2, newest), 2)
    return _select_frames(sample, np.arange(newest, -1, -1)[: (newest + 1) // 2 * 2], 2)


def _sample_tubelets(sample: TrackSample, count: int, rng: Generator) -> Array:
    weights = _compute_frame_weights(sample).reshape(-1, 2).max(1)
    count = min(count, len(weights))
    return np.sort(rng.choice(len(weights), count, replace=False, p=weights / weights.sum()))


def make_example(sample: TrackSample, config: ModelConfig, rng: Generator, length: int) -> Example:
    """Return an example of `length` tubelets from `sample`, cropped to `config.crop_size`.

    `length` may also be `STILL` or `CAUSAL`. Every tensor's first axis is the tubelet, and
    per-frame tensors have a second axis of 2. Labels are valid where "drawn" is set, which extends
    beyond "inside", the image.
    """
    is_single, size = length in (STILL, CAUSAL), config.crop_size
    sample = _select_history(sample, length == CAUSAL, rng) if is_single else sample
    crops = plan_crops(sample, rng.random() < _SECOND_PASS_PROBABILITY, rng)
    half_masks = _crop_masks(sample.visible, crops, size // 2)
    tubelets: Array = np.zeros(1, np.int64) if is_single else _sample_tubelets(sample, length, rng)
    frames = (2 * tubelets[:, None] + [0, 1]).ravel()
    crops, margin = crops[frames], get_amodal_margin(sample)

    def crop_selected(masks: Array, margin: tuple[int, int] = (0, 0)) -> Array:
        return _crop_masks([masks[t] for t in frames], np.add(crops, [*margin, 0]), size)

    visible, amodal = crop_selected(sample.visible), crop_selected(sample.amodal, margin)
    is_visible = visible.any((1, 2), keepdims=True)
    colors = np.stack(
        [_crop_image(sample.frames[t], x, size) for t, x in zip(frames, crops, strict=True)]
    )
    hidden = (amodal & ~visible)[:, 2::4, 2::4]
    by_frame = {
        "colours": _jitter_colors(colors, rng),
        "visible": visible,
        "half": half_masks[frames],
        "complete": amodal | visible,
        "inside": is_visible & _compute_inside_masks(sample.visible.shape[1:], crops, size),
        "drawn": is_visible
        & _compute_inside_masks(sample.amodal.shape[1:], np.add(crops, [*margin, 0]), size),
        "occluders": hidden
        if sample.ids is None
        else _crop_occluders(sample, frames, crops, hidden),
        "occluders_known": np.full(len(frames), sample.ids is not None),
    }
    example = {name: torch.from_numpy(x).unflatten(0, (-1, 2)) for name, x in by_frame.items()}
    example["tubelets"] = torch.from_numpy(tubelets)
    example["views"] = other_views(torch.from_numpy(half_masks)[None].float())[0, tubelets].half()
    return example
