"""Frames paired with visible masks: the input of the commands, the evaluation and the API."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.choices import MaskKind
from runtime.errors import InputError
from runtime.io.frames import Frames
from runtime.io.masks.reader import Masks, open_masks
from runtime.io.regions import stack_masks, to_engine_masks


@dataclass(frozen=True)
class Clip:
    """`frames` and their visible `masks`.

    Iterates over the (frame, visible) pairs that `Engine.segment_iter` and streams accept.
    """

    frames: Frames
    masks: Masks

    def __len__(self) -> int:
        return len(self.frames)

    def __iter__(self) -> Iterator[tuple[NDArray[np.uint8], Any]]:
        for frame, regions in zip(self.frames, self.masks.read(), strict=True):
            yield frame, to_engine_masks(regions, self.frames.shape)

    def arrays(self) -> tuple[NDArray[np.uint8], dict[int, NDArray[np.bool_]]]:
        """Load the clip as `Engine.segment` accepts it.

        Returns RGB frames, uint8 [T, H, W, 3], and {object id: bool [T, H, W]}. Raises `InputError`
        if a file cannot be decoded.
        """
        regions = list(self.masks.read())
        masks = {
            object_id: stack_masks(regions, object_id, self.frames.shape)
            for object_id in self.masks.ids
        }
        return np.stack(list(self.frames)), masks


@dataclass(frozen=True)
class ReadOptions:
    """The options of `open_clip`. The field names are stored in tracks.json."""

    every: int = 1
    start: int = 0
    stop: int | None = None
    mask_kind: MaskKind = MaskKind.AUTO
    first_frame: int | None = None

    def read_frames(self, path: Path) -> Frames:
        """Open the selected frames of `path`. Raises `InputError` for invalid input."""
        return Frames(path, self.every, self.start, self.stop)

    def read_masks(self, path: Path, frames: Frames) -> Masks:
        """Open the masks at `path` for `frames`. Raises `InputError` for invalid input."""
        return open_masks(path, frames, self.mask_kind, self.first_frame)

    def read_clip(self, frames_path: Path, masks_path: Path) -> Clip:
        """Open `frames_path` and `masks_path` as a clip. Raises `InputError` for invalid input."""
        frames = self.read_frames(frames_path)
        return Clip(frames, self.read_masks(masks_path, frames))


def open_clip(
    frames: str | PathLike[str],
    masks: str | PathLike[str],
    *,
    every: int = 1,
    start: int = 0,
    stop: int | None = None,
    mask_kind: str = "auto",
    first_frame: int | None = None,
) -> Clip:
    """Open the paths `frames` and `masks` as `occjepa segment` does (docs/formats.md).

    The clip has the frames `start:stop:every`, counted from 0. `mask_kind` says how to decode mask
    images, and `first_frame` is the number that the masks give the first frame. Raises `InputError`
    if a file is unreadable, the mask kind is ambiguous, or the masks do not match the frames.
    """
    if mask_kind not in (kinds := [kind.value for kind in MaskKind]):
        raise InputError(f"mask_kind must be one of {', '.join(kinds)}, not {mask_kind!r}")
    options = ReadOptions(every, start, stop, MaskKind(mask_kind), first_frame)
    return options.read_clip(Path(frames), Path(masks))
