"""One object over one window, with ground-truth masks, from a rendered scene or a user's clip."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator

from runtime._native import CameraMotionEstimator
from runtime.errors import InputError
from runtime.evaluation.scenes import find_scenes, read_scene
from training.render.model import Array
from training.render.scene import Scene, Target, scene_paths
from training.render.tracker import tracked

WINDOW = 24
MIN_VISIBLE_AREA = 150  # pixels, in an object's most visible frame
_TARGETS_PER_VISIT = 4
_MASK_NOISE_PROBABILITY = 0.3


@dataclass(frozen=True)
class TrackSample:
    """The frames and masks of the object `id`. `camera` is as `estimate_camera_motion` returns."""

    frames: Array  # uint8 [T, H, W, 3]
    visible: Array  # bool [T, H, W]
    amodal: Array  # bool [T, H + 2 margin, W + 2 margin]
    ids: Array | None  # uint8 [T, H, W]; None if the other objects are unknown
    id: int
    camera: list[tuple[float, float]]


def list_scene_paths(directory: Path) -> list[Path]:
    """Return the rendered scene files, or else the clip directories, in `directory`.

    Raises `InputError` if it is not a directory or has neither.
    """
    if (directory / "settings.json").exists():
        return scene_paths(directory)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory of scenes")
    return find_scenes(directory)


def read_track_samples(path: Path, rng: Generator) -> list[TrackSample]:
    """Return random samples, possibly none, from the scene file or clip directory `path`.

    Raises `InputError` if it is unreadable.
    """
    return _read_clip_samples(path, rng) if path.is_dir() else sample_tracks(Scene.load(path), rng)


def _sample_time_direction(rng: Generator) -> slice:
    return np.s_[:: rng.choice([1, -1], p=[0.7, 0.3])]


def estimate_camera_motion(frames: Array) -> list[tuple[float, float]]:
    """Return the background's displacement (y, x) in pixels for each of `frames` [T, H, W, 3]."""
    step = -(-max(frames.shape[1:]) // 320)
    shifts = CameraMotionEstimator().estimate_shifts(frames[:, ::step, ::step], 1)
    return [(y * step, x * step) for y, x in shifts]


def _read_clip_samples(path: Path, rng: Generator) -> list[TrackSample]:
    scene = read_scene(path)
    visible_frames = np.flatnonzero(scene.visible.any((1, 2)))
    if not len(visible_frames):
        return []
    first = max(0, min(rng.choice(visible_frames) - WINDOW // 2, len(scene.frames) - WINDOW))
    indices = np.minimum(first + np.arange(WINDOW), len(scene.frames) - 1)[
        _sample_time_direction(rng)
    ]
    frames, visible, amodal = (x[indices] for x in (scene.frames, scene.visible, scene.amodal))
    return [TrackSample(frames, visible, amodal | visible, None, 0, estimate_camera_motion(frames))]


def _compute_target_weight(scene: Scene, target: Target) -> float:
    """Favor occluded targets, since most are barely occluded, and real footage, which is scarce."""
    if max(target.visible_area) < MIN_VISIBLE_AREA:
        return 0
    kind_weight = {"clip": 10, "clip-cutout": 3}.get(scene.kinds[target.id - 1], 1)
    return (0.25 + min(target.covered, 0.2) / 0.2) * kind_weight


def sample_tracks(
    scene: Scene, rng: Generator, max_count: int = _TARGETS_PER_VISIT
) -> list[TrackSample]:
    """Return samples of up to `max_count` targets of `scene`.

    Some are reversed in time, and some have tracker noise.
    """
    order = _sample_time_direction(rng)
    weights = np.array([_compute_target_weight(scene, target) for target in scene.targets])
    count = min(max_count, int(np.count_nonzero(weights)), round(float(weights.sum())))
    if not count:
        return []
    frames, samples = scene.frames[order], []
    camera = estimate_camera_motion(frames)
    selected = rng.choice(len(weights), (count,), replace=False, p=weights / weights.sum())
    for index in selected.tolist():
        target = scene.targets[index]
        if rng.random() < _MASK_NOISE_PROBABILITY:
            visible, amodal = tracked(scene, target, rng)
        else:
            visible, amodal = scene.visible(target), scene.complete(target)
        if visible.any():
            masks = visible[order], amodal[order], scene.ids[order]
            samples.append(TrackSample(frames, *masks, target.id, camera))
    return samples
