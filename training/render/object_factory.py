"""Creates the people, animals and rigid objects of a scene, each at its own origin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from training.material import Clip
from training.render import posing, shapes
from training.render.clip_sampling import extract_object, sample_untruncated_indices
from training.render.library import Library
from training.render.materials import MaterialSampler
from training.render.meshing import build_model
from training.render.model import Array, Model
from training.render.scene_spec import (
    FRAME_COUNT,
    UP,
    Actor,
    Material,
    create_rotation,
    create_transforms,
)
from training.render.skeleton import BONES

_X, _Z = np.array([1.0, 0, 0]), np.array([0, 0, 1.0])
_FOLIAGE_KINDS = ("tree", "bush")  # leaf billboards, whose amodal masks are ambiguous
_GAIT_SPEEDS = {"walking": 0.7, "running": 1.9}  # body heights per second


@dataclass(frozen=True)
class ObjectGroup:
    """Actors that are placed together, such as a rider and a horse.

    The first actor is the main one. `size` [3] is the group's extent in meters.
    """

    actors: list[Actor]
    size: Array
    speed: float = 0.0  # along +z, in meters per second

    def transform(self, matrices: Array) -> list[Actor]:
        """Return the actors, transformed by `matrices` [FRAME_COUNT, 4, 4]."""
        return [replace(actor, transforms=matrices @ actor.transforms) for actor in self.actors]


def _create_group(actor: Actor, speed: float = 0.0) -> ObjectGroup:
    points = actor.get_positions(FRAME_COUNT // 2)
    half_extents = np.abs(points).max(axis=0)
    # Limbs may overlap other objects: only the torso needs clearance.
    width = 2.0 if actor.posed_vertices is None else 1.4
    size = np.array([width * half_extents[0], points[:, 1].max(), width * half_extents[2]])
    return ObjectGroup([actor], size, speed)


def _scale_group(group: ObjectGroup, scale: float) -> ObjectGroup:
    actors = group.transform(create_transforms(np.zeros(3), scale=scale))
    return ObjectGroup(actors, group.size * scale, group.speed * scale)


class ObjectFactory:
    """Samples objects from `library` and `clips`, animated at `times` [FRAME_COUNT] in seconds.

    A procedural shape replaces any kind that `library` lacks.
    """

    def __init__(
        self, library: Library, times: Array, rng: Generator, clips: Sequence[Clip] = ()
    ) -> None:
        self.library, self.times, self.rng, self._clips = library, times, rng, clips
        self.materials = MaterialSampler(library, rng)
        self._previous_actors: dict[str, Actor] = {}

    def sample_group(self, weights: dict[str, float]) -> ObjectGroup:
        """Return a group whose type is drawn with the relative `weights`.

        A key names a `create_<key>` method, or else a kind of asset.
        """
        probabilities = np.array(list(weights.values()))
        name = str(self.rng.choice(list(weights), p=probabilities / probabilities.sum()))
        create: Callable[[], ObjectGroup] | None = getattr(self, f"create_{name}", None)
        return create() if create else self.create_rigid_object(name)

    def create_actor(
        self, kind: str, model: Model, solid_probability: float = 0.4, is_target: bool = True
    ) -> Actor:
        """Return an actor of `kind` for `model`, with one random material.

        `solid_probability` is that of a solid color, and `is_target` sets `Actor.target`.
        """
        material = self.materials.sample_material(
            min(float(model.size.max()), 2), solid_probability
        )
        return Actor("", kind, model, [material] * len(model.parts), target=is_target)

    def _sample_asset(
        self, kind: str, name_pattern: str = "", duplicate_probability: float = 0.2
    ) -> Actor | None:
        """Return a random asset of `kind`, or None. Duplicates are the hardest to tell apart."""
        if (
            not name_pattern
            and kind in self._previous_actors
            and self.rng.random() < duplicate_probability
        ):
            return self._previous_actors[kind]
        if not (entry := self.library.sample_entry(kind, self.rng, name_pattern)):
            return None
        model = self.library.load_model(entry)
        materials = self.materials.sample_model_materials(model, kind)
        self._previous_actors[kind] = Actor(
            entry.file, kind, model, materials, target=kind not in _FOLIAGE_KINDS
        )
        return self._previous_actors[kind]

    def create_rigid_object(self, kind: str) -> ObjectGroup:
        """Return a randomly stretched asset of `kind`."""
        if not (
            actor := self._sample_asset(kind, duplicate_probability=0.6 if kind == "chair" else 0.2)
        ):
            return self.create_shrub() if kind in _FOLIAGE_KINDS else self.create_random_primitive()
        stretch = np.exp(self.rng.normal(0, 0.07, 3))
        if kind in _FOLIAGE_KINDS:
            stretch *= self.rng.uniform(0.5, 1.1)
        group = _create_group(
            replace(actor, transforms=create_transforms(np.zeros(3), scale=stretch))
        )
        return replace(group, size=group.size * [0.3, 1, 0.3]) if kind in _FOLIAGE_KINDS else group

    def create_random_primitive(self) -> ObjectGroup:
        """Return a random combination of solids, 0.4 to 1.2 m long."""
        actor = self.create_actor(
            "oddment", shapes.create_random_primitive(self.rng), solid_probability=0.3
        )
        return _scale_group(
            _create_group(actor), self.rng.uniform(0.4, 1.2) / actor.model.size.max()
        )

    def create_small_object(self) -> ObjectGroup:
        """Return a static object 12 to 32 cm long, sometimes lying on its side."""
        rng = self.rng
        group = self.sample_group(
            {"item": 4, "scan": 4, "random_primitive": 2.5, "furniture": 0.4, "animal": 0.4}
        )
        actor = group.actors[0]
        if rng.random() < 0.25 and actor.posed_vertices is None:
            actor = replace(
                actor, transforms=create_transforms(np.zeros(3), create_rotation(_X, np.pi / 2))
            )
            low, high = actor.get_positions(0).min(axis=0), actor.get_positions(0).max(axis=0)
            actor.transforms[:, :3, 3] = -(low + high) / 2 + UP * (high - low) / 2
            group = _create_group(actor)
        if actor.posed_vertices is not None:  # freeze an animal in its first pose, as a toy
            first_pose = np.hstack([actor.posed_vertices[0], actor.model.vertices[:, 6:]])
            toy = replace(actor, model=Model(first_pose, actor.model.parts), posed_vertices=None)
            group = _create_group(toy)
        return replace(_scale_group(group, rng.uniform(0.12, 0.32) / group.size.max()), speed=0)

    def create_upright_object(self) -> ObjectGroup:
        """Return the taller of two small objects, since flat ones occlude little."""
        return max(
            self.create_small_object(), self.create_small_object(), key=lambda group: group.size[1]
        )

    def create_sliding_object(self) -> ObjectGroup:
        """Return a small object that moves at 0.05 to 0.35 m/s."""
        return replace(self.create_small_object(), speed=self.rng.uniform(0.05, 0.35))

    def create_pole(self) -> ObjectGroup:
        """Return a pole that is not a target."""
        model = shapes.create_pole(self.rng)
        actor = self.create_actor("pole", model, solid_probability=0.6, is_target=False)
        return _create_group(actor)

    def create_fence(self) -> ObjectGroup:
        """Return a fence that is not a target."""
        model = shapes.create_fence(self.rng)
        actor = self.create_actor("fence", model, solid_probability=0.8, is_target=False)
        return _create_group(actor)

    def create_railing(self) -> ObjectGroup:
        """Return a short fence that is a target, so that a model learns to keep its gaps open."""
        actor = self.create_actor(
            "railing", shapes.create_fence(self.rng, (0.5, 1.3)), solid_probability=0.8
        )
        return _create_group(actor)

    def create_primitive(self) -> ObjectGroup:
        """Return a cube, cylinder, cone, sphere or torus of one color, 12 to 30 cm long."""
        actor = self.create_actor(
            "primitive", shapes.create_primitive(self.rng), solid_probability=0.9
        )
        return _scale_group(
            _create_group(actor), self.rng.uniform(0.12, 0.3) / actor.model.size.max()
        )

    def _create_box(self, kind: str, low: list[float], high: list[float]) -> ObjectGroup:
        block = build_model([shapes.create_box(*self.rng.uniform(low, high))])
        return _create_group(self.create_actor(kind, block, is_target=kind == "block"))

    def create_wall(self) -> ObjectGroup:
        """Return a wall 1.6 to 3 m high."""
        return self._create_box("wall", [0.6, 1.6, 0.1], [2.5, 3, 0.5])

    def create_full_occluder(self, group: ObjectGroup) -> ObjectGroup:
        """Return a wall that is just large enough to occlude all of `group`."""
        width, height = group.size[[0, 2]].max(), group.size[1]
        return self._create_box(
            "wall", [width, 1.1 * height, 0.1], [1.5 * width, 1.7 * height, 0.3]
        )

    def create_counter(self) -> ObjectGroup:
        """Return a wall 0.4 to 1.15 m high."""
        return self._create_box("wall", [1.2, 0.4, 0.15], [4, 1.15, 0.7])

    def create_block(self) -> ObjectGroup:
        """Return a box that is a target, with sides of 0.3 to 1.1 m."""
        return self._create_box("block", [0.3, 0.3, 0.3], [1, 1.1, 0.8])

    def create_shrub(self) -> ObjectGroup:
        """Return a swaying procedural shrub that is not a target."""
        sway = create_transforms(np.zeros(3), scale=self.rng.uniform(0.8, 2.2))
        sway[:, 0, 1] = 0.04 * posing.sample_noise(self.times, self.rng, 1)[:, 0]
        model = shapes.create_shrub(self.rng)
        material = Material(tint=self.materials.sample_tint(0.4))
        group = _create_group(Actor("", "bush", model, [material], sway, target=False))
        return replace(group, size=group.size * [0.5, 1, 0.5])

    def sample_clip(self) -> Clip | None:
        """Return a random clip, or None if there are no clips."""
        return self._clips[int(self.rng.integers(len(self._clips)))] if self._clips else None

    def create_cutout(self) -> ObjectGroup:
        """Return a billboard of an object from a photograph or a clip."""
        rng, clip = self.rng, self.sample_clip()
        if (
            clip
            and rng.random() < 0.75
            and (indices := sample_untruncated_indices(clip, rng)) is not None
        ):
            return self._create_billboard(clip.name, "clip-cutout", extract_object(clip, indices))
        if not (entry := self.library.sample_entry("cutout", rng)):
            return self.create_random_primitive()
        image = self.library.load_array(entry)
        if rng.random() < 0.15:  # replace the texture, so that color does not identify the object
            fill_texture = cv2.resize(self.materials.sample_photo_patch(256), image.shape[1::-1])
            image = np.dstack([fill_texture, image[..., 3]])
        return self._create_billboard(entry.file, "cutout", image)

    def _create_billboard(self, name: str, kind: str, image: Array) -> ObjectGroup:
        """Return a billboard of the RGBA `image` that deforms slightly, like a non-rigid object."""
        rng, shape = self.rng, np.array(image.shape[-3:-1])
        height, width = shape / np.sqrt(shape.prod())
        sides = np.diag([width * rng.choice([-1, 1]) * np.exp(rng.normal(0, 0.1)), height, 1])
        model = build_model([shapes.create_billboard(7, 7).transform(np.zeros(3), sides)])
        posed = np.tile(model.vertices[:, :6], (FRAME_COUNT, 1, 1))
        waves = np.sin(posed[0, :, :2] @ rng.normal(0, 3, (2, 4)) + rng.uniform(0, 7, 4))
        swings = posing.sample_noise(self.times, rng, 8, 0.7).reshape(FRAME_COUNT, 4, 2)
        posed[..., :2] += waves @ (
            swings * rng.choice([0, 0.01, 0.025]) + rng.normal(0, 0.02, (4, 2))
        )
        material = Material(
            image, self.materials.sample_tint(rng.choice([0.1, 1.5], p=[0.75, 0.25])), is_lit=False
        )
        actor = Actor(name, kind, model, [material], posed_vertices=posed)
        return ObjectGroup([actor], np.array([width, height, 0.05]))

    def create_moving_vehicle(self) -> ObjectGroup:
        """Return a vehicle that moves at 1 to 6 m/s."""
        return replace(self.create_rigid_object("vehicle"), speed=self.rng.uniform(1, 6))

    def create_animal(self, name_pattern: str = "", requested_gait: str = "") -> ObjectGroup:
        """Return an animal, if possible one whose file matches the regex `name_pattern`.

        `requested_gait` is "walk", "run", or "" for a random one.
        """
        if not (
            actor := self._sample_asset("animal", name_pattern, duplicate_probability=0.7)
            or self._sample_asset("animal")
        ):
            return self.create_random_primitive()
        rng, motions = self.rng, list(actor.model.motions)
        stretch = create_transforms(
            np.zeros(3), scale=np.exp(rng.normal(0, 0.06, 3) + rng.normal(0, 0.08))
        )
        if not motions:
            return _create_group(replace(actor, transforms=stretch))
        gait = requested_gait or rng.choice(["walk", "run", ""], p=[0.45, 0.15, 0.4])
        motion = str(rng.choice([name for name in motions if name.startswith(gait)] or motions))
        posed = posing.animate_animal(actor.model, motion, self.times * rng.uniform(0.7, 1.3), rng)
        gait_speed = {"walk": 0.6, "run": 2.0}.get(motion.partition("-")[0], 0)
        speed = gait_speed * np.sqrt(actor.model.size[1])
        return _create_group(replace(actor, transforms=stretch, posed_vertices=posed), speed)

    def _sample_motion(self, kind: str) -> Array | None:
        entry = self.library.sample_entry(kind, self.rng)
        return None if entry is None else self.library.load_array(entry)

    def _create_person(
        self, activity: str, motion: Array | None = None
    ) -> tuple[ObjectGroup, Array]:
        """Return a person and their joint positions [FRAME_COUNT, J, 3]."""
        rng, actor = self.rng, self._sample_asset("person", duplicate_probability=0.08)
        motion = self._sample_motion(activity) if motion is None else motion
        if actor is None or motion is None:
            return self.create_random_primitive(), np.zeros((FRAME_COUNT, len(BONES), 3))
        has_arm_motion = activity in ("standing", "walking", "sitting") and rng.random() < 0.35
        arm_motion = (
            self._sample_motion(str(rng.choice(["standing", "action"], p=[0.75, 0.25])))
            if has_arm_motion
            else None
        )
        tempo = rng.uniform(0.7, 1.25)
        bones, foot_heights = posing.animate_person(
            actor.model, activity, motion, arm_motion, self.times * tempo, rng
        )
        posed = posing.skin_vertices(actor.model, bones)
        assert actor.model.joints is not None
        joints = (bones[..., :3] @ actor.model.joints[..., None])[..., 0] + bones[..., 3]
        shift = -posed[FRAME_COUNT // 2, :, :3].mean(axis=0) * np.ones((FRAME_COUNT, 1))
        shift[:, 1] = foot_heights - posed[..., 1].min(axis=1)
        actor = replace(actor, posed_vertices=posed, transforms=create_transforms(shift))
        speed = _GAIT_SPEEDS.get(activity, 0) * tempo * actor.model.size[1]
        return _create_group(actor, speed), joints + shift[:, None]

    def _create_pedestrian(self, activity: str) -> ObjectGroup:
        group, joints = self._create_person(activity)
        if self.rng.random() < 0.2:
            hand = joints[:, BONES.index("hand_l" if self.rng.random() < 0.5 else "hand_r")]
            carried_object = _scale_group(self.create_small_object(), self.rng.uniform(1, 2))
            carried_actors = carried_object.transform(
                create_transforms(hand - UP * carried_object.size[1] * 0.8 + 0.08 * _Z)
            )
            return replace(group, actors=group.actors + carried_actors)
        return group

    def create_standing_person(self) -> ObjectGroup:
        """Return a standing person, who may carry an object."""
        return self._create_pedestrian("standing")

    def create_walking_person(self) -> ObjectGroup:
        """Return a walking person, who may carry an object."""
        return self._create_pedestrian("walking")

    def create_running_person(self) -> ObjectGroup:
        """Return a running person, who may carry an object."""
        return self._create_pedestrian("running")

    def create_athlete(self) -> ObjectGroup:
        """Return a person in an "action" motion, who may carry an object."""
        return self._create_pedestrian("action")

    def create_seated_person(self) -> ObjectGroup:
        """Return a person on a chair that is scaled to their hip height."""
        person, joints = self._create_person("sitting")
        hips, chair = joints[FRAME_COUNT // 2, 0], self.create_rigid_object("chair")
        seat = max(hips[1] - 0.13, 0.1)
        points = chair.actors[0].get_positions(0)
        is_near_center = np.hypot(points[:, 0], points[:, 2] - 0.05) < 0.2
        height = points[is_near_center & (points[:, 1] < 0.62), 1].max(initial=0)
        scale = np.array([1, np.clip(seat / (height if height > 0.25 else 0.45), 0.5, 1.3), 1])
        chair_actors = chair.transform(create_transforms(hips * [1, 0, 1] + 0.04 * _Z, scale=scale))
        size = np.array([max(chair.size[0], 0.5), person.size[1], 0.9])
        return ObjectGroup(person.actors + chair_actors, size)

    def _add_rider(self, mount: ObjectGroup, saddle: Array, has_pedals: bool) -> ObjectGroup:
        rider, joints = self._create_person(
            "riding", posing.create_riding_motion(has_pedals, self.rng)
        )
        offset = saddle + 0.1 * UP - joints[:, 0]
        offset[:, 1] = offset[:, 1].clip(0)  # on a low mount, feet rest on the floor
        seated = rider.transform(create_transforms(offset))
        size = np.array([max(mount.size[0], 0.6), saddle[..., 1].max() + 0.8, mount.size[2]])
        return ObjectGroup(seated + mount.actors, size, mount.speed)

    def create_cyclist(self) -> ObjectGroup:
        """Return a person on a cycle that moves at 1 to 4 m/s."""
        cycle = replace(self.create_rigid_object("cycle"), speed=self.rng.uniform(1, 4))
        points = cycle.actors[0].get_positions(0)
        is_near_saddle = np.abs(points[:, 2] + 0.13 * cycle.size[2]) < 0.12
        height = points[is_near_saddle, 1].max(initial=0.5)
        return self._add_rider(cycle, np.array([0, height, -0.13 * cycle.size[2]]), True)

    def create_rider(self) -> ObjectGroup:
        """Return a person on a horse, donkey, zebra or camel."""
        horse = self.create_animal(
            "fauna-(horse|donkey|zebra|camel)", str(self.rng.choice(["walk", "run"]))
        )
        actor = horse.actors[0]
        rest = actor.model.vertices[:, :3]
        saddle_index = int((rest[:, 1] - 3 * np.abs(rest[:, 0]) - 2 * np.abs(rest[:, 2])).argmax())
        saddle = np.array(
            [actor.get_positions(frame)[saddle_index] for frame in range(FRAME_COUNT)]
        )
        return self._add_rider(horse, saddle * [0, 1, 1], False)

    def create_empty_table(self) -> ObjectGroup:
        """Return a table from the library, or a procedural one."""
        if self.rng.random() < 0.65 and self.library.sample_entry("table", self.rng):
            return self.create_rigid_object("table")
        return _create_group(self.create_actor("table", shapes.create_table(self.rng)))

    def create_set_table(self) -> ObjectGroup:
        """Return a table with up to three small objects on it."""
        table, rng = self.create_empty_table(), self.rng
        count, actors = int(rng.integers(4)), list(table.actors)
        for index in range(count):
            position = [(index + rng.uniform(0.3, 0.7)) / count - 0.5, 1, rng.uniform(-0.25, 0.25)]
            offset = table.size * position * [0.7, 1, 1]
            actors += self.create_small_object().transform(
                create_transforms(offset, create_rotation(UP, rng.uniform(0, 7)))
            )
        return replace(table, actors=actors)

    def create_dining_set(self) -> ObjectGroup:
        """Return a table with chairs around it, some of them occupied."""
        table, rng = self.create_set_table(), self.rng
        seats_per_side = max(1, min(int(table.size[0] / 0.7), 2))
        seats: list[Actor] = []
        for side in (1, -1):  # the far side first, since it faces the camera
            for seat_index in range(seats_per_side):
                if seats and rng.random() < 0.35:
                    continue
                is_occupied = rng.random() < 0.45 + 0.2 * side
                seat = (
                    self.create_seated_person()
                    if is_occupied
                    else self.create_rigid_object("chair")
                )
                x = ((seat_index + 0.5) / seats_per_side - 0.5) * table.size[0] * 0.9
                offset = x * _X - side * (table.size[2] / 2 + rng.uniform(0.1, 0.35)) * _Z
                rotation = create_rotation(UP, np.pi * (side < 0) + rng.normal(0, 0.2))
                seats += seat.transform(create_transforms(offset, rotation))
        return ObjectGroup(
            seats + table.actors, np.array([table.size[0], 1.3, table.size[2] + 1.1])
        )
