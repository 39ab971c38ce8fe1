"""Decodes single and multi-page images in display orientation, at full bit depth."""

import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from runtime.errors import InputError
from runtime.pipeline.inputs import check_frame_size

_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, KeyError, struct.error)


@dataclass(frozen=True)
class Raster:
    """Decoded `pixels` in their stored type, with any `palette` and `alpha` [H, W].

    `lossy` is whether the file's compression is lossy.
    """

    pixels: NDArray[Any]  # [H, W] of gray levels or palette indices, or [H, W, 3]
    palette: NDArray[np.uint8] | None = None  # [256, 3]
    alpha: NDArray[np.uint8] | None = None
    lossy: bool = False

    @classmethod
    def from_rgba(cls, rgba: NDArray[Any], lossy: bool = False) -> "Raster":
        """Split `rgba` [H, W, 4], uint8 or uint16, into RGB pixels and 8-bit alpha."""
        alpha = rgba[..., 3] >> 8 * (rgba.itemsize - 1)
        return cls(rgba[..., :3], alpha=alpha.astype(np.uint8), lossy=lossy)


class ImageFile:
    """The image or stack at `path`: a multi-page TIFF, or an animated PNG or WebP.

    `count` is the number of pages. Raises `InputError` if the file is unreadable or too large.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _open_image(path) as image:
            self._pages = _list_pages(image)
        self.count = len(self._pages)

    def read(self, indices: Iterable[int]) -> Iterator[Raster]:
        """Decode the pages at `indices`."""
        with _open_image(self.path) as image:
            for index in indices:
                image.seek(self._pages[index])
                yield _decode_raster(image, self.path)


def read_image(path: Path) -> Raster:
    """Decode the image at `path`. Raises `InputError` if it is unreadable or has several pages."""
    with _open_image(path) as image:
        if (count := len(_list_pages(image))) > 1:
            raise InputError(
                f"{path} is a stack of {count} images: pass the file, not its directory"
            )
        return _decode_raster(image, path)


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    try:
        # check_frame_size is stricter. Restoring the filter would race between threads.
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has more pixels than the limit for a frame") from error
    except (*_PILLOW_ERRORS, av.FFmpegError) as error:
        os_message = isinstance(error, OSError) and error.filename and error.strerror
        cause = os_message or "it is truncated, damaged or in an unknown image format"
        raise InputError(f"cannot read {path}: {cause}") from error


def _list_pages(image: Image.Image) -> list[int]:
    """Return the page indices, without the thumbnails that cameras and scanners add."""
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format != "TIFF" or count == 1:
        return list(range(count))
    pages = [0]
    for page in range(1, count):
        image.seek(page)
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1:
            pages.append(page)
    image.seek(0)
    return pages


def _decode_raster(image: Image.Image, path: Path) -> Raster:
    check_frame_size(image.height, image.width)
    if _is_16_bit_color(image):
        return _decode_16_bit_color(image, path)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return Raster(np.asarray(image))
    alpha = None
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    if image.mode == "P":
        palette, colors = np.zeros((256, 3), np.uint8), image.getpalette() or []
        palette.flat[: len(colors)] = colors
        return Raster(np.asarray(image), palette, alpha)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return Raster(pixels, alpha=alpha, lossy=image.format in ("JPEG", "MPO"))


def _is_16_bit_color(image: Image.Image) -> bool:
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8)
    args = tiles[0][3] if (tiles := getattr(image, "tile", None)) else None
    if image.format == "PPM":
        return isinstance(args, tuple) and isinstance(args[-1], int) and args[-1] > 255
    return image.format == "PNG" and ";16" in str(args)


def _decode_16_bit_color(image: Image.Image, path: Path) -> Raster:
    """Decode with FFmpeg, because Pillow keeps only the upper 8 bits of each channel."""
    if getattr(image, "n_frames", 1) > 1:
        raise InputError(f"{path} is a stack in 16-bit color: save its pages as separate files")
    decoder: Any = av.CodecContext.create(str(image.format).lower(), "r")
    (frame,) = decoder.decode(av.Packet(path.read_bytes())) + decoder.decode(None)
    rgba = frame.to_ndarray(format="rgba64le")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    rgba = rgba.swapaxes(0, 1) if orientation > 4 else rgba
    rgba = rgba[::-1] if orientation in (3, 4, 7, 8) else rgba
    return Raster.from_rgba(rgba[:, ::-1] if orientation in (2, 3, 6, 7) else rgba)
