"""A lossy copy of masked photographs in one file, at about 7 kB each."""

import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
from PIL import Image

from runtime.errors import InputError
from training.light.photographs import OBJECT_SIDE, list_photograph_paths, read_photograph

_QUALITY = 45  # of the colors; the mask is lossless


def _encode_photograph(path: Path) -> bytes:
    photo = read_photograph(path)
    scale = min(1, OBJECT_SIDE / max(cv2.boundingRect(photo[..., 3].copy())[2:]))
    photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    photo[..., 3] = 255 * (photo[..., 3] > 127)
    # `exact` keeps the background, which is transparent.
    Image.fromarray(photo).save(file := io.BytesIO(), "WEBP", quality=_QUALITY, exact=True)
    return file.getvalue()


def pack_photographs(directory: Path, archive_path: Path) -> None:
    """Zip `directory`'s photographs to `archive_path`, reduced to the size that collages use.

    Raises `InputError` if there are none.
    """
    if not (paths := list_photograph_paths(directory)):
        raise InputError(f"{directory} has no masked photographs, <kind>/<name>.png")
    with zipfile.ZipFile(archive_path, "w") as archive, ThreadPoolExecutor() as pool:
        for path, content in zip(paths, pool.map(_encode_photograph, paths), strict=True):
            archive.writestr(f"{path.parent.name}/{path.stem}.webp", content)


def unpack_photographs(archive_path: Path, directory: Path) -> None:
    """Extract `archive_path`, from `pack_photographs`, into `directory`."""

    def convert_to_png(path: Path) -> None:
        Image.open(path).save(path.with_suffix(".png"), compress_level=0)
        path.unlink()

    with zipfile.ZipFile(archive_path) as archive, ThreadPoolExecutor() as pool:
        archive.extractall(directory)
        list(pool.map(convert_to_png, [*directory.glob("*/*.webp")]))
