"""Objects thrown together or piled in a bin, simulated by MuJoCo on their convex hulls."""

from dataclasses import replace

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from training.render import environment, shapes
from training.render.cameras import sample_camera
from training.render.meshing import build_model, normalize
from training.render.model import Array
from training.render.object_factory import ObjectFactory
from training.render.scene_spec import FRAME_COUNT, UP, Actor, SceneSpec, create_transforms

_TIME_STEP = 0.008
_SIMULATION_SCALE = 4.0  # objects of about a meter come to rest without a shorter time step
_SETTLING_SECONDS = 1.6
_DIRECTIONS = normalize(np.random.default_rng(0).normal(size=(60, 3)))


def _format_values(values: Array) -> str:
    return " ".join(f"{value:.4f}" for value in np.ravel(values))


def _compute_hull(actor: Actor) -> Array:
    points = actor.get_positions(0)
    extremes = points[np.unique((points @ _DIRECTIONS.T).argmax(axis=0))]
    # A small octahedron gives a flat object a nonzero volume.
    return np.vstack([extremes, extremes.mean(axis=0) + 0.03 * np.vstack([np.eye(3), -np.eye(3)])])


def _build_physics_model(actors: list[Actor], walls: list[tuple[Array, Array]]) -> mujoco.MjModel:
    meshes = "".join(
        f'<mesh name="{k}" vertex="{_format_values(_compute_hull(x))}"/>'
        for k, x in enumerate(actors)
    )
    bodies = "".join(
        f'<body><freejoint/><geom type="mesh" mesh="{k}"/></body>' for k in range(len(actors))
    )
    wall_geoms = "".join(
        f'<geom type="box" size="{_format_values(size / 2)}"'
        f' pos="{_format_values(base_center + UP * size / 2)}"/>'
        for size, base_center in walls
    )
    return mujoco.MjModel.from_xml_string(
        f'<mujoco><option timestep="{_TIME_STEP}" gravity="0 -9.8 0" iterations="8"'
        ' integrator="implicitfast"/>'
        '<default><geom friction="0.6"/></default>'
        f'<asset>{meshes}</asset><worldbody><geom type="plane" size="0 0 1" zaxis="0 1 0"/>'
        f"{wall_geoms}{bodies}</worldbody></mujoco>"
    )


def _sample_bin_walls(factory: ObjectFactory) -> list[tuple[Array, Array]]:
    """Return each wall's size and the center of its base."""
    x, height, z = factory.rng.uniform([1.1, 0.3, 1.0], [1.8, 0.9, 1.5])
    walls = [(np.array([0.1, height, 2 * z]), np.array([side * x, 0, 0])) for side in (-1, 1)]
    return walls + [(np.array([2 * x, height, 0.1]), np.array([0, 0, s * z])) for s in (-1, 1)]


def _lift_above_floor(actor: Actor, matrices: Array) -> Actor:
    """Lift `actor` out of the floor, which soft contacts and coarse hulls let it penetrate."""
    heights = matrices[:, 1, :3] @ actor.model.vertices[:, :3].T + matrices[:, 1, 3:]
    matrices[:, 1, 3] -= heights.min(axis=1).clip(max=0)
    return replace(actor, transforms=matrices)


def _simulate(
    actors: list[Actor], walls: list[tuple[Array, Array]], is_at_rest: bool, factory: ObjectFactory
) -> list[Actor]:
    rng, world, count = factory.rng, _build_physics_model(actors, walls), len(actors)
    state = mujoco.MjData(world)
    poses, velocities = state.qpos.reshape(count, 7), state.qvel.reshape(count, 6)
    positions: list[Array] = []
    while len(positions) < count:
        position = rng.uniform([-1, 0.9, -1], [1, 1.5, 1]) * (0.8 if is_at_rest else 2.4)
        position[1] = position[1] if is_at_rest else position[1] / 2.4
        while any(np.linalg.norm(position - other) < 1.1 for other in positions):
            position[1] += 0.3
        positions.append(position)
    poses[:, :3], poses[:, 3:] = positions, normalize(rng.normal(size=(count, 4)))
    velocities[:, 3:] = rng.normal(0, 1.5, (count, 3))
    if not is_at_rest:
        velocities[:, :3] = (rng.normal(0, 0.6, (count, 3)) - poses[:, :3]) * [1.2, 0, 1.2]
    times = factory.times + (_SETTLING_SECONDS if is_at_rest else rng.uniform(0, 0.5))
    trajectory = np.empty((FRAME_COUNT, count, 7))
    for frame, steps in enumerate(np.diff(np.rint(times / _TIME_STEP), prepend=0)):
        mujoco.mj_step(world, state, int(steps))
        trajectory[frame] = poses
    rotations = Rotation.from_quat(trajectory[..., [4, 5, 6, 3]].reshape(-1, 4)).as_matrix()
    rotations = rotations.reshape(FRAME_COUNT, count, 3, 3)
    return [
        _lift_above_floor(
            actor, create_transforms(trajectory[:, k, :3], rotations[:, k]) @ actor.transforms
        )
        for k, actor in enumerate(actors)
    ]


def compose_heap_scene(factory: ObjectFactory) -> SceneSpec:
    """Return a "heap" scene of 6 to 14 small objects from `factory`."""
    rng, is_at_rest = factory.rng, factory.rng.random() < 0.4
    primitive_probability = rng.choice([0, 0.3, 1], p=[0.55, 0.2, 0.25])
    actors = []
    for _ in range(rng.integers(6, 15)):
        group = (
            factory.create_primitive()
            if rng.random() < primitive_probability
            else factory.create_small_object()
        )
        actors += group.transform(
            create_transforms(-UP * group.size * _SIMULATION_SCALE / 2, scale=_SIMULATION_SCALE)
        )
    walls = _sample_bin_walls(factory) if is_at_rest and rng.random() < 0.5 else []
    actors = _simulate(actors, walls, is_at_rest, factory)
    if walls:
        model = build_model([shapes.create_box(*size, *base_center) for size, base_center in walls])
        actors.append(factory.create_actor("bin", model, solid_probability=0.7, is_target=False))
    elevation = rng.uniform(0.5, 1.3) if walls else rng.uniform(0.08, 0.9)
    camera = sample_camera(np.tile(0.4 * UP, (FRAME_COUNT, 1)), 2.0, elevation, factory.times, rng)
    indoors = rng.random() < 0.4
    radius = float(np.linalg.norm(camera.eye, axis=1).max() + 4) * rng.uniform(1.8, 3)
    background, image = environment.sample_environment(factory, camera, radius, indoors)
    light = environment.sample_light(image, np.zeros(3), 4.5, indoors, rng)
    return SceneSpec("heap", actors, background, camera, light)
