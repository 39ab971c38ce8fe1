"""Packs a lossy copy of the assets into one small file, for an offline machine."""

import io
import json
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from runtime.atomic import create_directory_atomically
from runtime.errors import InputError
from training.render.camera_effects import decode_video, encode_video
from training.render.library import MANIFEST, Entry, Library
from training.render.meshing import Submesh, build_model, find_unique_rows
from training.render.model import Array, Model

Arrays = dict[str, Any]

# Quantization steps: per longest side of a model, texture, color range, bone weight and pose unit.
_POSITION_STEPS, _UV_STEPS, _COLOR_STEPS, _WEIGHT_STEPS, _POSE_STEPS = 600, 256, 31, 15, 400
_IMAGE_SIDES = {"ground": 192, "cutout": 256, "photo": 900, "panorama": 1024}
_TEXTURE_SIDE, _QUALITY = 256, 45


def _encode_image(pixels: Array, side: int) -> Array:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    if image.mode == "RGBA":  # the shaders discard alpha below 0.5
        image.putalpha(image.getchannel("A").point(lambda alpha: 255 * (alpha > 127)))
    image.save(file, "AVIF" if image.mode == "RGB" else "WEBP", quality=_QUALITY, speed=8)
    return np.frombuffer(file.getvalue(), np.uint8)


def _decode_image(encoded: Array) -> Array:
    return np.asarray(Image.open(io.BytesIO(encoded.tobytes())))


def _encode_deltas(values: Array, steps: float = 1) -> Array:
    """Quantize, delta-code by row, zigzag-code and split into byte planes, which xz packs well."""
    deltas: Array = np.diff(np.rint(values * steps).astype(np.int32), axis=0, prepend=np.int32(0))
    zigzag = (deltas << 1) ^ (deltas >> 31)
    return np.ascontiguousarray(zigzag[..., None].view(np.uint8).T)


def _decode_deltas(planes: Array, steps: float = 1) -> Array:
    zigzag = np.ascontiguousarray(planes.T).view(np.int32)[..., 0]
    return np.asarray(((zigzag >> 1) ^ -(zigzag & 1)).cumsum(axis=0) / steps)


def _pack_model(model: Model) -> Arrays:
    """Quantize `model`. Normals, and the uv of untextured parts, are recomputed on unpacking."""
    scale = _POSITION_STEPS / model.size.max()
    arrays: Arrays = {"scale": scale, "roles": [part.role for part in model.parts]}
    for index, part in enumerate(model.parts):
        corners = part.faces.ravel()
        steps = (
            [scale] * 3
            + [0] * 3
            + [_UV_STEPS * (part.texture is not None)] * 2
            + [_COLOR_STEPS] * 3
        )
        values = np.nan_to_num(model.vertices[corners]).clip(-1000, 1000)  # some uv are huge
        rows = np.rint(values * steps)[:, [0, 1, 2, 6, 7, 8, 9, 10]]
        first_indices, inverse = find_unique_rows(rows)
        # In order of first use.
        faces, first_indices = first_indices.argsort().argsort()[inverse], np.sort(first_indices)
        next_indices = np.maximum.accumulate(np.r_[0, faces[:-1] + 1])
        arrays[f"faces/{index}"] = (
            (next_indices - faces).astype("<u4")[:, None].view(np.uint8).T.copy()
        )
        arrays[f"rows/{index}"] = _encode_deltas(rows[first_indices])
        if model.weights is not None:
            weights = model.weights[corners[first_indices]]
            arrays[f"weights/{index}"] = np.rint(weights * _WEIGHT_STEPS).astype(np.uint8)
        if part.texture is not None:
            arrays[f"texture/{index}"] = _encode_image(part.texture, _TEXTURE_SIDE)
    arrays |= {} if model.joints is None else {"joints": model.joints.astype(np.float32)}
    return arrays | {
        f"motion/{n}": _encode_deltas(x, _POSE_STEPS) for n, x in model.motions.items()
    }


def _unpack_model(arrays: Arrays) -> Model:
    submeshes = []
    for index, role in enumerate(arrays["roles"]):
        rows = _decode_deltas(arrays[f"rows/{index}"])
        index_deltas = arrays[f"faces/{index}"].T.copy().view("<u4")[:, 0].astype(int)
        faces = (np.r_[0, np.cumsum(index_deltas == 0)[:-1]] - index_deltas).reshape(-1, 3)
        submesh = Submesh(
            rows[:, :3] / arrays["scale"], faces, rows[:, 5:] / _COLOR_STEPS, role=str(role)
        )
        if (texture := arrays.get(f"texture/{index}")) is not None:
            submesh = replace(submesh, uv=rows[:, 3:5] / _UV_STEPS, texture=_decode_image(texture))
        if (weights := arrays.get(f"weights/{index}")) is not None:
            submesh = replace(submesh, weights=weights / weights.sum(axis=1, keepdims=True))
        submeshes.append(submesh)
    motions = {
        name.removeprefix("motion/"): _decode_deltas(x, _POSE_STEPS).astype(np.float32)
        for name, x in arrays.items()
        if name.startswith("motion/")
    }
    return replace(build_model(submeshes), joints=arrays.get("joints"), motions=motions)


def _pack_entry(asset_directory: Path, entry: Entry) -> bytes:
    if entry.file.endswith(".npz"):
        arrays = _pack_model(Model.load(asset_directory / entry.file))
    elif entry.kind == "footage":
        arrays = {
            "video": np.frombuffer(
                encode_video(np.load(asset_directory / entry.file), 32), np.uint8
            )
        }
    elif side := _IMAGE_SIDES.get(entry.kind):
        arrays = {"picture": _encode_image(np.load(asset_directory / entry.file), side)}
    else:
        arrays = {"poses": _encode_deltas(np.load(asset_directory / entry.file), _POSE_STEPS)}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def _unpack_file(path: Path) -> None:
    with np.load(path) as stored:
        arrays = dict(stored)
    if "roles" in arrays:
        _unpack_model(arrays).save(path)
    elif "poses" in arrays:
        np.save(path, _decode_deltas(arrays["poses"], _POSE_STEPS).astype(np.float32))
    elif "video" in arrays:
        np.save(path, decode_video(arrays["video"].tobytes()))
    else:
        np.save(path, _decode_image(arrays["picture"]))


def pack_assets(library: Library, archive_path: Path) -> None:
    """Write the entries of `library` to the .tar.xz file `archive_path`."""
    with tarfile.open(archive_path, "w:xz", preset=9) as tar, ProcessPoolExecutor() as pool:
        manifest = json.dumps([asdict(entry) for entry in library.entries]).encode()
        contents = pool.map(partial(_pack_entry, library.directory), library.entries, chunksize=16)
        files = zip((entry.file for entry in library.entries), contents, strict=True)
        for name, content in [(MANIFEST, manifest), *files]:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def unpack_assets(archive_path: Path, asset_directory: Path) -> None:
    """Extract `archive_path` into the new directory `asset_directory`.

    Raises `InputError` if the archive is unreadable.
    """
    with create_directory_atomically(asset_directory) as temporary, ProcessPoolExecutor() as pool:
        try:
            shutil.unpack_archive(archive_path, temporary, "xztar", filter="data")
        except (OSError, EOFError, tarfile.TarError) as error:
            raise InputError(f"cannot read the packed assets {archive_path}: {error}") from error
        list(pool.map(_unpack_file, temporary.glob("*/*.np?"), chunksize=4))
