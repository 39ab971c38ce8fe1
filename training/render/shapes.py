"""Procedural geometry, in meters: solids, thin structures and lattices."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from training.render.meshing import Submesh, build_model, normalize, place_on_ground
from training.render.model import Array, Model
from training.render.scene_spec import UP, create_rotation

_CUBE = np.array([[x, y, z] for x in (-0.5, 0.5) for y in (0, 1) for z in (-0.5, 0.5)])
_CUBE_SIDES = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
_CUBE_FACES = np.array(_CUBE_SIDES)[:, [[0, 1, 2], [0, 2, 3]]].reshape(-1, 3)


def create_grid_mesh(points: Array, uv: Array | None = None) -> Submesh:
    """Triangulate the grid `points` [R, C, 3], with texture coordinates `uv` [R, C, 2]."""
    index = np.arange(points[..., 0].size).reshape(points.shape[:2])
    a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
    faces = np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)
    return Submesh(points.reshape(-1, 3), faces, uv=None if uv is None else uv.reshape(-1, 2))


def create_billboard(columns: int = 2, rows: int = 2) -> Submesh:
    """Return an upright unit square of `columns` x `rows` vertices that shows a whole texture."""
    u, v = np.meshgrid(np.linspace(0, 1, columns), np.linspace(0, 1, rows))
    return create_grid_mesh(np.stack([u - 0.5, 1 - v, 0 * u], axis=-1), np.stack([u, v], axis=-1))


def create_box(
    width: float, height: float, depth: float, x: float = 0, y: float = 0, z: float = 0
) -> Submesh:
    """Return a box of `width` x `height` x `depth` whose base is centered at (`x`, `y`, `z`)."""
    return Submesh(_CUBE * [width, height, depth] + [x, y, z], _CUBE_FACES)


def create_lathe(radii: Array, heights: Array, side_count: int = 16) -> Submesh:
    """Revolve the profile `radii`, `heights` [N] about the y axis, in `side_count` segments."""
    angles = np.linspace(0, 2 * np.pi, side_count + 1)
    x, z = np.outer(radii, np.sin(angles)), np.outer(radii, np.cos(angles))
    return create_grid_mesh(np.stack([x, np.broadcast_to(heights[:, None], x.shape), z], axis=-1))


def create_tube(path: Array, radius: float, side_count: int = 6) -> Submesh:
    """Return a tube of `radius` with `side_count` sides, along `path` [N, 3]."""
    tangents = normalize(np.gradient(path, axis=0))
    normals = normalize(np.cross(tangents, [0.11, 0.07, 1.0]))
    angles = np.linspace(0, 2 * np.pi, side_count + 1)[None, :, None]
    ring = np.cos(angles) * normals[:, None] + np.sin(angles) * np.cross(tangents, normals)[:, None]
    return create_grid_mesh(path[:, None] + radius * ring)


def _create_rod(
    start: list[float], end: list[float], radius: float, side_count: int = 4
) -> Submesh:
    return create_tube(np.array([start, end]), radius, side_count)


def _create_torus(radius: float, thickness: float) -> Submesh:
    angles = np.linspace(0, 2 * np.pi, 19)
    return create_tube(
        radius * np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1), thickness
    )


def create_sphere() -> Submesh:
    """Return a sphere of diameter 1 that rests on the origin."""
    angles = np.linspace(0, np.pi, 11)
    return create_lathe(np.sin(angles) / 2, (1 - np.cos(angles)) / 2, 20)


def _create_vessel(rng: Generator) -> Submesh:
    knots = rng.uniform(0.1, 0.45, rng.integers(1, 5)) * np.exp(rng.normal(0, 0.3))
    radii = np.interp(np.linspace(0, len(knots) - 1, 8), np.arange(len(knots)), knots)
    heights = np.linspace(0, rng.uniform(0.3, 1.2), 8)
    inside = heights[-1] * rng.choice([0.1, 1.0])
    return create_lathe(np.r_[0, radii, radii[-1] * 0.9, 0], np.r_[0, heights, heights[-1], inside])


def _create_random_solid(rng: Generator) -> Submesh:
    choice = rng.random()
    if choice < 0.4:
        return create_box(*rng.uniform([0.4, 0.15, 0.12], 1))
    if choice < 0.7:
        return _create_vessel(rng)
    if choice < 0.82:
        return create_sphere().transform(
            np.zeros(3), np.diag(rng.uniform(0.6, 1, 3) ** rng.integers(2))
        )
    if choice < 0.92:
        return _create_torus(0.4, rng.uniform(0.03, 0.16)).transform(0.4 * UP)
    bends = np.vander(np.linspace(-1, 1, 12), 4) @ rng.normal(0, 0.3, (4, 3))
    return create_tube(bends, rng.uniform(0.02, 0.08))


def create_random_primitive(rng: Generator) -> Model:
    """Return a box, vessel, sphere, torus or bent rod of about a meter, or up to four joined."""
    submeshes = [_create_random_solid(rng)]
    for _ in range(rng.choice(4, p=[0.65, 0.15, 0.1, 0.1])):
        position = submeshes[0].positions[rng.integers(len(submeshes[0].positions))] * 0.8
        rotation = create_rotation(np.eye(3)[rng.integers(3)], rng.integers(4) * np.pi / 2)
        submesh = _create_random_solid(rng).transform(position, rotation * rng.uniform(0.3, 0.8))
        submeshes.append(replace(submesh, colors=rng.uniform(0.2, 1, 3)))
    return build_model(place_on_ground(submeshes))


def create_primitive(rng: Generator) -> Model:
    """Return a box, cylinder, cone, sphere or torus of about a meter."""
    stretch = np.exp(rng.normal(0, 0.3, 3) * (rng.random() < 0.5))
    kind = rng.choice(["box", "cylinder", "cone", "sphere", "torus"], p=[0.4, 0.25, 0.1, 0.15, 0.1])
    if kind == "box":
        submesh = create_box(*stretch)
    elif kind == "sphere":
        submesh = create_sphere()
    elif kind == "torus":
        submesh = _create_torus(0.4, rng.uniform(0.08, 0.18))
    else:
        radii = np.array([0, 0.5, 0.5 if kind == "cylinder" else 0.01, 0])
        submesh = create_lathe(radii, stretch[1] * np.array([0, 0, 1, 1]), 28)
    return build_model(place_on_ground([submesh]))


def create_pole(rng: Generator) -> Model:
    """Return a pole 1 to 5 m high, sometimes with a sign."""
    radius, height = 0.025 * 9 ** rng.random(), rng.uniform(1, 5)
    side_count = int(rng.choice([4, 10, 10]))
    submeshes = [
        create_lathe(
            radius * np.array([1, rng.uniform(0.7, 1), 0]), height * np.r_[0, 1, 1], side_count
        )
    ]
    if rng.random() < 0.35:
        sign_width, sign_height = rng.uniform(0.3, 0.9, 2)
        sign = create_box(
            sign_width, sign_height, 0.03, 0, min(height, 2) * rng.uniform(0.4, 1), radius
        )
        submeshes.append(replace(sign, colors=rng.uniform(0.2, 1, 3)))
    return build_model(submeshes)


def create_fence(rng: Generator, half_length_range: tuple[float, float] = (1, 3.5)) -> Model:
    """Return a fence along x, whose half length is drawn from `half_length_range`."""
    half_length = rng.uniform(*half_length_range)
    height = rng.uniform(0.7, 2)
    bar_radius = 0.012 * 4 ** rng.random()
    submeshes = [
        _create_rod([x, 0, 0], [x, height, 0], 0.05)
        for x in np.linspace(-half_length, half_length, 3)
    ]
    for y in np.linspace(height * 0.95, 0.15, rng.integers(1, 6)):
        submeshes.append(_create_rod([-half_length, y, 0], [half_length, y, 0], bar_radius * 1.5))
    slant = rng.choice([0, 0, 0, 0.5]) * height
    for x in np.arange(-half_length, half_length - slant, bar_radius * rng.uniform(5, 14) + 0.04)[
        :: rng.choice([1, 999])
    ]:
        submeshes.append(_create_rod([x, 0, 0], [x + slant, height, 0], bar_radius))
        if slant:
            submeshes.append(_create_rod([x + slant, 0, 0], [x, height, 0], bar_radius))
    offsets = np.cumsum([0] + [len(submesh.positions) for submesh in submeshes])
    faces = np.concatenate(
        [submesh.faces + offset for submesh, offset in zip(submeshes, offsets, strict=False)]
    )
    return build_model(
        [Submesh(np.concatenate([submesh.positions for submesh in submeshes]), faces)]
    )


def create_table(rng: Generator) -> Model:
    """Return a table with four legs, 0.68 to 0.8 m high."""
    width, depth, height = rng.uniform([0.9, 0.6, 0.68], [2.2, 1.1, 0.8])
    leg_width, top_thickness = rng.uniform(0.03, 0.09, 2)
    submeshes = [create_box(width, top_thickness, depth, y=height - top_thickness)]
    for x, z in _CUBE[[0, 1, 4, 5]][:, ::2] * [width - 2 * leg_width, depth - 2 * leg_width]:
        submeshes.append(create_box(leg_width, height - top_thickness, leg_width, x, 0, z))
    if rng.random() < 0.4:  # a desk's panel, or a cloth
        panel_height = rng.uniform(0.2, height - top_thickness)
        panel_y = height - top_thickness - panel_height
        submeshes.append(create_box(width, panel_height, 0.02, 0, panel_y, depth / 2 - 0.01))
    return build_model(submeshes)


def create_shrub(rng: Generator) -> Model:
    """Return separate leaves on a few stems, about a meter tall."""
    leaf_size = 0.025 * 4 ** rng.random()
    count = min(500, int(rng.uniform(0.3, 1.5) / leaf_size**2))
    tips = rng.normal([0, 0.75, 0], [0.25, 0.2, 0.2], (rng.integers(3, 8), 3))
    positions = tips[rng.integers(len(tips), size=count)] * rng.uniform(0.4, 1.1, (count, 1))
    outline = np.array([[0, 1, 0], [0.5, 0, 0.2], [0, -1, 0], [-0.5, 0, 0.2]]) * leaf_size
    rotations = Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix()
    leaves = (positions + rng.normal(0, 0.07, (count, 3)))[:, None] + outline @ rotations
    faces = 4 * np.arange(count)[:, None, None] + np.array([[0, 1, 2], [0, 2, 3]])
    green = rng.uniform([0.2, 0.35, 0.1], [0.5, 0.6, 0.25]) * rng.uniform(0.6, 1.3, (count, 1))
    submeshes = [Submesh(leaves.reshape(-1, 3), faces.reshape(-1, 3), green.repeat(4, axis=0))]
    bark = np.array([0.3, 0.24, 0.16])
    submeshes += [replace(_create_rod([0, 0, 0], list(tip), 0.012), colors=bark) for tip in tips]
    return build_model(submeshes)
