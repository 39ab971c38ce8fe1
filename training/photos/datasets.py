"""Intact, single objects from public segmentation datasets, with their annotators' masks."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import cv2
import numpy as np
from PIL import Image
from scipy.io import loadmat

from runtime.errors import InputError
from training.photos.mask_filter import is_intact_object
from training.render.model import Array

_MAX_MARGIN = 0.4  # around the object, relative to its longer side; a collage uses no more
_VOC_UNLABELED = 255


def _read_labels(path: Path) -> Array:
    return np.asarray(Image.open(path))


def _split_border(foreground: Array, background: Array) -> Array:
    """Assign each pixel that is in neither mask to the nearer one, and return the foreground."""
    distances = [
        cv2.distanceTransform((~x).view(np.uint8), cv2.DIST_L2, 3) for x in (foreground, background)
    ]
    return np.asarray(distances[0] <= distances[1])


def _read_duts(path: Path) -> list[Array]:
    return [np.asarray(Image.open(path).convert("L")) > 127]


def _read_pets(path: Path) -> list[Array]:
    trimap = _read_labels(path)
    return [_split_border(trimap == 1, trimap == 2)]


def _read_clothing(path: Path) -> list[Array]:
    return [loadmat(path)["groundtruth"] > 0]


def _read_penn_fudan(path: Path) -> list[Array]:
    """Return the masks of pedestrians who touch no other, since contact may be occlusion."""
    labels, masks = _read_labels(path), []
    for label in np.unique(labels)[1:]:
        nearby = cv2.dilate((labels == label).view(np.uint8), np.ones((5, 5))) > 0
        if np.isin(labels[nearby], [0, label]).all():
            masks.append(labels == label)
    return masks


def _read_voc(path: Path) -> list[Array]:
    labels, masks = _read_labels(path), []
    annotation = ElementTree.parse(path.parents[1] / "Annotations" / f"{path.stem}.xml")
    for label, entry in enumerate(annotation.findall("object"), 1):
        flags = [entry.findtext(name) for name in ("truncated", "occluded", "difficult")]
        if "1" not in flags and (labels == label).any():
            masks.append(_split_border(labels == label, ~np.isin(labels, [label, _VOC_UNLABELED])))
    return masks


class Dataset(NamedTuple):
    """The file layout of a dataset, and the function that reads one file's object masks."""

    mask_pattern: str  # a glob, in the dataset's root directory
    image_template: str  # filled with a mask's stem
    read_masks: Callable[[Path], list[Array]]


DATASETS = {
    "duts": Dataset("DUTS-TR-Mask/*.png", "DUTS-TR-Image/{}.jpg", _read_duts),
    "voc": Dataset("SegmentationObject/*.png", "JPEGImages/{}.jpg", _read_voc),
    "pets": Dataset("annotations/trimaps/[!.]*.png", "images/{}.jpg", _read_pets),
    "clothing": Dataset("annotations/pixel-level/*.mat", "photos/{}.jpg", _read_clothing),
    "penn-fudan": Dataset("PedMasks/*.png", "PNGImages/{}.png", _read_penn_fudan),
}


def read_objects(name: str, root: Path) -> Iterator[tuple[str, Array]]:
    """Yield a name and an RGBA crop, uint8 [H, W, 4], for each unoccluded object of dataset `name`.

    Masks without an image are skipped. Raises `InputError` if `name` is unknown or `root` has no
    masks.
    """
    if name not in DATASETS:
        raise InputError(f"dataset must be one of {', '.join(DATASETS)}, got {name!r}")
    dataset = DATASETS[name]
    if not (paths := sorted(root.glob(dataset.mask_pattern))):
        raise InputError(f"{root} is not the root of {name}: it has no {dataset.mask_pattern}")
    for path in paths:
        stem = path.stem.removesuffix("_mask")
        if not (image_path := root / dataset.image_template.format(stem)).exists():
            continue
        for index, mask in enumerate(filter(is_intact_object, dataset.read_masks(path))):
            image = Image.open(image_path).convert("RGB").resize(mask.shape[::-1])
            x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
            margin = int(_MAX_MARGIN * max(width, height))
            rows = slice(max(0, y - margin), y + height + margin)
            columns = slice(max(0, x - margin), x + width + margin)
            yield (
                f"{stem}-{index}",
                np.dstack([np.asarray(image), mask * np.uint8(255)])[rows, columns],
            )
