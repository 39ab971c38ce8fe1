"""Scenes of layers over real footage or a photograph, with no floor as a depth cue."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from training.render import environment, shapes
from training.render.cameras import NORMALIZED_TIMES, sample_camera_shake, sample_image_shape
from training.render.clip_sampling import sample_frame_indices, sample_untruncated_indices
from training.render.meshing import build_model
from training.render.model import Array
from training.render.object_factory import ObjectFactory, ObjectGroup
from training.render.posing import sample_noise
from training.render.scene_spec import (
    FRAME_COUNT,
    UP,
    Actor,
    Camera,
    Material,
    SceneSpec,
    create_rotation,
    create_transforms,
)

_FOCAL_LENGTH = 1000.0
_BACKDROP_DEPTH = 100.0
_DEPTH_RATIO = 0.75  # of a layer's depth to the previous layer's
_OBJECT_WEIGHTS = {
    **{
        "cutout": 9.0,
        "animal": 2,
        "walking_person": 1.2,
        "athlete": 1.2,
        "standing_person": 0.6,
        "running_person": 0.6,
    },
    **{"figure": 0.5, "vehicle": 0.7, "cyclist": 0.5, "small_object": 1, "furniture": 0.5},
}
_BARRIER_WEIGHTS = {"pole": 3.0, "wall": 3, "fence": 1.5, "shrub": 2, "bush": 1}
_X, _Z = np.array([1.0, 0, 0]), np.array([0, 0, 1.0])


def _place_layer(
    group: ObjectGroup, path: Array, scale: Array, rotation: Array, depth: float
) -> list[Actor]:
    """`path` [FRAME_COUNT, 2] is in pixels from the image center, `scale` in pixels per meter."""
    meters_per_pixel = depth / _FOCAL_LENGTH
    offset = np.column_stack([path * meters_per_pixel, np.full(FRAME_COUNT, -depth)])
    centering = create_transforms(-UP * group.size / 2)
    actors = group.transform(
        create_transforms(offset, rotation, scale[:, None, None] * meters_per_pixel) @ centering
    )
    return [replace(actor, casts_shadow=False) for actor in actors]


def _create_object_layer(
    factory: ObjectFactory, path: Array, size: float, depth: float
) -> list[Actor]:
    rng, group = factory.rng, factory.sample_group(_OBJECT_WEIGHTS)
    is_billboard = group.actors[0].kind in ("cutout", "clip-cutout")
    rotation = create_rotation(
        _Z, rng.normal(0, 0.25 if is_billboard else 0.06) + NORMALIZED_TIMES * rng.normal(0, 0.15)
    )
    if not is_billboard:
        heading = rng.normal(0, 1.5) + NORMALIZED_TIMES * rng.normal(0, 0.4)
        rotation = (
            rotation @ create_rotation(_X, rng.uniform(0, 0.3)) @ create_rotation(UP, heading)
        )
    extent = np.sqrt(group.size[1] * group.size.max())
    return _place_layer(
        group, path, size / extent * np.exp(NORMALIZED_TIMES * rng.normal(0, 0.15)), rotation, depth
    )


def _create_barrier_layer(
    factory: ObjectFactory, path: Array, size: float, depth: float
) -> list[Actor]:
    rng, group = factory.rng, factory.sample_group(_BARRIER_WEIGHTS)
    actor, scale = group.actors[0], size / rng.uniform(1.0, 2.0)
    is_horizontal = rng.random() < (0.4 if actor.kind == "wall" else 0.15)
    rotation = create_rotation(_Z, rng.normal(0, 0.15) + is_horizontal * np.pi / 2)
    if actor.kind == "pole":
        scale *= 0.7
    if actor.kind in ("pole", "wall"):  # long enough that both ends are outside the image
        rotation = rotation @ np.diag([1, 5, 0.2])
    if actor.kind == "wall":
        path = path + rotation[:2, 0] * rng.choice([-0.5, 0.5]) * group.size[0] * scale
    if actor.kind != "bush" and rng.random() < 0.7:
        texture = factory.materials.sample_photo_patch(256)
        material = Material(texture, factory.materials.sample_tint(), 0.4, is_lit=False)
        group = replace(group, actors=[replace(actor, materials=[material])])
    return _place_layer(group, path, np.full(FRAME_COUNT, scale), rotation, depth)


def _create_backdrop(
    factory: ObjectFactory, images: Array, image_size: Array, max_zoom: float
) -> Actor:
    """Return a billboard that fills the view with an image or a video, and may pan."""
    rng, shape = factory.rng, np.array(images.shape[-2:-4:-1])
    size = shape * (image_size / shape).max() * 1.18 * rng.uniform(1, max_zoom)
    size = size * _BACKDROP_DEPTH / _FOCAL_LENGTH
    pan_range = (size - 1.15 * image_size * _BACKDROP_DEPTH / _FOCAL_LENGTH) / 2
    pan = rng.uniform(-0.5, 0.5, 2) + NORMALIZED_TIMES[:, None] * rng.uniform(
        -1, 1, 2
    ) * rng.integers(2)
    sides = np.append(size * [rng.choice([-1, 1]), 1], 1)
    card = shapes.create_billboard().transform(
        -UP * sides / 2 - _Z * _BACKDROP_DEPTH, np.diag(sides)
    )
    material = Material(images, factory.materials.sample_tint(0.3), is_lit=False)
    pan_matrices = create_transforms(np.pad(pan * pan_range, ((0, 0), (0, 1))))
    return Actor("", "backdrop", build_model([card]), [material], pan_matrices, casts_shadow=False)


def _sample_backdrop_images(factory: ObjectFactory) -> tuple[Array, float]:
    """Return an image or a video, and its maximum zoom factor."""
    rng = factory.rng
    if rng.random() < 0.25 and (entry := factory.library.sample_entry("footage", rng)):
        video = factory.library.load_array(entry)
        return video[sample_frame_indices(len(video), rng)], 1.3
    if rng.random() < 0.6:
        return factory.materials.sample_image("photo"), 1.8
    panorama = np.roll(factory.materials.sample_image("panorama"), rng.integers(1024), axis=1)
    height, width = panorama.shape[:2]
    return panorama[height // 5 : -height // 5, : width // 2], 1.2


def _create_crossing_layers(
    factory: ObjectFactory, path: Array, extent: float, count: int, depths: Iterator[float]
) -> list[Actor]:
    """Return `count` layers that drift across a subject of the given `path` and `extent`."""
    rng, actors = factory.rng, []
    for depth in islice(depths, count):
        start = rng.uniform(-1, 1, 2) * [0.7, 0.45]
        travel = -np.sign(start) * rng.uniform(0, [1.3, 0.3])
        relative_path = (
            start
            + (NORMALIZED_TIMES[:, None] + 0.5) * travel
            + 0.02 * sample_noise(factory.times, rng, 2)
        )
        if rng.random() < 0.4:
            actors += _create_barrier_layer(factory, path + extent * relative_path, extent, depth)
        else:
            actors += _create_object_layer(
                factory, path + extent * relative_path, extent * rng.uniform(0.5, 1.2), depth
            )
    return actors


def _sample_occluder_count(factory: ObjectFactory) -> int:
    return int(factory.rng.choice(4, p=[0.12, 0.5, 0.28, 0.1]))


def _create_subject_layers(
    factory: ObjectFactory, image_size: Array, depths: Iterator[float]
) -> list[Actor]:
    rng, actors = factory.rng, []
    for offset in [0] if rng.random() < 0.4 else [-0.22, 0.22]:
        extent = min(image_size) * rng.uniform(0.33, 0.6 if offset else 0.8)
        path = rng.normal(0, 0.1, 2) + NORMALIZED_TIMES[:, None] * rng.normal(0, [0.25, 0.06])
        path[:, image_size.argmax()] += offset
        # Layers behind a subject are pasted like those in front, so a seam is no cue to occlusion.
        actors += _create_crossing_layers(
            factory, path * image_size, extent, int(rng.integers(2)), depths
        )
        actors += _create_object_layer(factory, path * image_size, extent, next(depths))
        actors += _create_crossing_layers(
            factory, path * image_size, extent, _sample_occluder_count(factory), depths
        )
    return actors


def _create_clip_layers(
    factory: ObjectFactory, backdrop: Actor, masks: Array, name: str, depths: Iterator[float]
) -> list[Actor]:
    """Return a nearer copy of `backdrop` that is cut to `masks`, and occluders in front of it."""
    (material,), corners = backdrop.materials, backdrop.model.vertices
    assert material.texture is not None
    masked_material = replace(
        material, texture=np.concatenate([material.texture, 255 * masks[..., None]], axis=-1)
    )
    subject_matrices = create_transforms(np.zeros(3), scale=0.9) @ backdrop.transforms
    subject = replace(
        backdrop, name=name, kind="clip", materials=[masked_material], transforms=subject_matrices
    )

    first, last = (corners[(corners[:, 6:8] == uv).all(axis=1)][0, :2] for uv in (0, 1))
    centers = np.array([np.argwhere(mask).mean(axis=0)[::-1] for mask in masks])
    path = first + (last - first) * centers / masks.shape[:0:-1] + backdrop.transforms[:, :2, 3]
    path = np.vander(NORMALIZED_TIMES, 3) @ np.polyfit(NORMALIZED_TIMES, path, 2)
    path = path * _FOCAL_LENGTH / _BACKDROP_DEPTH
    extent = (
        1.4 * np.sqrt(masks.mean() * abs((last - first).prod())) * _FOCAL_LENGTH / _BACKDROP_DEPTH
    )
    occluder_count = _sample_occluder_count(factory)
    return [subject, *_create_crossing_layers(factory, path, extent, occluder_count, depths)]


def compose_pasted_scene(factory: ObjectFactory) -> SceneSpec:
    """Return a "pasted" scene, or if `factory` has clips, one of a clip's object in its footage."""
    clip = factory.sample_clip()
    rng, (height, width) = factory.rng, sample_image_shape(factory.rng)
    indices = None if clip is None else sample_untruncated_indices(clip, rng)
    images, max_zoom = (
        (clip.frames[indices], 1.2)
        if clip and indices is not None
        else _sample_backdrop_images(factory)
    )
    image_size = np.array([width, height])
    backdrop = _create_backdrop(factory, images, image_size, max_zoom)
    depths = iter(_BACKDROP_DEPTH * _DEPTH_RATIO ** np.arange(1, 11))
    if clip and indices is not None:
        actors = _create_clip_layers(factory, backdrop, clip.masks[indices], clip.name, depths)
    else:
        actors = _create_subject_layers(factory, image_size, depths)
    view = create_transforms(
        np.zeros(3), sample_camera_shake(factory.times, rng) if rng.random() < 0.5 else None
    )
    camera = Camera(height, width, view, np.full(FRAME_COUNT, _FOCAL_LENGTH), 1.0)
    first_image = images[0] if images.ndim == 4 else images
    # Shadows fall outside the image.
    light = environment.sample_light(first_image, 1000 * UP, 1.0, True, rng)
    return SceneSpec("pasted" if indices is None else "clip", actors, [backdrop], camera, light)
