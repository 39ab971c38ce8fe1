"""Writes test frames and masks in the formats that other tools produce."""

import json
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image
from pycocotools import mask as coco

DAVIS_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128, 128, 0, 128, 0, 128, 128]
DAVIS_PALETTE += [128] * 3 + [v for index in range(8, 255) for v in [index] * 3] + [224, 224, 192]


def to_palette_image(indices, palette=DAVIS_PALETTE):
    """Return `indices` [H, W] as a Pillow image with the flat RGB `palette`."""
    image = Image.fromarray(np.asarray(indices, np.uint8))
    image.putpalette(palette)
    return image


def save_images(directory, images, name="{:05d}.png", **options):
    """Save `images` in `directory`, and return it. `name` is a format string or a list of names."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, item in enumerate(images):
        image = Image.fromarray(item) if isinstance(item, np.ndarray) else item
        image.save(
            directory / (name.format(index) if isinstance(name, str) else name[index]), **options
        )
    return directory


def save_video(
    path,
    frames,
    codec="h264",
    pixels="yuv444p",
    times=None,
    rotation=None,
    source="rgb24",
    aspect=None,
    **options,
):
    """Encode `frames` at 10 fps from the pixel format `source` to `pixels`, and return `path`.

    `times` are timestamps in frames, `rotation` is (degrees, mirror), and `aspect` is the pixel
    aspect ratio.
    """
    with av.open(str(path.absolute()), "w", options=options) as container:
        stream = container.add_stream(codec, 10, {"crf": "12"} if codec == "h264" else {})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], pixels
        if aspect:
            encoder.sample_aspect_ratio = aspect
        if rotation:
            stream.set_display_rotation(*rotation)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), source)
            frame.pts, frame.time_base = times[index] if times else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def encode_rle(mask):
    """Return `mask` [H, W] as compressed COCO RLE, encoded by pycocotools."""
    encoded = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def save_windows_text(path, text):
    """Write `text` with a BOM, CRLF, blank lines and trailing spaces, and return `path`."""
    path.write_text("\n" + text.replace("\n", " \n\n") + "\n", encoding="utf-8-sig", newline="\r\n")
    return path


def save_stack(path, images, **options):
    """Save `images` as one multi-page file, and return `path`."""
    first, *rest = (Image.fromarray(x) if isinstance(x, np.ndarray) else x for x in images)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def save_16_bit_pngs(directory, images):
    """Save `images` with 2, 3 or 4 channels of 16 bits, which Pillow cannot, in `directory`."""

    def pack_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4, "big")
        )

    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        height, width, channels = image.shape
        header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
        chunks = pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", rows) + pack_chunk(b"IEND", b"")
        (directory / f"{index:05d}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return directory


def save_coco(path, names, rows, size=None, **extra_fields):
    """Write a COCO file for the images `names` of `size` (H, W), and return `path`.

    `rows` are pairs of an index into `names` and an annotation's fields.
    """
    dimensions = dict(zip(("height", "width"), size, strict=True)) if size else {}
    images = [{"id": n, "file_name": name, **dimensions} for n, name in enumerate(names, 1)]
    annotations = [{"image_id": t + 1, "category_id": 1, **fields} for t, fields in rows]
    path.write_text(json.dumps({"images": images, "annotations": annotations, **extra_fields}))
    return path
