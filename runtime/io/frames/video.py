"""Decodes each stored frame of a video once, in display orientation."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.io.frames.images import Raster
from runtime.pipeline.inputs import check_frame_size

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's decoders drop WebM alpha.


class VideoFile:
    """The video at `path`, with its frame `count`, `rate` in fps and `pixel_aspect`."""

    def __init__(self, path: Path, required_count: int | None = None) -> None:
        """Decode the file once to count its frames, because header counts are unreliable.

        After `required_count` frames, packets are only counted, and corruption is ignored. Raises
        `InputError` if the file is unreadable, truncated, empty or too large.
        """
        self.path = path
        with self._open() as (container, stream):
            check_frame_size(stream.codec_context.height, stream.codec_context.width)
            rate = stream.average_rate or stream.guessed_rate or Fraction(24)
            aspect = stream.sample_aspect_ratio or Fraction(1)
            self.rate, self.pixel_aspect = (
                Fraction(x.numerator, x.denominator) for x in (rate, aspect)
            )
            self._lossy = stream.codec_context.codec.lossy
            self.count = self._count_frames(container, stream, required_count)
        if not self.count:
            raise InputError(f"{path} has no frames")

    def read(self, indices: range, as_masks: bool = False) -> Iterator[Raster]:
        """Decode the frames at `indices`. With `as_masks`, keep the alpha channel."""
        with self._open() as (container, stream):
            decoder: Any = stream.codec_context
            decoder.thread_type = "AUTO"
            has_alpha = {key.lower(): x for key, x in stream.metadata.items()}.get("alpha_mode")
            if as_masks and has_alpha == "1" and decoder.name in _ALPHA_DECODERS:
                decoder = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
            frames = (x for packet in container.demux(stream) for x in decoder.decode(packet))
            for frame in islice(frames, indices.start, indices[-1] + 1, indices.step):
                yield self._to_raster(frame, as_masks)

    def _to_raster(self, frame: av.VideoFrame, as_masks: bool) -> Raster:
        layout = frame.format
        bits = layout.components[0].bits
        is_yuv = not (layout.is_rgb or layout.has_palette) and len(layout.components) > 2
        # 10- and 12-bit YUV has a known white level. Other such formats may be raw sensor counts.
        is_high_bit_depth = bits > (12 if is_yuv else 8) and not (as_masks and self._lossy)
        if is_high_bit_depth and len(layout.components) == 1 and bits <= 16:
            plane = frame.planes[0]
            counts = np.frombuffer(bytes(plane), ">u2" if layout.is_big_endian else "<u2")
            return Raster(_reorient(counts.reshape(frame.height, -1)[:, : frame.width], frame))
        if as_masks and (layout.has_palette or any(part.is_alpha for part in layout.components)):
            rgba = frame.to_ndarray(format="rgba64le" if is_high_bit_depth else "rgba")
            return Raster.from_rgba(_reorient(rgba, frame), self._lossy)
        target = "rgb48le" if is_high_bit_depth else "gray" if layout.name == "gray" else "rgb24"
        return Raster(_reorient(frame.to_ndarray(format=target), frame), lossy=self._lossy)

    def _count_frames(
        self, container: InputContainer, stream: VideoStream, required_count: int | None
    ) -> int:
        stream.codec_context.options = {"skip_loop_filter": "all"}  # The pixels are discarded.
        count, packet_count, displayed_count, end_time = 0, 0, 0, 0.0
        packets = container.demux(stream)
        for packet in packets:
            packet_count += packet.size > 0
            displayed_count += packet.size > 0 and not packet.is_discard
            if packet.is_corrupt:
                raise InputError(f"{self.path} is truncated or damaged near frame {count}")
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise InputError(f"{self.path} is damaged at frame {count}")
                count += 1
                duration = float(frame.duration * (frame.time_base or 0))
                end_time = max(end_time, (frame.time or 0) + duration)
                if count == required_count:
                    displayed_count += sum(x.size > 0 and not x.is_discard for x in packets)
                    return max(count, displayed_count)
        if count and (mismatch := _describe_truncation(container, stream, packet_count, end_time)):
            raise InputError(f"{self.path} is truncated: it has {count} frames, {mismatch}")
        return count

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        try:
            # An absolute path is never parsed as a URL. The whitelist blocks remote playlists.
            options = {"protocol_whitelist": "file"}
            with av.open(str(self.path.absolute()), options=options) as container:
                if not container.streams.video:
                    raise InputError(f"{self.path} has no video stream")
                if not (stream := container.streams.video[0]).codec_context:
                    raise InputError(f"{self.path} has an unknown codec: convert it to H.264")
                yield container, stream
        except av.FFmpegError as error:
            raise InputError(
                f"cannot read {self.path}: it is truncated, damaged or not a video "
                f"({error.strerror})"
            ) from error


def _describe_truncation(
    container: InputContainer, stream: VideoStream, packet_count: int, end_time: float
) -> str | None:
    """Compare the decoded duration with the header's: truncated files often decode cleanly."""
    duration = None
    if stream.duration and stream.time_base:
        duration = float((stream.duration + (stream.start_time or 0)) * stream.time_base)
    elif tag := stream.metadata.get("DURATION"):
        hours, minutes, seconds = map(float, tag.split(":"))
        duration = 3600 * hours + 60 * minutes + seconds
    elif container.duration and len(container.streams) == 1:
        duration = container.duration / av.time_base
    if duration is None or packet_count >= stream.frames > 0:
        return None
    frame_time = duration / stream.frames if stream.frames else end_time / max(packet_count, 1)
    if duration - end_time > (0.5 if stream.frames else 2) * frame_time:
        return f"which end after {end_time:.2f} s of the {duration:.2f} s that its header states"
    return None


def _reorient(pixels: NDArray[Any], frame: av.VideoFrame) -> NDArray[Any]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The matrix maps stored (x, y) to (a x + c y, b x + d y), which includes reflections.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
