"""Reads the game 0 A.D.'s meshes (PMD) and skeletal animations (PSA)."""

import io
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from training.render.model import Array

NO_BONE = 255


@dataclass(frozen=True)
class Mesh:
    """A skinned mesh in the game's units: `positions` [V, 3], `uv` [V, 2] and `faces` [F, 3]."""

    positions: Array
    uv: Array
    faces: Array
    weights: Array  # [V, J + 1]: the last bone never moves
    rest: Array  # [J, 4, 4]
    sockets: dict[str, tuple[int, Array]]  # prop attachment points: a bone and a relative matrix


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._file = io.BytesIO(content)
        self.version = int(self.read_array("<u4", 3)[1])

    def read_array(self, dtype: str | list[tuple[str, str, int]], count: int) -> Array:
        return np.frombuffer(self._file.read(np.dtype(dtype).itemsize * count), dtype)

    def read_count(self) -> int:
        return int(self.read_array("<u4", 1)[0])

    def read_string(self) -> str:
        return self._file.read(self.read_count()).decode()

    def read_matrices(self, count: int) -> Array:
        """Return [count, 4, 4]. Each is stored as a translation and a quaternion."""
        rows, matrices = self.read_array("<f4", 7 * count).reshape(-1, 7), np.zeros((count, 4, 4))
        if count:
            is_valid = np.linalg.norm(rows[:, 3:], axis=1, keepdims=True) > 0
            rotations = Rotation.from_quat(np.where(is_valid, rows[:, 3:], [0, 0, 0, 1]))
            matrices[:, :3, :3] = rotations.as_matrix()
            matrices[:, :3, 3], matrices[:, 3, 3] = rows[:, :3], 1
        return matrices


def read_mesh(content: bytes) -> Mesh:
    """Parse `content`, the bytes of a PMD file."""
    reader = _Reader(content)
    count = reader.read_count()
    uv_sets = reader.read_count() if reader.version >= 4 else 1
    layout = [("position_normal", "<f4", 6), ("uv", "<f4", 2 * uv_sets), ("bones", "u1", 4)]
    vertices = reader.read_array([*layout, ("weights", "<f4", 4)], count)
    faces = reader.read_array("<u2", 3 * reader.read_count()).reshape(-1, 3).astype(np.int64)
    rest = reader.read_matrices(reader.read_count())
    sockets = {"root": (NO_BONE, np.eye(4))}
    for _ in range(reader.read_count() if reader.version >= 2 else 0):
        name, matrix = reader.read_string(), reader.read_matrices(1)[0]
        sockets[name] = int(reader.read_array("u1", 1)[0]), matrix
    weights = np.zeros((count, len(rest) + 1))
    bone_weights = np.where(vertices["bones"] == NO_BONE, 0, vertices["weights"])
    np.add.at(
        weights, (np.arange(count)[:, None], vertices["bones"].clip(0, len(rest))), bone_weights
    )
    weights[:, -1] += 1 - weights.sum(axis=1)
    positions = vertices["position_normal"][:, :3].astype(float)
    uv = vertices["uv"][:, :2].astype(float)
    return Mesh(positions, uv, faces, weights, rest, sockets)


def read_animation(content: bytes) -> Array:
    """Parse the PSA file `content` into bone matrices [F, J, 4, 4], in model space."""
    reader = _Reader(content)
    reader.read_string()
    reader.read_array("<f4", 1)  # a frame's duration, which the game overrides
    bone_count, frame_count = reader.read_count(), reader.read_count()
    return reader.read_matrices(frame_count * bone_count).reshape(frame_count, bone_count, 4, 4)
