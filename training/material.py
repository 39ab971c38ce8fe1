"""What scenes are made of: clips with complete masks, and silhouettes."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.io.clip import open_clip
from runtime.io.regions import EMPTY_REGION

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]

_SHORT_SIDE = 360  # scenes are drawn at this size, so more would only fill memory


@dataclass(frozen=True)
class Clip:
    name: str
    frames: Pixels  # [T, H, W, 3], RGB
    masks: Pixels  # [T, H, W], 0 or 1, never empty


@dataclass(frozen=True)
class Material:
    clips: list[Clip]
    silhouettes: Pixels  # [N, 128, 128], 0 or 1
    whole_silhouettes: Pixels  # those with no part hidden, which can serve as targets


def load_clip(folder: Path) -> Clip:
    """A folder holds video.mp4 and masks.npz, whose `labels` [T, H, W] mark the object as 1."""
    clip = open_clip(folder / "video.mp4", folder / "masks.npz")
    frames = np.stack([_shrunk(frame) for frame in clip.frames])
    regions = (objects.get(1, EMPTY_REGION) for objects in clip.masks.read())
    masks = np.stack([_shrunk(x.to_mask(clip.frames.shape).view(np.uint8)) for x in regions])
    present = masks.any(axis=(1, 2))
    if not present.any():
        raise InputError(f"no pixel of {folder / 'masks.npz'} is labelled 1")
    return Clip(folder.name, frames[present], masks[present])


def _shrunk(image: Pixels) -> Pixels:
    scale = _SHORT_SIDE / min(image.shape[:2])
    if scale >= 1:
        return image
    return np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))


def _silhouette(mask: Pixels) -> Pixels:
    x, y, width, height = cv2.boundingRect(mask)
    scale = 127 / max(width, height)
    left, top = 64 - scale * (x + width / 2), 64 - scale * (y + height / 2)
    matrix = np.array([[scale, 0, left], [0, scale, top]])
    return np.asarray(cv2.warpAffine(mask, matrix, (128, 128)))


def load_material(folder: Path, silhouettes: Path | None = None) -> Material:
    """Without a file of silhouettes, the clips' own masks serve."""
    clips = [load_clip(path.parent) for path in sorted(folder.glob("*/video.mp4"))]
    if not clips:
        raise InputError(f"{folder} has no clips: folders that hold video.mp4 and masks.npz")
    if silhouettes is None:
        shapes = np.stack([_silhouette(mask) for clip in clips for mask in clip.masks[::4]])
        return Material(clips, shapes, shapes)
    stored = np.load(silhouettes)
    shapes = np.unpackbits(stored["bits"], axis=-1)
    return Material(clips, shapes, shapes[stored["whole"]])
