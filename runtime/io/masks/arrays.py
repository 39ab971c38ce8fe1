"""Reads masks from .npy and .npz files one frame at a time, without unpickling."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from runtime.errors import InputError
from runtime.io.frames.images import Raster
from runtime.pipeline.inputs import check_frame_size

_MASK_ARRAY_NAMES = ("visible", "masks", "labels", "mask")


class ArrayFile:
    """A mask array [T, H, W] or [H, W] in `path`, or in its .npz `member`.

    Extra axes of length 1 are ignored. `count` is T, and `shape` is (H, W). Raises `InputError` for
    another shape, a non-numeric dtype or an unreadable file.
    """

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self._member = path, member
        with self._open() as (_, shape, _, dtype):
            axes = list(shape)
            if len(axes) > 2 and axes[-1] == 1:
                axes.pop()
            is_single_sequence = len(axes) >= 2 and sum(size != 1 for size in axes[:-2]) <= 1
            if not is_single_sequence or dtype.kind not in "biuf" or 0 in axes:
                raise InputError(
                    f"{path} holds {dtype} {list(shape)}, not masks [T, H, W]. For several "
                    "objects, save an id map, or an .npz with an array named by each id"
                )
            self.count, self.shape = prod(axes[:-2]), (axes[-2], axes[-1])
            check_frame_size(*self.shape)

    def read(self, indices: range) -> Iterator[Raster]:
        """Read the masks [H, W] at `indices`."""
        with self._open() as (file, shape, column_major, dtype):
            if column_major:
                array = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from (Raster(array.reshape(-1, *self.shape)[index]) for index in indices)
                return
            start, size = file.tell(), prod(self.shape) * dtype.itemsize
            for index in indices:
                file.seek(start + index * size)
                yield Raster(np.frombuffer(file.read(size), dtype).reshape(self.shape))

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        with _translate_errors(self.path), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self._member is not None:
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(f"{self._member}.npy"))
            is_version_1 = npy.read_magic(file) == (1, 0)
            header = (
                npy.read_array_header_1_0(file) if is_version_1 else npy.read_array_header_2_0(file)
            )
            yield file, *header


def open_arrays(path: Path) -> ArrayFile | dict[int, ArrayFile]:
    """Open the mask array in `path`, or {object id: array} if an .npz names its arrays by id.

    Raises `InputError` if the file is unreadable or the choice of array is ambiguous.
    """
    if path.suffix.lower() == ".npy":
        return ArrayFile(path)
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    if names and all(name.isdecimal() for name in names):
        if len(set(map(int, names))) < len(names):
            raise InputError(f"two arrays in {path} are named by the same id")
        return {int(name): ArrayFile(path, name) for name in names}
    candidates = [name for name in names if name in _MASK_ARRAY_NAMES or len(names) == 1]
    if len(candidates) != 1:
        raise InputError(
            f"{path} has the arrays {', '.join(names)}: name exactly one of them 'masks', "
            "or name each by its object's id"
        )
    return ArrayFile(path, candidates[0])


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: it is truncated, or not a NumPy file") from error
