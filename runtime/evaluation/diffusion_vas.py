"""Diffusion-VAS's SAIL-VOS and TAO-Amodal annotation files, prediction formats and metrics."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from runtime.engine import Engine
from runtime.errors import InputError
from runtime.evaluation.scores import Mask, mean_percent
from runtime.io.annotations import rle
from runtime.io.annotations.coco_json import load_json
from runtime.io.frames import Frames
from runtime.io.regions import Region, Shape
from runtime.options import Recrop

_SAIL_SHAPE = (256, 512)  # The only shape that the official scorer accepts.
_EPSILON = 1e-6
_SAIL_LISTS = ("image_ids", "image_file_names", "visible_mask", "segmentation")
_TAO_LISTS = ("file_names", "rles", "amodal_bboxes")


def open_diffusion_vas(path: Path, images: Path, abs2rel: Path | None) -> "SailVos | TaoAmodal":
    """Open the SAIL-VOS or TAO-Amodal file `path`, whose file names are relative to `images`.

    TAO-Amodal also needs `abs2rel`, the JSON of first track ids. Raises `InputError` if a file is
    missing or malformed.
    """
    sequences = load_json(path)
    if not isinstance(sequences, list) or not sequences or not isinstance(sequences[0], dict):
        raise InputError(f"{path} is not a Diffusion-VAS annotation file: a list of sequences")
    if "amodal_bboxes" not in sequences[0]:
        _require_fields(sequences, path, ("obj_id",), _SAIL_LISTS)
        return SailVos(sequences, images)
    _require_fields(sequences, path, ("video_id", "track_id", "height", "width"), _TAO_LISTS)
    if abs2rel is None:
        raise InputError("TAO-Amodal requires --abs2rel, the JSON of each video's first track id")
    first_track_ids = load_json(abs2rel)
    for sequence in sequences:
        video = str(sequence["video_id"])
        if not isinstance(first_track_ids, dict) or not isinstance(first_track_ids.get(video), int):
            raise InputError(f"{abs2rel} has no first track id for video {video}")
        if not all(_is_box(box) for box in sequence["amodal_bboxes"]):
            raise InputError(f"a box of video {video} in {path} is not four numbers")
    return TaoAmodal(first_track_ids, sequences, images)


def _is_box(box: Any) -> bool:
    return isinstance(box, list) and len(box) == 4 and all(isinstance(x, int | float) for x in box)


def _require_fields(
    sequences: list[Any], path: Path, number_keys: Iterable[str], list_keys: Iterable[str]
) -> None:
    types = dict.fromkeys(number_keys, (int, "number")) | dict.fromkeys(list_keys, (list, "list"))
    for index, sequence in enumerate(sequences):
        for key, (expected_type, type_name) in types.items():
            if not isinstance(sequence, dict) or not isinstance(sequence.get(key), expected_type):
                raise InputError(f"sequence {index} of {path} has no {type_name} named '{key}'")
        if len({len(sequence[key]) or -n for n, key in enumerate(list_keys)}) > 1:
            raise InputError(
                f"the lists of sequence {index} of {path} are empty or differ in length"
            )


def _open_frames(images: Path, names: Iterable[Any]) -> Frames:
    return Frames(images, files=[images / str(name) for name in names])


def _decode_masks(segmentations: Iterable[Any], shape: Shape) -> Mask:
    return np.stack([rle.decode(x, shape).to_mask(shape) for x in segmentations])


def _resize(mask: Mask, shape: tuple[int, ...]) -> Mask:
    return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_LINEAR) > 0


def _erode(mask: Mask) -> Mask:
    return cv2.erode(mask.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0


def _compute_iou(a: Mask, b: Mask) -> float:
    return int((a & b).sum()) / (int((a | b).sum()) + _EPSILON)


@dataclass
class SailVos:
    """A `Benchmark` over the SAIL-VOS sequences `items`, with frames under `images`."""

    items: list[Any] = field(default_factory=list)
    images: Path = Path()
    predictions: dict[str, Any] = field(default_factory=dict)
    _amodal_ious: list[float] = field(default_factory=list)
    _hidden_ious: list[float] = field(default_factory=list)  # of frames with a hidden part

    def evaluate_item(self, engine: Engine, item: Any, recrop: Recrop) -> None:
        """Run `engine` with `recrop` on the sequence `item`, and accumulate masks and scores."""
        frames = _open_frames(self.images, item["image_file_names"])
        visible, truth = (
            _decode_masks(item[x], frames.shape) for x in ("visible_mask", "segmentation")
        )
        track = engine.segment(np.stack(list(frames)), visible, recrop)[1]
        for image_id, mask, visible_mask, true_mask in zip(
            item["image_ids"], track.masks, visible, truth, strict=True
        ):
            resized_mask = _resize(np.asarray(mask), _SAIL_SHAPE)
            self.predictions[str((image_id, item["obj_id"]))] = {
                "diffvas_res_rle": rle.encode(Region(0, 0, resized_mask), _SAIL_SHAPE)
            }
            self.score_frame(resized_mask, visible_mask, true_mask)

    def score_frame(self, resized_mask: Mask, visible: Mask, truth: Mask) -> None:
        """Accumulate the IoUs of `resized_mask` [256, 512], given `visible` and `truth` [H, W]."""
        mask, hidden = _resize(resized_mask, truth.shape) | visible, _erode(truth & ~visible)
        self._amodal_ious.append(_compute_iou(mask, truth))
        if hidden.any():
            self._hidden_ious.append(_compute_iou(_erode(mask & ~visible), hidden))

    def summarize(self) -> dict[str, float]:
        """Return the official `mIoU` and `mIoU_occ`, and `mIoU_occ_fixed`, which counts misses.

        All are in percent.
        """
        without_misses = [x for x in self._hidden_ious if x >= _EPSILON]
        return {
            "mIoU": mean_percent(self._amodal_ious),
            "mIoU_occ": mean_percent(without_misses),
            "mIoU_occ_fixed": mean_percent(self._hidden_ious),
        }


@dataclass
class TaoAmodal:
    """A `Benchmark` over the TAO-Amodal tracks `items`, with frames under `images`."""

    first_track_ids: dict[str, int]  # From abs2rel: each video's lowest track id.
    items: list[Any] = field(default_factory=list)
    images: Path = Path()
    predictions: dict[str, Any] = field(default_factory=dict)
    _box_ious: list[float] = field(default_factory=list)

    def evaluate_item(self, engine: Engine, item: Any, recrop: Recrop) -> None:
        """Run `engine` with `recrop` on the track `item`, and accumulate boxes and scores."""
        frames, video = _open_frames(self.images, item["file_names"]), item["video_id"]
        size = [item["height"], item["width"]]
        visible = _decode_masks(({"size": size, "counts": x} for x in item["rles"]), frames.shape)
        track = engine.segment(np.stack(list(frames)), visible, recrop)[1]
        track_number = item["track_id"] - self.first_track_ids[str(video)] + 1
        boxes = np.nan_to_num(np.asarray(track.boxes)).tolist()
        for name, (x0, y0, x1, y1), true_box in zip(
            item["file_names"], boxes, item["amodal_bboxes"], strict=True
        ):
            box = [x0, y0, x1 - x0, y1 - y0]
            key = video, PurePosixPath(name).name, str(track_number)
            self.predictions[str(key)] = {"diffvas_res_bbox": box}
            self.score_frame(box, true_box)

    def score_frame(self, box: list[float], truth: list[float]) -> None:
        """Accumulate the IoU of `box` and `truth`, each x, y, width and height in pixels."""
        (corner, size), (true_corner, true_size) = np.reshape([box, truth], (2, 2, 2))
        sides = np.minimum(corner + size, true_corner + true_size) - np.maximum(corner, true_corner)
        intersection = sides.clip(min=0).prod()
        self._box_ious.append(
            intersection / max(size.prod() + true_size.prod() - intersection, _EPSILON)
        )

    def summarize(self) -> dict[str, float]:
        """Return the percentage of boxes with an IoU above 0.25, 0.5 and 0.75."""
        return {f"AP{n}": mean_percent([x > n / 100 for x in self._box_ious]) for n in (25, 50, 75)}
