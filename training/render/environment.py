"""A scene's environment: the floor, a photographic backdrop or walls, and the light."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from training.render import shapes
from training.render.meshing import Submesh, build_model, normalize
from training.render.model import Array
from training.render.object_factory import ObjectFactory
from training.render.scene_spec import (
    FRAME_COUNT,
    UP,
    Actor,
    Camera,
    Light,
    Material,
    create_rotation,
    create_transforms,
)

_UPRIGHT_TO_FLAT = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])  # a rotation about x


def sample_light(
    backdrop: Array, center: Array, shadow_radius: float, is_soft: bool, rng: Generator
) -> Light:
    """Return a random light whose ambient color follows the image `backdrop` [H, W, 3].

    Shadows fall within `shadow_radius` meters of `center` [3]. `is_soft` weakens the sun.
    """
    tone = backdrop[::16, ::16].mean(axis=(0, 1)) + 40
    tone = (tone / tone.mean()) ** rng.uniform(0.3, 1.2)
    azimuth, elevation = rng.normal(0, 1.3), rng.uniform(0.4, 1.4)
    direction = normalize(np.array([np.sin(azimuth), np.tan(elevation), np.cos(azimuth)]))
    direct = rng.uniform(0.1, 0.55) if is_soft or rng.random() < 0.35 else rng.uniform(0.5, 0.85)
    level = rng.uniform(0.9, 1.35)
    sun = level * direct * 1.3 * np.exp(rng.normal(0.05, 0.08) * np.array([1, 0, -1]))
    sky = level * (1 - direct) * tone
    return Light(direction, sun, sky, sky * rng.uniform(0.2, 0.6), center, shadow_radius)


def _create_background(kind: str, submesh: Submesh, material: Material) -> Actor:
    return Actor("", kind, build_model([submesh]), [material], target=False, casts_shadow=False)


def _create_dome(
    eye: Array, radius: float, elevations: Array, span: Array, rng: Generator
) -> Submesh:
    """Return a sphere around `eye`, clipped by the floor. A texture covers `span` radians."""
    azimuth, elevation = np.meshgrid(np.linspace(-np.pi, np.pi, 25), elevations)
    rays = (
        np.stack([np.sin(azimuth), np.tan(elevation), -np.cos(azimuth)], -1)
        * np.cos(elevation)[..., None]
    )
    lengths = np.minimum(radius, eye[1] / np.maximum(-rays[..., 1:2], 1e-9))
    uv = np.stack([azimuth / span[0] + rng.random(), 0.5 - elevation / span[1]], axis=-1)
    return shapes.create_grid_mesh(eye + rays * lengths, uv)


def sample_environment(
    factory: ObjectFactory, camera: Camera, radius: float, indoors: bool
) -> tuple[list[Actor], Array]:
    """Return the background actors and the backdrop's image.

    The backdrop is `radius` meters from `camera`, and only an `indoors` scene can have walls.
    """
    rng, sampler, eye = factory.rng, factory.materials, camera.eye[FRAME_COUNT // 2]
    if is_panorama := rng.random() < 0.65:
        image = sampler.sample_image("panorama")
        span = np.array([2 * np.pi, np.pi]) / rng.uniform(1, 2.2)  # a narrower span is sharper
    else:
        image = sampler.sample_image("photo")
        vertical_span = camera.height / camera.focal_length[0] * rng.uniform(1.2, 2.2)
        span = np.array([2 * image.shape[1] / image.shape[0], 1]) * vertical_span
        image = np.hstack([image, image[:, ::-1]])
    backdrop = Material(image, sampler.sample_tint(), is_lit=False)
    horizon = -np.arcsin(min(eye[1] / radius, 0.99))
    if is_panorama and rng.random() < 0.35:  # project the panorama's ground onto the floor
        span[1] = max(span[1], 2.2)
        floor = _create_background(
            "floor", _create_dome(eye, radius, np.linspace(-1.57, horizon, 14), span, rng), backdrop
        )
    else:
        material = sampler.sample_floor_material(float(np.linalg.norm(eye)), indoors)
        plane = shapes.create_billboard().transform(np.array([0, -0.5, 0]))
        plane = plane.transform(
            eye * [1, 0, 1],
            create_rotation(UP, rng.uniform(0, 7)) @ _UPRIGHT_TO_FLAT * 2.1 * radius,
        )
        floor = _create_background("floor", replace(plane, uv=None), material)
    sky = _create_background(
        "backdrop", _create_dome(eye, radius, np.linspace(horizon, 1.57, 10), span, rng), backdrop
    )
    walls = []
    if indoors and rng.random() < 0.35:
        yaw = rng.uniform(-1.2, -0.3)
        material = sampler.sample_material(radius / 3, solid_probability=0.5)
        material = replace(material, tint=(material.tint + np.eye(3) * 0.8) / 2, gloss=0)
        for angle in (yaw, yaw + np.pi / 2):
            wall = build_model([shapes.create_box(3 * radius, radius, 0.01, z=-0.6 * radius)])
            matrices = create_transforms(eye * [1, 0, 1], create_rotation(UP, angle))
            walls.append(
                Actor("", "backdrop", wall, [material], matrices, target=False, casts_shadow=False)
            )
    return [*walls, floor, sky], image
