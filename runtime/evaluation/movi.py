"""The paper's protocols for MOVi-B and MOVi-D (EoRaS's release) and for Kubric (TACO's)."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from runtime.choices import MaskKind
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.evaluation.scenes import ObjectClip
from runtime.evaluation.scores import Mask, mean_percent
from runtime.io.annotations.coco_json import load_json
from runtime.io.frames import Frames
from runtime.io.listing import list_subdirectories
from runtime.io.masks.reader import open_mask_files
from runtime.io.regions import Regions, extract_regions, stack_masks
from runtime.options import Recrop

# Reads one video, and yields each object's clip with the indices of its scored frames.
VideoReader: TypeAlias = Callable[[], Iterator[tuple[ObjectClip, list[int]]]]

_KUBRIC_FRAMES = 24
_KUBRIC_SIZE = (256, 256)


def single_precision_iou(a: Mask, b: Mask) -> float:
    """Return the IoU of the bool masks `a` and `b` in float32, as the protocols do.

    It is 0 for two empty masks, and can be exactly 1 only for 32 pixels or more.
    """
    intersection, union = np.float32(np.count_nonzero(a & b)), np.float32(np.count_nonzero(a | b))
    return float(intersection / (union + np.float32(1e-6)))


def compute_crop_mask(visible: Mask) -> Mask:
    """Return EoRaS's crop as bool [H, W]: the box of `visible` doubled, plus a row and column."""
    crop_mask = np.zeros_like(visible)
    for region in extract_regions(visible).values():
        height, width = region.mask.shape
        y, x = region.y + height // 2, region.x + width // 2
        crop_mask[max(y - height, 0) : y + height + 1, max(x - width, 0) : x + width + 1] = True
    return crop_mask


@dataclass
class RenderedBenchmark:
    """A `Benchmark` over MOVi or Kubric `items`. With `cropped`, pixels outside the crop are 0."""

    items: list[VideoReader]
    cropped: bool = False
    predictions: dict[str, Any] = field(default_factory=dict)
    _amodal_ious: list[float] = field(default_factory=list)
    _hidden_ious: list[float] = field(default_factory=list)

    def evaluate_item(self, engine: Engine, item: VideoReader, recrop: Recrop) -> None:
        """Run `engine` with `recrop` on each object of the video `item`, and accumulate scores."""
        for scene, scored_frames in item():
            frames, crop_mask = scene.frames, np.ones((), bool)
            if self.cropped:
                crop_mask = np.stack([compute_crop_mask(mask) for mask in scene.visible])
                frames, recrop = frames * crop_mask[..., None], recrop or False
            masks = np.asarray(engine.segment(frames, scene.visible, recrop)[1].masks) & crop_mask
            for index in scored_frames:
                self.score_frame(masks[index], scene.visible[index], scene.amodal[index])

    def score_frame(self, mask: Mask, visible: Mask, truth: Mask) -> None:
        """Accumulate the IoUs of one frame's `mask`, `visible` and `truth`, each bool [H, W]."""
        self._amodal_ious.append(single_precision_iou(mask | visible, truth))
        # The protocol drops a hidden IoU of 1, and counts a frame with no hidden part as 0.
        if (hidden_iou := single_precision_iou(mask & ~visible, truth & ~visible)) != 1:
            self._hidden_ious.append(hidden_iou)

    def summarize(self) -> dict[str, float]:
        """Return `mIoU` and `mIoU_occ` in percent."""
        return {
            "mIoU": mean_percent(self._amodal_ious),
            "mIoU_occ": mean_percent(self._hidden_ious),
        }


def open_movi(directory: Path, cropped: bool) -> RenderedBenchmark | None:
    """Open the MOVi split `directory`, or its test split. Return None if it has neither.

    See `RenderedBenchmark` for `cropped`. Raises `InputError` for an invalid instance list.
    """
    split = directory / "test" if (directory / "test" / "instance_list.npy").exists() else directory
    if not (index_file := split / "instance_list.npy").exists():
        return None
    objects = defaultdict(list)
    try:
        for name in np.load(index_file, allow_pickle=False).astype(str).tolist():
            video, instance = map(int, name.split("-"))
            objects[video].append(instance)
    except (ValueError, EOFError, AttributeError, TypeError) as error:
        raise InputError(f"{index_file} is not an array of strings such as '12-3'") from error
    videos = {int(x.name): x for x in list_subdirectories(split) if x.name.isdecimal()}
    if missing := objects.keys() - videos.keys():
        raise InputError(f"{split} has no directory for video {min(missing)}, which it lists")
    items: list[VideoReader] = [
        partial(_read_movi_video, videos[n], objects[n]) for n in sorted(objects)
    ]
    return RenderedBenchmark(items, cropped)


def _read_movi_video(directory: Path, objects: list[int]) -> Iterator[tuple[ObjectClip, list[int]]]:
    """An object is scored on the frames in which the metadata gives it a box."""
    try:
        metadata = load_json(directory / "metadata.json")
        frame_indices = range(metadata["metadata"]["num_frames"])
        bbox_frames = [metadata["instances"][instance]["bbox_frames"] for instance in objects]
        scored_frames = [[t for t in frame_indices if t in listed] for listed in bbox_frames]
    except (LookupError, TypeError) as error:
        raise InputError(
            f"{directory / 'metadata.json'} lacks num_frames, or an instance's bbox_frames"
        ) from error
    frames = Frames(directory, files=[directory / f"rgba_full_{t:05d}.png" for t in frame_indices])

    def read_masks(name: int | str) -> list[Regions]:
        files = [directory / f"segmentation_{name}_{t:05d}.png" for t in frame_indices]
        return list(open_mask_files(files, frames, MaskKind.IDS).read())

    pixels, visible = np.stack(list(frames)), read_masks("full")
    for instance, indices in zip(objects, scored_frames, strict=True):
        visible_masks, truth = (
            stack_masks(x, instance + 1, frames.shape) for x in (visible, read_masks(instance))
        )
        yield ObjectClip(pixels, visible_masks, truth), indices


def open_kubric(directory: Path, cropped: bool) -> RenderedBenchmark | None:
    """Open the Kubric benchmark in `directory`. Return None if there is none.

    See `RenderedBenchmark` for `cropped`. Raises `InputError` for an invalid val.json.
    """
    index_file = directory / "val.json"
    if not index_file.exists() or not any(directory.glob("*/origin_rgb")):
        return None
    names = load_json(index_file)
    if not isinstance(names, list) or not all(str(name).isdecimal() for name in names):
        raise InputError(f"{index_file} is not a list of sample numbers")
    return RenderedBenchmark(
        [partial(_read_kubric_video, directory / str(x)) for x in names], cropped
    )


def _read_kubric_video(directory: Path) -> Iterator[tuple[ObjectClip, list[int]]]:
    """The one object is scored wherever it is inside the frame, even if fully occluded."""

    def read_resized(name: str, mode: str) -> Any:
        files = [directory / name / f"{t:02d}.png" for t in range(_KUBRIC_FRAMES)]
        images = (Image.fromarray(x).convert(mode) for x in Frames(directory / name, files=files))
        return np.stack([np.asarray(x.resize(_KUBRIC_SIZE, Image.Resampling.BOX)) for x in images])

    # In TACO's protocol, a pixel is foreground if the object covers at least half of it.
    visible, truth = (read_resized(name, "F") >= 127.5 for name in ("visible_mask", "amodal_mask"))
    scored_frames = np.flatnonzero(truth.any(axis=(1, 2))).tolist()
    yield ObjectClip(read_resized("origin_rgb", "RGB"), visible, truth), scored_frames
