"""Generates a rendered scene from a seed."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from training.material import Clip
from training.render import camera_effects
from training.render.floor_scenes import compose_floor_scene
from training.render.heap_scenes import compose_heap_scene
from training.render.library import SPLITS, Library
from training.render.model import Array
from training.render.object_factory import ObjectFactory
from training.render.pasted_scenes import compose_pasted_scene
from training.render.rasterizer import MAX_TARGETS, Rasterizer
from training.render.scene import RunLengthArray, Scene, Target, get_image_window
from training.render.scene_spec import FRAME_COUNT, SceneSpec

LAYOUTS = {
    "pasted": 0.18,
    "heap": 0.16,
    "room": 0.13,
    "crowd": 0.13,
    "counter": 0.1,
    "field": 0.09,
    "street": 0.09,
    "tabletop": 0.07,
    "lattice": 0.05,
}
_MIN_AREA = 400  # visible pixels of a target in its most visible frame
_MIN_FRAME_COUNT = 6  # frames in which at least _MIN_AREA / 4 pixels are visible
_MAX_HIDDEN_FRACTION = 0.8  # of a target, in its least hidden frame


def compose_scene(layout: str, factory: ObjectFactory) -> SceneSpec:
    """Return a random scene of `layout`, a key of `LAYOUTS`, with objects from `factory`."""
    if layout == "pasted":
        return compose_pasted_scene(factory)
    return compose_heap_scene(factory) if layout == "heap" else compose_floor_scene(layout, factory)


def _find_candidates(spec: SceneSpec, ids: RunLengthArray) -> dict[int, Array]:
    """Return the visible area per frame, by id, of the largest sufficiently visible objects."""
    areas = {
        object_id: ids.count_pixels(ids.values == object_id)
        for object_id, actor in enumerate(spec.actors, 1)
        if actor.target
    }
    eligible_ids = [
        object_id
        for object_id, area in areas.items()
        if _MIN_AREA <= area.max() < 0.5 * np.prod(ids.shape[1:])
        and (area >= _MIN_AREA / 4).sum() >= min(_MIN_FRAME_COUNT, len(area))
    ]
    largest = sorted(eligible_ids, key=lambda object_id: -areas[object_id].sum())[:MAX_TARGETS]
    return {object_id: areas[object_id] for object_id in sorted(largest)}


def render_spec(
    rasterizer: Rasterizer, spec: SceneSpec, times: Array, rng: Generator
) -> Scene | None:
    """Render `spec`, whose frames are at `times` in seconds.

    Return None if it has no usable target.
    """
    with rasterizer.load(spec) as loaded:
        images = loaded.render_images()
        ids = RunLengthArray.from_array(np.ascontiguousarray(images[..., 3]))
        if not (areas := _find_candidates(spec, ids)):
            return None
        canvas = loaded.render_amodal_masks(list(areas))
    amodal_runs = RunLengthArray.from_array(canvas)
    inside_runs = RunLengthArray.from_array(canvas[get_image_window(*ids.shape[1:])])
    targets = []
    for bit, (object_id, area) in enumerate(areas.items()):
        amodal_areas = (
            runs.count_pixels(runs.values >> bit & 1).tolist()
            for runs in (inside_runs, amodal_runs)
        )
        targets.append(Target(object_id, bit, area.tolist(), *amodal_areas))
    if not (targets := [x for x in targets if np.nanmin(x.hidden) <= _MAX_HIDDEN_FRACTION]):
        return None
    frames = camera_effects.apply_camera_effects(images, spec.camera, times, rng)
    return Scene(
        spec.layout,
        round(1 / float(times[1] - times[0]), 2),
        [actor.kind for actor in spec.actors],
        [actor.name for actor in spec.actors],
        targets,
        camera_effects.encode_video(frames, int(rng.triangular(17, 21, 33))),
        ids,
        amodal_runs,
    )


def render_scene(
    rasterizer: Rasterizer,
    library: Library,
    seed: int,
    scene_index: int,
    layouts: dict[str, float] = LAYOUTS,
    clips: Sequence[Clip] = (),
    frames: slice = np.s_[:],
) -> Scene:
    """Render scene `scene_index` of `seed`, independently of what was rendered before.

    `layouts` maps layout names to relative weights, `clips` provide subjects for pasted scenes, and
    `frames` selects at least two of the FRAME_COUNT frames.
    """
    rng = np.random.default_rng([SPLITS.index(library.split), seed, scene_index])
    weights = np.array(list(layouts.values()))
    layout = str(rng.choice(list(layouts), p=weights / weights.sum()))
    while True:
        times = np.arange(FRAME_COUNT) / (30 / 4 ** rng.random() ** 1.5)  # 7.5 to 30 FPS
        spec = compose_scene(layout, ObjectFactory(library, times, rng, clips)).select_frames(
            frames
        )
        if scene := render_spec(rasterizer, spec, times[frames], rng):
            return scene
