"""Writes overlay.mp4: each object's occluded part is filled, and its amodal mask outlined."""

import colorsys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from runtime.io.regions import Region, Shape
from runtime.io.writers.records import ObjectRecord, SourceInfo, WriteFrame

_MAX_SIDE_PIXELS = 1920
_OUTLINE_ALPHA, _VISIBLE_ALPHA, _HIDDEN_ALPHA = 128, 19, 70  # Opacity, out of 128.


@contextmanager
def write_overlay(path: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Yield a function that draws the next frame of `source` and appends it to the video `path`."""
    # Results lag the input by dozens of frames, so the frames are decoded again, not buffered.
    frames, frame_iterator = source.frames, iter(source.frames)
    with closing(OverlayWriter(path, frames.shape, frames.rate, frames.pixel_aspect)) as video:
        yield lambda frame: video.write_frame(draw_overlay(next(frame_iterator), frame.objects))


def draw_overlay(frame: NDArray[np.uint8], records: Iterable[ObjectRecord]) -> NDArray[np.uint8]:
    """Return a copy of the RGB `frame` [H, W, 3] with the masks of `records` drawn on it."""
    image = frame.copy()
    line_width = max(1, round(max(frame.shape) / 500))
    for record in records:
        region = record.region
        if not region.mask.size:
            continue
        size, corner = region.mask.shape, (region.x, region.y)
        outline = _extract_outline(record.amodal, line_width).to_mask(size, *corner)
        alpha = np.uint8(_HIDDEN_ALPHA) * region.mask
        alpha -= np.uint8(_HIDDEN_ALPHA - _VISIBLE_ALPHA) * (
            record.visible.to_mask(size, *corner) & region.mask
        )
        np.maximum(alpha, np.uint8(_OUTLINE_ALPHA) * outline, out=alpha)
        _blend_color(image[region.slices], record.object_id, alpha)
    return image


def _extract_outline(region: Region, line_width: int) -> Region:
    padded, step = np.pad(region.mask, line_width), 2 * line_width
    rows, columns = padded[:, line_width:-line_width], padded[line_width:-line_width]
    inner = rows[step:] & rows[:-step] & columns[:, step:] & columns[:, :-step]
    return region._replace(mask=region.mask & ~inner)


def _blend_color(pixels: NDArray[np.uint8], object_id: int, alpha: NDArray[np.uint8]) -> None:
    color = colorsys.hsv_to_rgb((0.25 + object_id * 0.618) % 1, 0.85, 1)
    for channel, intensity in enumerate(color):  # NumPy is slow along an axis of 3
        plane = pixels[..., channel].astype(np.int16)
        change = round(255 * intensity) - plane
        change *= alpha
        change >>= 7
        plane += change
        pixels[..., channel] = plane


class OverlayWriter:
    """Encodes frames of `shape` (H, W) to the H.264 file `path`, at `rate` frames per second.

    The longer side is limited to 1920 pixels. `pixel_aspect` is a pixel's width over its height.
    """

    def __init__(
        self, path: Path, shape: Shape, rate: Fraction, pixel_aspect: Fraction = Fraction(1)
    ) -> None:
        self._container = av.open(str(path.absolute()), "w", format="mp4")
        self._stream = self._container.add_stream("h264", rate.limit_denominator(1001))
        # yuv420p, which every player supports, requires an even width and height.
        scale = min(1, _MAX_SIDE_PIXELS / max(shape))
        encoder = self._stream.codec_context
        encoder.height, encoder.width = (2 * int(-(-side * scale // 2)) for side in shape)
        encoder.pix_fmt = "yuv420p"
        encoder.sample_aspect_ratio = pixel_aspect
        encoder.options = {"crf": "20", "preset": "veryfast"}

    def write_frame(self, image: NDArray[np.uint8]) -> None:
        """Encode the RGB `image` [H, W, 3]."""
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))

    def close(self) -> None:
        """Flush the encoder and close the file."""
        with self._container:
            self._container.mux(self._stream.encode())
