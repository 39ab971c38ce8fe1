"""Writes masks/<id>/<stem>.png.

Only the rows that an object covers are compressed; the others use cached deflate blocks. No library
offers this, and it is several times faster than Pillow.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from runtime.io.regions import Region, Shape
from runtime.io.stored_run import get_mask_path
from runtime.io.writers.records import OutputFrame, SourceInfo, WriteFrame

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"
_ADLER_MODULUS = 65521


@contextmanager
def write_masks(directory: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Create `directory`, and yield a function that writes a PNG per object of a `source` frame."""

    def write_frame(frame: OutputFrame) -> None:
        for record in frame.objects:
            path = directory.parent / get_mask_path(
                record.object_id, source.frames.stems[frame.frame_index]
            )
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(encode(record.region, record.shape))

    directory.mkdir()
    yield write_frame


def encode(region: Region, shape: Shape) -> bytes:
    """Return an 8-bit grayscale PNG of `shape` (H, W) that is 255 in `region` and 0 elsewhere.

    The region must be inside the frame.
    """
    height, width = shape
    band = np.zeros((len(region.mask), 1 + width), np.uint8)  # Byte 0 is the filter type: none.
    np.multiply(region.mask, np.uint8(255), out=band[:, 1:][:, region.slices[1]])
    above, below = region.y * (1 + width), (height - region.y - len(band)) * (1 + width)
    checksum = _extend_adler32(zlib.adler32(band.data, _extend_adler32(1, above)), below)
    blocks = *_get_zero_blocks(above), _deflate(band.data), *_get_zero_blocks(below)
    pixels = b"".join([_ZLIB_HEADER, *blocks, _LAST_BLOCK, struct.pack(">I", checksum)])
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (
        _SIGNATURE
        + _pack_chunk(b"IHDR", header)
        + _pack_chunk(b"IDAT", pixels)
        + _pack_chunk(b"IEND", b"")
    )


def _deflate(data: bytes | memoryview) -> bytes:
    """Return byte-aligned blocks without references to earlier data, which can be concatenated."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH)


def _get_zero_blocks(count: int) -> list[bytes]:
    return [_deflate_zeros(bit) for bit in range(count.bit_length()) if count >> bit & 1]


@lru_cache
def _deflate_zeros(bit: int) -> bytes:
    return _deflate(bytes(1 << bit))


def _extend_adler32(checksum: int, count: int) -> int:
    """Append `count` zero bytes to `checksum`: each adds the unchanged lower sum to the upper."""
    upper, lower = divmod(checksum, 1 << 16)
    return (upper + count * lower) % _ADLER_MODULUS << 16 | lower


def _pack_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
