"""Reads frames from a video, a multi-page image, an image directory or a single image."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.io.frames.bit_depth import IntensityRange
from runtime.io.frames.frame_order import infer_frame_order
from runtime.io.frames.images import ImageFile, Raster, read_image
from runtime.io.frames.video import VideoFile
from runtime.io.listing import IMAGE_SUFFIXES, list_files_by_stem

_DEFAULT_FRAME_RATE = Fraction(12)  # Frames per second of the overlay, for images, which have none.


def open_multi_frame_file(path: Path, required_count: int | None = None) -> ImageFile | VideoFile:
    """Open `path` as an image or a video, by suffix. See `VideoFile` for `required_count`."""
    is_image = path.suffix.lower() in IMAGE_SUFFIXES - {".gif"}
    return ImageFile(path) if is_image else VideoFile(path, required_count)


class Frames:
    """Iterates over the frames `start:stop:every` of `path` as RGB uint8 [H, W, 3], one at a time.

    `files` lists the images in order, for a dataset that has its own list. Raises `InputError` if
    the selection is invalid or empty, or a frame is unreadable or differs in size.

    `indices` and `stems` describe the selected frames, and `all_stems` every frame.
    `shape` is (H, W), and `rate` is in selected frames per second.
    """

    def __init__(
        self,
        path: Path,
        every: int = 1,
        start: int = 0,
        stop: int | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        if every < 1 or start < 0 or (stop is not None and stop <= start):
            raise InputError(
                f"expected 0 <= start < stop and every >= 1, got {start=}, {stop=}, {every=}"
            )
        if not path.exists():
            raise InputError(f"{path} does not exist")
        self.path, self.rate, self.pixel_aspect = path, _DEFAULT_FRAME_RATE, Fraction(1)
        self._files = list(files) or (_list_images(path) if path.is_dir() else [])
        self._read: Callable[[range], Iterator[Raster]] = partial(_read_files, self._files)
        frame_count = len(self._files)
        if not self._files:
            file = open_multi_frame_file(path, stop)
            self._read, frame_count = file.read, file.count
            if isinstance(file, VideoFile):
                self.rate, self.pixel_aspect = file.rate / every, file.pixel_aspect
            elif frame_count == 1:
                self._files = [path]
        self.all_stems = [x.stem for x in self._files] or [f"{n:05d}" for n in range(frame_count)]
        self.indices = range(frame_count)[start:stop:every]
        if not self.indices:
            raise InputError(
                f"{path} has {frame_count} frames: start must be below that, got {start}"
            )
        self.stems = [self.all_stems[index] for index in self.indices]
        height, width = next(self._read(range(1))).pixels.shape[:2]
        self.shape: tuple[int, int] = height, width

    @property
    def is_video(self) -> bool:
        """Whether the frames come from one multi-frame file, and so have no file names."""
        return not self._files

    @property
    def file_names(self) -> list[str]:
        """The file name of each selected frame; `<stem>.png` for a video."""
        if self.is_video:
            return [f"{stem}.png" for stem in self.stems]
        return [self._files[index].name for index in self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        for stem, raster in zip(self.stems, self._read(self.indices), strict=True):
            self.require_shape(raster.pixels.shape, f"frame {stem} of {self.path}")
            pixels = raster.pixels if raster.palette is None else raster.palette[raster.pixels]
            if pixels.dtype != np.uint8:
                pixels = self._intensity_range(pixels)
            yield pixels if pixels.ndim == 3 else np.stack([pixels] * 3, axis=-1)

    def require_shape(self, shape: tuple[int, ...], description: str) -> None:
        """Raise an `InputError` that names `description` unless `shape` starts with (H, W)."""
        if tuple(shape[:2]) == self.shape:
            return
        hint = ", so one is rotated by 90 degrees" if tuple(shape[1::-1]) == self.shape else ""
        if self.pixel_aspect != 1:
            hint = (
                f" before a player stretches its non-square pixels (aspect {self.pixel_aspect}): "
                "resize the masks to that"
            )
        raise InputError(
            f"{description} has size {shape[1]} x {shape[0]}, but the first frame has "
            f"{self.shape[1]} x {self.shape[0]}{hint}"
        )

    @cached_property
    def _intensity_range(self) -> IntensityRange:
        return IntensityRange.from_frames(
            x.pixels for x in self._read(self.indices) if x.pixels.dtype != np.uint8
        )


def _list_images(directory: Path) -> list[Path]:
    files = list_files_by_stem(directory, IMAGE_SUFFIXES)
    if not files:
        raise InputError(f"{directory} has no images")
    paths = list(files.values())
    return [paths[index] for index in infer_frame_order(list(files), directory)]


def _read_files(files: list[Path], indices: range) -> Iterator[Raster]:
    return (read_image(files[index]) for index in indices)
