"""Normalizes a decoded mask of any format to one plane of integers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.io.frames.images import Raster
from runtime.io.masks.value_range import ValueConverter, is_nonnegative_integer
from runtime.runs import IntArray

GRAY_STEP = 0x010101  # The packed color of gray level 1.
WHITE = 255 * GRAY_STEP

RasterFactory: TypeAlias = Callable[[], Iterator[Raster]]


@dataclass(frozen=True)
class MaskImage:
    """One mask's `values`, which are packed colors if `is_color`, and its `alpha` [H, W]."""

    values: IntArray  # [H, W]: gray levels, palette indices, or colors packed as 0xRRGGBB
    is_color: bool = False
    palette: IntArray | None = None  # [256], packed
    alpha: NDArray[np.uint8] | None = None
    lossy: bool = False
    is_unit_range: bool = False  # Whether floats in [0, 1] were scaled to [0, 255].

    def to_colors(self, values: IntArray) -> list[int]:
        """Return the packed colors of `values` [N]. Values over 8 bits count as gray levels."""
        if self.palette is not None:
            return list(self.palette[values].tolist())
        return [value * (1 if self.is_color else GRAY_STEP) for value in values.tolist()]

    def to_levels(self) -> IntArray:
        """Return each pixel's gray level or brightest channel, [H, W]."""
        if self.palette is not None:
            return get_max_channel(self.palette).astype(np.uint8)[self.values]
        return get_max_channel(self.values) if self.is_color else self.values

    def apply_alpha(self) -> "MaskImage":
        """Return the image with transparent pixels set to 0, and opaque black raised to 1."""
        if self.alpha is None:
            return self
        # A constant alpha carries no information, unless the image is blank and transparent.
        if np.ptp(self.alpha) == 0 and (self.alpha.any() or np.ptp(self.values)):
            return self
        values = self.values if self.palette is None else self.palette[self.values]
        values = np.maximum(values, 1) * (self.alpha > self.alpha.max() // 2)
        is_color = self.is_color or self.palette is not None
        return replace(self, values=values, is_color=is_color, palette=None)


def unpack_channels(colors: IntArray) -> IntArray:
    """Return the red, green and blue of packed `colors`, stacked on a new first axis."""
    return np.stack([colors >> 16, colors >> 8 & 255, colors & 255])


def get_max_channel(colors: IntArray) -> IntArray:
    """Return the largest channel of each of the packed `colors`."""
    return np.asarray(np.maximum(np.maximum(colors >> 16, colors >> 8 & 255), colors & 255))


def make_image_factory(rasters: RasterFactory, source: Path) -> Callable[[], Iterator[MaskImage]]:
    """Return a function that iterates over `rasters()` as mask images.

    Float and negative values cost one extra pass, to infer their meaning. Iteration raises an
    `InputError` that names `source` for values that cannot be converted.
    """
    converters: list[ValueConverter] = []

    def convert(raster: Raster) -> MaskImage:
        if raster.pixels.ndim == 3:
            return _convert_rgb(raster, source)
        if not is_nonnegative_integer(raster.pixels):
            if not converters:
                converters.append(ValueConverter.from_arrays((x.pixels for x in rasters()), source))
            return MaskImage(
                converters[0](raster.pixels), is_unit_range=converters[0].is_unit_range
            )
        palette = None if raster.palette is None else _pack_rgb(raster.palette)
        if palette is not None and (palette == np.arange(256) * GRAY_STEP).all():
            palette = None
        values = raster.pixels.astype(np.uint8) if raster.pixels.dtype == bool else raster.pixels
        return MaskImage(values, False, palette, raster.alpha, raster.lossy)

    return lambda: map(convert, rasters())


def _convert_rgb(raster: Raster, source: Path) -> MaskImage:
    rgb = raster.pixels
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return MaskImage(np.ascontiguousarray(red), alpha=raster.alpha, lossy=raster.lossy)
    if rgb.dtype != np.uint8:
        if len(planes := [plane for plane in (red, green, blue) if plane.any()]) == 1:
            return MaskImage(planes[0], alpha=raster.alpha)
        if (raster.alpha is None or raster.alpha.min() == 255) and (rgb % 257).any():
            raise InputError(f"{source} has colors of 16 bits: save ids as 16-bit grayscale")
        rgb = rgb >> 8
    return MaskImage(_pack_rgb(rgb), True, alpha=raster.alpha, lossy=raster.lossy)


def _pack_rgb(rgb: NDArray[Any]) -> IntArray:
    packed = rgb[..., 0].astype(np.int32)
    for channel in (1, 2):
        packed <<= 8
        packed |= rgb[..., channel]
    return packed
