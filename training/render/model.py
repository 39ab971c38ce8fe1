"""The renderer's mesh format: meters, y up, facing +z, with its base at the origin."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MOTION_FPS = 30  # stored poses per second


@dataclass(frozen=True)
class Part:
    """The faces of a model that share a material."""

    role: str  # "plain", "textured", or a part of a person: "skin", "hair", "top", ...
    faces: Array  # [F, 3], int32
    texture: Array | None = None  # [H, W, 3 or 4], row 0 at v = 0; alpha cuts holes


@dataclass(frozen=True)
class Model:
    """A mesh of V vertices, optionally skinned to J bones."""

    vertices: Array  # [V, 11], float32: position, normal, uv, color
    parts: list[Part]
    weights: Array | None = None  # [V, J]: skinning weights
    joints: Array | None = None  # [J, 3]: a person's, in the order of skeleton.BONES
    motions: dict[str, Array] = field(default_factory=dict)  # an animal's: [F, J, 3, 4]

    @cached_property
    def size(self) -> Array:
        """The extent [3] of the rest pose, in meters."""
        return np.asarray(np.ptp(self.vertices[:, :3], axis=0), float)

    def save(self, path: Path) -> None:
        """Write the model to the .npz file `path`."""
        arrays: dict[str, Any] = {"vertices": self.vertices}
        arrays["roles"] = [part.role for part in self.parts]
        for index, part in enumerate(self.parts):
            arrays |= {f"faces/{index}": part.faces, f"texture/{index}": part.texture}
        arrays |= {"weights": self.weights, "joints": self.joints}
        arrays |= {f"motion/{name}": motion for name, motion in self.motions.items()}
        np.savez(path, **{name: array for name, array in arrays.items() if array is not None})

    @staticmethod
    def load(path: Path) -> "Model":
        """Read a model from the .npz file `path`."""
        with np.load(path) as stored:
            parts = [
                Part(str(role), stored[f"faces/{index}"], stored.get(f"texture/{index}"))
                for index, role in enumerate(stored["roles"])
            ]
            motions = {
                name.removeprefix("motion/"): stored[name]
                for name in stored
                if name.startswith("motion/")
            }
            return Model(
                stored["vertices"], parts, stored.get("weights"), stored.get("joints"), motions
            )
