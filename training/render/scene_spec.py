"""The description of a scene before it is rendered."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial.transform import Rotation

from training.render.meshing import normalize
from training.render.model import Array, Model

FRAME_COUNT = 24
UP = np.array([0.0, 1.0, 0.0])


def create_transforms(
    offset: Array, rotation: Array | None = None, scale: Array | float = 1.0
) -> Array:
    """Return matrices [FRAME_COUNT, 4, 4] that apply `scale`, `rotation`, then `offset`.

    `offset` [3] and `rotation` [3, 3] may have a leading frame axis.
    """
    matrices = np.tile(np.eye(4), (FRAME_COUNT, 1, 1))
    matrices[:, :3, :3] = (np.eye(3) if rotation is None else rotation) * scale
    matrices[:, :3, 3] = offset
    return matrices


def create_rotation(axis: Array, radians: Array | float) -> Array:
    """Return rotation matrices [..., 3, 3] by `radians` [...] about the unit vector `axis`."""
    return np.asarray(Rotation.from_rotvec(np.multiply.outer(radians, axis)).as_matrix())


@dataclass(frozen=True)
class Material:
    """The surface appearance of one part of a model."""

    texture: Array | None = None  # as Part.texture, or [FRAME_COUNT, H, W, C] for video
    tint: Array = field(default_factory=lambda: np.eye(3))
    repeat: float = 1.0  # multiplies the texture coordinates
    gloss: float = 0.0
    is_lit: bool = True  # False for a photograph, which is already lit and only receives shadows


@dataclass(frozen=True)
class Actor:
    """An instance of a model, with materials and a model-to-world matrix for each frame."""

    name: str
    kind: str
    model: Model
    materials: list[Material]  # one for each part
    transforms: Array = field(default_factory=lambda: create_transforms(np.zeros(3)))
    posed_vertices: Array | None = None  # [FRAME_COUNT, V, 6]: positions and normals
    target: bool = True  # whether its amodal mask is a training target
    casts_shadow: bool = True

    @property
    def is_moving(self) -> bool:
        """Whether its pose or its transform changes between frames."""
        return self.posed_vertices is not None or bool(np.ptp(self.transforms, axis=0).any())

    def get_positions(self, frame: int) -> Array:
        """Return the vertex positions [V, 3] at `frame`, in world coordinates."""
        local = self.model.vertices if self.posed_vertices is None else self.posed_vertices[frame]
        matrix = self.transforms[frame]
        return np.asarray(local[:, :3] @ matrix[:3, :3].T + matrix[:3, 3])


def create_view(eye: Array, target: Array, up: Array = UP) -> Array:
    """Return world-to-camera matrices [FRAME_COUNT, 4, 4], whose -z axis points at `target`.

    `eye`, `target` and `up` are [3] or [FRAME_COUNT, 3].
    """
    back = normalize(eye - target)
    right = normalize(np.cross(up, back))
    rotation = np.stack([right, np.cross(back, right), back], axis=-2)
    return create_transforms(-(rotation @ eye[..., None])[..., 0], rotation)


@dataclass(frozen=True)
class Camera:
    """A pinhole camera. `view` maps world to camera coordinates, and `near` is in meters."""

    height: int  # both divisible by 4
    width: int
    view: Array  # [FRAME_COUNT, 4, 4]
    focal_length: Array  # [FRAME_COUNT], in pixels
    near: float

    @property
    def eye(self) -> Array:
        """The camera's world position [FRAME_COUNT, 3]."""
        return np.asarray(np.linalg.inv(self.view)[:, :3, 3])

    def project_points(self, points: Array) -> Array:
        """Project `points` [FRAME_COUNT, 3], one per frame, to pixels [FRAME_COUNT, 2]: x, y."""
        camera_points = (self.view[:, :3, :3] @ points[..., None])[..., 0] + self.view[:, :3, 3]
        image_offsets = (
            camera_points[:, :2] / -camera_points[:, 2:] * self.focal_length[:, None] * [1, -1]
        )
        return np.asarray(image_offsets + np.array([self.width, self.height]) / 2)


@dataclass(frozen=True)
class Light:
    """A directional sun, and ambient light from the sky and the ground."""

    direction: Array  # toward the sun
    sun: Array  # RGB, linear
    sky: Array
    ground: Array
    center: Array  # shadows fall within `shadow_radius` meters of it
    shadow_radius: float


@dataclass(frozen=True)
class SceneSpec:
    """Everything that the rasterizer needs to render a scene."""

    layout: str
    actors: list[Actor]  # an actor's id is its index plus 1; id 0 is the environment
    environment: list[Actor]  # floors, backdrops: drawn in this order, after the actors
    camera: Camera
    light: Light
    contact_shadows: Array | None = None  # [FRAME_COUNT, N, 4, 3]: quads on the floor

    def select_frames(self, frames: slice) -> "SceneSpec":
        """Return the scene restricted to `frames`, which render exactly as in the full scene."""

        def slice_material(material: Material) -> Material:
            video = material.texture
            return (
                material
                if video is None or video.ndim < 4
                else replace(material, texture=video[frames])
            )

        def slice_actor(actor: Actor) -> Actor:
            posed = None if actor.posed_vertices is None else actor.posed_vertices[frames]
            materials = [*map(slice_material, actor.materials)]
            transforms = actor.transforms[frames]
            return replace(actor, materials=materials, transforms=transforms, posed_vertices=posed)

        view, focal_length = self.camera.view[frames], self.camera.focal_length[frames]
        camera = replace(self.camera, view=view, focal_length=focal_length)
        actors = [*map(slice_actor, self.actors)]
        environment = [*map(slice_actor, self.environment)]
        contact_shadows = None if self.contact_shadows is None else self.contact_shadows[frames]
        return SceneSpec(self.layout, actors, environment, camera, self.light, contact_shadows)
