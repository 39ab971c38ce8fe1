"""Places object groups on a floor, so that they occlude each other but never collide."""

import numpy as np

from training.render import environment
from training.render.cameras import sample_camera
from training.render.model import Array
from training.render.object_factory import ObjectFactory, ObjectGroup
from training.render.scene_spec import (
    FRAME_COUNT,
    UP,
    Actor,
    SceneSpec,
    create_rotation,
    create_transforms,
)

_MAX_ATTEMPTS = 12
_SIGNS = np.array([[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1]])


def _compute_footprint(matrices: Array, size: Array) -> Array:
    """Return the corners [FRAME_COUNT, 4, 3] of an object's rectangle on the floor."""
    return np.asarray(
        _SIGNS * size / 2 @ matrices[:, :3, :3].swapaxes(1, 2) + matrices[:, None, :3, 3]
    )


def has_collision(footprint: Array, others: Array) -> bool:
    """Return whether `footprint` [T, 4, 3] overlaps any of `others` [N, T, 4, 3] in some frame.

    It is a separating axis test.
    """
    footprint = np.broadcast_to(footprint, others.shape)
    axes = np.concatenate([np.diff(x[..., :3, :], axis=-2) for x in (footprint, others)], axis=-2)
    a, b = (axes @ corners.swapaxes(-1, -2) for corners in (footprint, others))
    is_separated = (a.max(axis=-1) <= b.min(axis=-1)) | (b.max(axis=-1) <= a.min(axis=-1))
    return not is_separated.any(axis=-1).all()


class FloorLayout:
    """A floor whose subject passes the origin in the middle frame, seen from the +z side.

    A `place_` method omits its group if it finds no collision-free position.
    """

    def __init__(
        self,
        factory: ObjectFactory,
        subject: ObjectGroup,
        elevation: float,
        size: float,
        look_at_fraction: float,
    ) -> None:
        """Place `subject`, and a camera at `elevation` radians.

        The camera frames `size` meters around `look_at_fraction` of the subject's height.
        """
        self._factory, self._rng, self._subject = factory, factory.rng, subject
        self.actors: list[Actor] = []
        self._footprints: list[Array] = []
        self._contact_shadows: list[Array] = []
        self._heading = self._sample_heading(subject)
        matrices = self._sample_trajectory(subject, np.zeros(3), self._heading)
        self._add(subject, matrices)
        self._path = matrices[:, :3, 3]
        self._size = size
        centers = self._path + UP * subject.size[1] * look_at_fraction
        self.camera = sample_camera(centers, self._size, elevation, factory.times, factory.rng)
        self._eye = self.camera.eye
        self._distance = float(np.linalg.norm(self._eye[FRAME_COUNT // 2]))
        camera_matrices = create_transforms(self._eye * [1, 0, 1])
        self._footprints.append(
            _compute_footprint(camera_matrices, np.full(3, 0.5 * self._distance))
        )

    def _sample_heading(self, group: ObjectGroup) -> float:
        if group.speed and self._rng.random() < 0.6:
            return float(self._rng.choice([-1, 1]) * np.pi / 2 + self._rng.normal(0, 0.4))
        return float(self._rng.normal(0, 1.4))

    def _sample_trajectory(self, group: ObjectGroup, position: Array, heading: float) -> Array:
        """Return matrices that pass `position` in the middle frame.

        Some turn, accelerate or stop.
        """
        rng, times = self._rng, self._factory.times - self._factory.times[FRAME_COUNT // 2]
        if not group.speed:
            return create_transforms(position, create_rotation(UP, heading))
        headings = heading + times * rng.normal(0, 0.4) * (rng.random() < 0.4)
        acceleration = rng.normal(0, 2) * (
            group.actors[0].posed_vertices is None and rng.random() < 0.35
        )
        steps = group.speed * (1 + np.tanh(acceleration * times)) * np.gradient(times)
        rotations = create_rotation(UP, headings)
        path = np.cumsum(rotations[:, :, 2] * steps[:, None], axis=0)
        return create_transforms(position + path - path[FRAME_COUNT // 2], rotations)

    def _add(self, group: ObjectGroup, matrices: Array) -> None:
        self.actors += group.transform(matrices)
        self._footprints.append(_compute_footprint(matrices, group.size))
        margin = 0.25 * min(group.size[1], group.size[[0, 2]].max())
        self._contact_shadows.append(_compute_footprint(matrices, group.size * 1.2 + margin))

    def _try_place(self, group: ObjectGroup, position: Array, heading: float | None = None) -> bool:
        if heading is None:
            follows_subject = self._subject.speed and self._rng.random() < 0.5
            heading = self._heading if follows_subject else self._sample_heading(group)
        matrices = self._sample_trajectory(group, position, heading)
        if has_collision(
            _compute_footprint(matrices, group.size)[::2], np.stack(self._footprints)[:, ::2]
        ):
            return False
        self._add(group, matrices)
        return True

    def place_in_front(self, group: ObjectGroup, centered: bool = False) -> None:
        """Place `group` between the camera and the subject, near enough to occlude part of it.

        With `centered`, it is on the line of sight in the middle frame.
        """
        rng = self._rng
        is_flat = group.actors[0].kind in ("wall", "fence", "cutout")
        for attempt in range(_MAX_ATTEMPTS):
            frame = FRAME_COUNT // 2 if centered else rng.integers(4, FRAME_COUNT - 4)
            subject, eye = self._path[frame], self._eye[frame]
            farthest = min(0.35, 0.7 * group.size[1] / eye[1]) + 0.025 * attempt
            fraction = rng.uniform(0.05, max(farthest, 0.1))
            width = group.size[0] if is_flat else group.size[[0, 2]].mean()
            x_offset = rng.uniform(-0.5, 0.5) * (width + self._subject.size[[0, 2]].mean())
            position = (subject + fraction * (eye - subject)) * [1, 0, 1]
            position += [x_offset * (not centered), 0, 0]
            if self._try_place(group, position, rng.normal(0, 0.4) if is_flat else None):
                return

    def place_in_contact(self, group: ObjectGroup) -> None:
        """Place `group` directly in front of the subject, with its long side facing the camera."""
        rng, (depth, width) = self._rng, sorted(group.size[[0, 2]])
        heading = (group.size[2] > group.size[0]) * np.pi / 2 + rng.normal(0, 0.2)
        x = rng.uniform(-0.35, 0.35) * width
        for attempt in range(_MAX_ATTEMPTS):
            if self._try_place(group, np.array([x, 0, depth / 2 + 0.15 * 1.25**attempt]), heading):
                return

    def place_beside(self, group: ObjectGroup) -> None:
        """Place `group` as close to the subject as it fits."""
        min_distance = 0.4 * (self._subject.size[[0, 2]].mean() + group.size[[0, 2]].mean())
        for attempt in range(_MAX_ATTEMPTS):
            direction = create_rotation(UP, self._rng.uniform(0, 2 * np.pi))[2]
            position = direction * min_distance * 1.15 ** (attempt + 1)
            if self._try_place(group, position):
                return

    def place_behind(self, group: ObjectGroup) -> None:
        """Place `group` behind the subject, within the camera's view."""
        for _ in range(_MAX_ATTEMPTS):
            depth = self._distance * self._rng.uniform(0.1, 0.9) + group.size[2] / 2
            view_width = (self._distance + depth) * self.camera.width / self.camera.focal_length[0]
            if self._try_place(
                group, np.array([self._rng.uniform(-0.5, 0.5) * view_width, 0, -depth])
            ):
                return

    def build_spec(self, layout: str, indoors: bool) -> SceneSpec:
        """Add a light and an environment, `indoors` or not, and return a scene named `layout`."""
        eye = self._eye[FRAME_COUNT // 2]
        farthest = np.linalg.norm(np.stack(self._footprints) - eye, axis=-1).max()
        radius = max(float(farthest), 1.3 * self._distance) * self._rng.uniform(1.7, 2.6)
        background, image = environment.sample_environment(
            self._factory, self.camera, radius, indoors
        )
        shadow_radius = (
            2.2 * self._size + 0.25 * self._distance + np.ptp(self._path, axis=0).max() / 2
        )
        light = environment.sample_light(image, np.zeros(3), shadow_radius, indoors, self._rng)
        contact_shadows = np.stack(self._contact_shadows, axis=1) + UP * 0.004 * self._size
        return SceneSpec(layout, self.actors, background, self.camera, light, contact_shadows)
