"""Random camera motion around a subject: static, handheld, following, orbiting or zooming."""

import numpy as np
from numpy.random import Generator

from training.render.model import Array
from training.render.posing import sample_noise
from training.render.scene_spec import FRAME_COUNT, UP, Camera, create_rotation, create_view

_SHAPE_PROBABILITIES = {(288, 512): 0.55, (336, 448): 0.25, (384, 384): 0.15, (512, 288): 0.05}
NORMALIZED_TIMES = np.linspace(-0.5, 0.5, FRAME_COUNT)


def sample_image_shape(rng: Generator) -> tuple[int, int]:
    """Return a random (height, width) in pixels."""
    return list(_SHAPE_PROBABILITIES)[
        int(rng.choice(len(_SHAPE_PROBABILITIES), p=list(_SHAPE_PROBABILITIES.values())))
    ]


def sample_camera_shake(times: Array, rng: Generator) -> Array:
    """Return the rotations [FRAME_COUNT, 3, 3] of a handheld camera at `times`, in seconds."""
    angles = sample_noise(times, rng, 3, 1.0) * rng.uniform(0.001, 0.008)
    x, y, z = (
        create_rotation(axis, angle) for axis, angle in zip(np.eye(3), angles.T, strict=True)
    )
    return np.asarray(x @ y @ z)


def sample_camera(
    path: Array, size: float, elevation: float, times: Array, rng: Generator
) -> Camera:
    """Return a random camera that views a subject from the +z side.

    `path` [FRAME_COUNT, 3] is the subject's center and `size` its extent, in meters. `elevation` is
    in radians and `times` [FRAME_COUNT] in seconds.
    """
    height, width = sample_image_shape(rng)
    side = min(height, width)
    focal_length = side * 0.9 * 2.8 ** rng.random()
    distance = size * focal_length / (side * rng.uniform(0.32, 0.85))
    is_static = rng.random() < 0.3

    def sample_drift(probability: float, std: float) -> Array:
        return (
            NORMALIZED_TIMES * rng.normal(0, std) * (not is_static and rng.random() < probability)
        )

    midpoint = path[FRAME_COUNT // 2]
    smooth_path = np.vander(NORMALIZED_TIMES, 3) @ np.polyfit(NORMALIZED_TIMES, path - midpoint, 2)
    exits_image = (
        np.linalg.norm(smooth_path[-1] - smooth_path[0]) * focal_length / distance > 1.2 * width
    )
    follow_gain = (
        rng.uniform(0.6, 1) if exits_image or (not is_static and rng.random() < 0.7) else 0
    )
    image_offset = rng.normal(0, [0.11, 0.06])
    if rng.random() < 0.12:  # put the subject near an image edge
        image_offset[int(rng.random() < 0.3)] = rng.choice([-1, 1]) * rng.uniform(0.25, 0.45)
    image_offset = (
        image_offset + np.stack([sample_drift(0.3, 0.3), sample_drift(0.2, 0.1)], -1)
    ) * [width, height]
    look_at_points = (
        midpoint
        + follow_gain * smooth_path
        + np.pad(image_offset * distance / focal_length, ((0, 0), (0, 1)))
    )

    azimuth, elevations = sample_drift(0.5, 0.3), elevation + sample_drift(0.3, 0.08)
    horizontal = np.cos(elevations)
    x, y, z = np.sin(azimuth) * horizontal, np.sin(elevations), np.cos(azimuth) * horizontal
    directions = np.stack([x, y, z])
    eye = midpoint + directions.T * (distance * np.exp(sample_drift(0.3, 0.25)))[:, None]
    eye += (
        follow_gain * smooth_path * (rng.random() < 0.4 or smooth_path[:, 2].max() > 0.4 * distance)
    )
    eye[:, 1] = eye[:, 1].clip(0.15 * size)
    view = create_view(eye, look_at_points, UP + np.array([rng.normal(0, 0.03), 0, 0]))
    if not is_static and rng.random() < 0.7:
        view[:, :3] = sample_camera_shake(times, rng) @ view[:, :3]
    return Camera(
        height, width, view, focal_length * np.exp(sample_drift(0.1, 0.3)), 0.04 * distance
    )
