"""Reduces triangle counts and texture sizes, which dominate the cost of a frame on a CPU."""

from dataclasses import replace

import meshoptimizer
import numpy as np
from PIL import Image

from training.render.meshing import Submesh, compute_bounds, find_unique_rows
from training.render.model import Array

_ABSOLUTE_ERROR, _PRUNE = 4, 8  # meshoptimizer's options


def _decimate(submesh: Submesh, error: float) -> Submesh:
    faces = np.ascontiguousarray(submesh.faces.ravel(), np.uint32)
    indices = np.zeros_like(faces)
    count = meshoptimizer.simplify(
        indices,
        faces,
        np.ascontiguousarray(submesh.positions, np.float32),
        target_index_count=3,
        target_error=error,
        options=_ABSOLUTE_ERROR | _PRUNE,
    )
    return replace(submesh, faces=indices[:count].reshape(-1, 3).astype(np.int64))


def _weld_vertices(submesh: Submesh) -> Submesh:
    keys = submesh.positions if submesh.uv is None else np.hstack([submesh.positions, submesh.uv])
    first, inverse = find_unique_rows(keys)
    return replace(submesh, faces=first[inverse][submesh.faces])


def count_triangles(submeshes: list[Submesh]) -> int:
    """Return the total triangle count of `submeshes`."""
    return sum(len(submesh.faces) for submesh in submeshes)


def simplify_meshes(submeshes: list[Submesh], max_triangles: int) -> list[Submesh]:
    """Decimate `submeshes` toward `max_triangles`, with an error of at most 1% of their size."""
    low, high = compute_bounds(submeshes)
    submeshes = [_weld_vertices(submesh) for submesh in submeshes if len(submesh.faces)]
    for error in (0.001, 0.002, 0.003, 0.005, 0.009):
        reduced = [_decimate(submesh, error * float((high - low).max())) for submesh in submeshes]
        if count_triangles(reduced) <= max_triangles:
            break
    return [submesh for submesh in reduced if len(submesh.faces)]


def convert_texture(image: Image.Image, max_side: int = 256, allow_alpha: bool = True) -> Array:
    """Return `image` as uint8 [H, W, 3 or 4], bottom row first, with sides of at most `max_side`.

    Alpha is kept only with `allow_alpha`, and only if 2 to 98% of the pixels are transparent.
    """
    pixels = np.asarray(image.convert("RGBA"))
    channels = 4 if allow_alpha and 0.02 < (pixels[..., 3] < 128).mean() < 0.98 else 3
    size = (min(max_side, image.width), min(max_side, image.height))
    resized = Image.fromarray(pixels[::-1, :, :channels]).resize(size, Image.Resampling.BOX)
    return np.asarray(resized)
