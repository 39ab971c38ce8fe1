"""Merges submeshes into a `Model`, with normals and texture coordinates."""

from dataclasses import dataclass, field, replace

import numpy as np

from training.render.model import Array, Model, Part

# A face is flat-shaded where its normal and the vertex normal have a lower cosine.
_CREASE_COSINE = 0.8


@dataclass(frozen=True)
class Submesh:
    """A triangle mesh with one material.

    `uv` is [V, 2], and `weights` [V, J] are skinning weights.
    """

    positions: Array  # [V, 3]
    faces: Array  # [F, 3]
    colors: Array = field(default_factory=lambda: np.ones(3))  # [3] or [V, 3], 0 to 1
    uv: Array | None = None
    texture: Array | None = None
    role: str = "plain"
    weights: Array | None = None

    def transform(self, offset: Array, linear: Array | None = None) -> "Submesh":
        """Return a copy with the matrix `linear` [3, 3] applied and then `offset` [3] added."""
        positions = self.positions if linear is None else self.positions @ linear.T
        return replace(self, positions=positions + offset)


def normalize(vectors: Array) -> Array:
    """Scale `vectors` [..., N] to unit length. Zero vectors stay zero."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def find_unique_rows(rows: Array) -> tuple[Array, Array]:
    """Return `np.unique`'s first indices and inverse for `rows` [N, C], rounded to 1e-5."""
    rounded = np.ascontiguousarray(np.rint(rows * 1e5).astype(np.int64))
    keys = rounded.view(f"V{8 * rows.shape[1]}").ravel()
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices, inverse


def compute_bounds(submeshes: list[Submesh]) -> tuple[Array, Array]:
    """Return the minimum and maximum [3] of the vertices that the faces of `submeshes` use."""
    used = np.concatenate([submesh.positions[np.unique(submesh.faces)] for submesh in submeshes])
    return used.min(axis=0), used.max(axis=0)


def place_on_ground(submeshes: list[Submesh]) -> list[Submesh]:
    """Translate `submeshes` together, so that they are centered in x and z and rest on y = 0."""
    low, high = compute_bounds(submeshes)
    return [
        submesh.transform(-(low + high) / 2 * [1, 0, 1] - low * [0, 1, 0]) for submesh in submeshes
    ]


def _compute_corner_attributes(submesh: Submesh) -> Array:
    """Return vertex attributes [3 F, 11]. Missing uv are a box projection, in meters."""
    points = submesh.positions[submesh.faces]
    areas = np.cross(points[:, 1] - points[:, 0], points[:, 2] - points[:, 0])
    vertex_indices = find_unique_rows(submesh.positions)[1][submesh.faces]
    sums = np.zeros((len(submesh.positions), 3))
    np.add.at(sums, vertex_indices, areas[:, None])
    flat, smooth = normalize(areas)[:, None], normalize(sums)[vertex_indices]
    crease = _CREASE_COSINE if submesh.weights is None else -1  # skin and cloth have no sharp edges
    normals = np.where((flat * smooth).sum(axis=-1, keepdims=True) > crease, smooth, flat)
    if submesh.uv is None:
        axes = np.array([[2, 1], [0, 2], [0, 1]])[np.abs(areas).argmax(axis=1)]
        uv = np.take_along_axis(points, axes[:, None], axis=2)
    else:
        uv = submesh.uv[submesh.faces]
    colors = np.broadcast_to(submesh.colors, submesh.positions.shape)[submesh.faces]
    return np.concatenate([points, normals, uv, colors], axis=-1).reshape(-1, 11)


def build_model(submeshes: list[Submesh]) -> Model:
    """Return one model of `submeshes`.

    Those with the same role and texture become one part, since each part costs a draw call.
    """
    groups: dict[tuple[str, int], list[Submesh]] = {}
    for submesh in submeshes:
        if len(submesh.faces):
            groups.setdefault((submesh.role, id(submesh.texture)), []).append(submesh)
    vertices, weights, parts, count = [], [], [], 0
    for group in groups.values():
        faces = []
        for submesh in group:
            corners = _compute_corner_attributes(submesh)
            first_indices, inverse = find_unique_rows(corners)
            vertices.append(corners[first_indices])
            faces.append(inverse.reshape(-1, 3) + count)
            count += len(first_indices)
            if submesh.weights is not None:
                weights.append(submesh.weights[submesh.faces.ravel()[first_indices]])
        parts.append(Part(group[0].role, np.concatenate(faces).astype(np.int32), group[0].texture))
    return Model(
        np.concatenate(vertices).astype(np.float32),
        parts,
        np.concatenate(weights).astype(np.float32) if weights else None,
    )
