"""Real images: panoramas, photographs, footage and cutouts of photographed objects."""

import hashlib
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from runtime.io.frames import Frames
from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.model import Array

_SEGMENT_FRAMES, _SEGMENTS_PER_VIDEO = 48, 10
_STAMP_TOPICS = r"/(animals|clothes|food|hobbies|household|plants|sports|vehicles|people)/"


def _limit_size(image: Array, max_side: int) -> Array:
    scale = min(1.0, max_side / max(image.shape[:2]))
    return np.asarray(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))


def _read_debian_attribution(package: Path, path: Path) -> tuple[str, str]:
    """Return the license and holders from the last debian/copyright stanza that matches `path`."""
    attribution = ("", "")
    for stanza in next(package.glob("usr/share/doc/*/copyright")).read_text().split("\n\n"):
        fields = dict(re.findall(r"^(\w+):(.*(?:\n[ \t].*)*)", stanza, re.MULTILINE))
        # A source package's directories can differ from those that it installs.
        names = [name.removeprefix("16.04/") for name in fields.get("Files", "").split()]
        if any(fnmatch(str(path), name if name == "*" else f"*/{name}") for name in names):
            attribution = (
                fields["License"].split("\n")[0].strip(),
                " ".join(fields["Copyright"].split()),
            )
    return attribution


def load_panoramas(download_directory: Path) -> Iterator[Asset]:
    """Yield tone-mapped RGB panoramas, fetching them into `download_directory` if needed."""
    seen_digests = set()
    for source in sources.PANORAMAS:
        for path in sorted(source.fetch(download_directory).rglob("*.hdr")):
            if (digest := hashlib.sha256(path.read_bytes()).digest()) in seen_digests:
                continue
            seen_digests.add(digest)
            radiance = np.asarray(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))[..., ::-1]
            radiance = radiance * 0.22 / np.exp(np.log(radiance.mean(axis=-1) + 1e-4).mean())
            image = (255 * (1 - np.exp(-radiance)) ** (1 / 1.9)).astype(np.uint8)
            name = path.stem
            family = name.split("_")[0]
            yield Asset(name, "panorama", image, source.origin, "CC0-1.0", "Poly Haven", family)


def load_photos(download_directory: Path) -> Iterator[Asset]:
    """Yield RGB photographs of up to 1024 pixels, fetching into `download_directory` if needed."""
    for source, pattern in sources.PHOTOS.items():
        package = source.fetch(download_directory)
        for path in sorted(package.rglob("*.jpg")):
            if re.search(pattern, str(path.relative_to(package))) and not path.is_symlink():
                name = path.parents[2].name if path.stem[0].isdigit() else path.stem
                image = _limit_size(np.asarray(Image.open(path).convert("RGB")), 1024)
                license_name, author = _read_debian_attribution(package, path)
                yield Asset(name, "photo", image, source.origin, license_name, author, name)


def load_footage(download_directory: Path) -> Iterator[Asset]:
    """Yield RGB video segments [48, H, W, 3], fetching into `download_directory` if needed."""
    directory = sources.FOOTAGE.fetch(download_directory)
    for path in sorted(directory.rglob("*.m[pk][4v]")):
        frames = (_limit_size(frame, 640) for frame in Frames(path))
        family = path.relative_to(directory).parts[0]
        for index in range(_SEGMENTS_PER_VIDEO):
            segment = list(islice(frames, 2 * _SEGMENT_FRAMES))[:_SEGMENT_FRAMES]
            if len(segment) == _SEGMENT_FRAMES:
                name, origin = f"{path.stem}-{index}", sources.FOOTAGE.origin
                yield Asset(
                    name, "footage", np.stack(segment), origin, "CC-BY-4.0", "Intel", family
                )


def load_cutouts(download_directory: Path) -> Iterator[Asset]:
    """Yield RGBA cutouts of objects, fetching them into `download_directory` if needed."""
    package = sources.STAMPS.fetch(download_directory)
    for path in sorted(package.rglob("*.png")):
        name = str(path.relative_to(package))
        if not re.search(_STAMP_TOPICS, name) or re.search("cartoon|mirror|flip", name):
            continue
        pixels = np.array(Image.open(path).convert("RGBA"))
        is_opaque = pixels[..., 3] > 127
        if is_opaque.sum() < 3000 or is_opaque.mean() > 0.97:
            continue
        # Texture filtering blends in pixels just outside the mask, so inpaint them from the object.
        colors = np.ascontiguousarray(pixels[..., :3])
        pixels[..., :3] = cv2.inpaint(colors, (~is_opaque).astype(np.uint8), 2, cv2.INPAINT_TELEA)
        x, y, width, height = cv2.boundingRect(is_opaque.astype(np.uint8))
        image = _limit_size(pixels[y : y + height, x : x + width], 320)
        image = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")
        image[:2, :, 3] = image[-2:, :, 3] = image[:, :2, 3] = image[:, -2:, 3] = 0
        license_name, author = _read_debian_attribution(package, path)
        family = re.split(r"[-_\d]", path.stem)[0] or path.stem
        name = f"{path.parent.name}-{path.stem}"
        yield Asset(name, "cutout", image, sources.STAMPS.origin, license_name, author, family)
