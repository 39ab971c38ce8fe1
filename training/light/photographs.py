"""A directory of masked photographs: `<kind>/<name>.png`, whose alpha is the object's mask."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from runtime.errors import InputError
from runtime.io.frames.images import read_image
from runtime.io.listing import list_files_by_stem, list_subdirectories
from training.render.model import Array

CANVAS_SIDE, OBJECT_SIDE = 288, 192  # pixels; the latter is the longer side of the object's box


def list_photograph_paths(directory: Path) -> list[Path]:
    """Return the paths `<kind>/<name>.png` in `directory`; none if it does not exist."""
    kinds = list_subdirectories(directory) if directory.is_dir() else []
    return [path for kind in kinds for path in list_files_by_stem(kind, {".png"}).values()]


def read_photograph(path: Path) -> Array:
    """Return the photograph at `path` as RGBA uint8 [H, W, 4], with an alpha of 0 or 255.

    Raises `InputError` if it is not 8-bit RGBA, or its alpha does not separate an object.
    """
    raster = read_image(path)
    if raster.alpha is None or raster.alpha.min() > 127 or raster.alpha.max() <= 127:
        raise InputError(f"{path} marks no object: its alpha must be opaque on the object alone")
    if raster.pixels.ndim != 3 or raster.pixels.dtype != np.uint8:
        raise InputError(
            f"{path} must be 8-bit RGBA, got {raster.pixels.dtype} colors {raster.pixels.shape}"
        )
    return np.dstack([raster.pixels, (raster.alpha > 127) * np.uint8(255)])


def load_canvas(path: Path, seed: int) -> Array:
    """Return the photograph at `path` as RGBA uint8 [4, CANVAS_SIDE, CANVAS_SIDE].

    The object is centered and scaled to OBJECT_SIDE. The photograph is cropped at margins drawn
    from `seed` and mirrored, or its border would reveal the object's extent. The object is
    inpainted out of the mirrored copies.
    """
    photo = read_photograph(path)
    x, y, width, height = cv2.boundingRect(photo[..., 3].copy())
    extent = max(width, height)
    margins = np.random.default_rng(seed).uniform(0.1, 0.4, 4) * extent
    top, left, bottom, right = margins.astype(int).tolist()
    photo = photo[max(0, y - top) : y + height + bottom, max(0, x - left) : x + width + right]
    center = np.array([min(x, left) + width / 2, min(y, top) + height / 2])
    scale = OBJECT_SIDE / extent
    size = [max(1, round(scale * side)) for side in photo.shape[1::-1]]
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    photo = np.asarray(cv2.resize(photo, size, interpolation=interpolation))
    colors, alpha = photo[..., :3].copy(), cv2.GaussianBlur(photo[..., 3], (3, 3), 0.6)

    small = cv2.resize(photo, (24, 24), interpolation=cv2.INTER_AREA)
    fill = cv2.resize(cv2.inpaint(small[..., :3], small[..., 3], 2, cv2.INPAINT_TELEA), size)
    background = np.where(cv2.dilate(alpha, np.ones((5, 5)))[..., None] > 0, fill, colors)
    matrix = np.c_[np.eye(2), np.rint(CANVAS_SIDE / 2 - scale * center)]
    shape = CANVAS_SIDE, CANVAS_SIDE
    canvas = cv2.warpAffine(background, matrix, shape, borderMode=cv2.BORDER_REFLECT)
    cv2.warpAffine(colors, matrix, shape, canvas, cv2.INTER_NEAREST, cv2.BORDER_TRANSPARENT)
    return np.dstack([canvas, cv2.warpAffine(alpha, matrix, shape)]).transpose(2, 0, 1)


def load_canvases(paths: list[Path], device: torch.device) -> Tensor:
    """Return uint8 [len(paths), 4, CANVAS_SIDE, CANVAS_SIDE] on `device`: 332 kB for each."""
    shape = len(paths), 4, CANVAS_SIDE, CANVAS_SIDE
    canvases = np.empty(shape, np.uint8)
    with ThreadPoolExecutor(4) as pool:
        for index, canvas in enumerate(pool.map(load_canvas, paths, range(len(paths)))):
            canvases[index] = canvas
    return torch.from_numpy(canvases).to(device)
