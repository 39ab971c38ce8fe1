"""Scenes with ground truth: each is a directory that contains frames, visible and amodal."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.engine import Engine
from runtime.errors import InputError
from runtime.evaluation.scores import Mask, Scores
from runtime.io.clip import ReadOptions
from runtime.io.listing import list_subdirectories
from runtime.io.regions import stack_masks
from runtime.options import Recrop


@dataclass(frozen=True)
class ObjectClip:
    """RGB `frames` [T, H, W, 3], and one object's `visible` and `amodal` masks, bool [T, H, W]."""

    frames: NDArray[np.uint8]
    visible: Mask
    amodal: Mask


def find_scenes(directory: Path) -> list[Path]:
    """Return the scenes in `directory`.

    Raises `InputError` if there are none, or one is incomplete.
    """
    names = ("frames", "visible", "amodal")
    scenes = [
        x for x in list_subdirectories(directory) if any((x / name).exists() for name in names[1:])
    ]
    if not scenes:
        raise InputError(f"{directory} has no scenes: directories with frames, visible and amodal")
    if missing := [x / name for x in scenes for name in names if not (x / name).exists()]:
        raise InputError(f"{missing[0]} does not exist")
    return scenes


def read_objects(directory: Path, read_options: ReadOptions) -> Iterator[ObjectClip]:
    """Yield a clip for each object of the scene `directory`, read with `read_options`.

    Raises `InputError` if the visible and amodal masks disagree on the object ids.
    """
    clip = read_options.read_clip(directory / "frames", directory / "visible")
    amodal_reader = read_options.read_masks(directory / "amodal", clip.frames)
    # A single object needs no matching ids.
    is_single_object = len(clip.masks.ids) == len(amodal_reader.ids) == 1
    mismatch_error = InputError(
        f"the visible objects of {directory} are outside the amodal masks of their ids: use the "
        "same ids in both or, for one object, pass --mask-kind binary"
    )
    if not is_single_object and not set(clip.masks.ids) <= set(amodal_reader.ids):
        raise mismatch_error
    frames, shape = np.stack(list(clip.frames)), clip.frames.shape
    visible, amodal = list(clip.masks.read()), list(amodal_reader.read())
    for object_id in amodal_reader.ids:
        visible_id = clip.masks.ids[0] if is_single_object else object_id
        visible_masks = stack_masks(visible, visible_id, shape)
        truth = stack_masks(amodal, object_id, shape)
        if 2 * np.count_nonzero(truth[visible_masks]) < np.count_nonzero(visible_masks):
            raise mismatch_error
        yield ObjectClip(frames, visible_masks, truth)


def read_scene(directory: Path) -> ObjectClip:
    """Return the clip of the scene `directory`. Raises `InputError` if it has several objects."""
    scene, *others = read_objects(directory, ReadOptions())
    if others:
        raise InputError(f"{directory} has {len(others) + 1} objects, where one is expected")
    return scene


@dataclass
class SceneBenchmark:
    """A `Benchmark` over the scene directories `items`, read with `read_options`."""

    items: list[Path]
    read_options: ReadOptions
    predictions: dict[str, Any] = field(default_factory=dict)
    _scores: Scores = field(default_factory=Scores)

    def evaluate_item(self, engine: Engine, item: Path, recrop: Recrop) -> None:
        """Run `engine` with `recrop` on each object of the scene `item`, and accumulate scores."""
        for scene in read_objects(item, self.read_options):
            masks = engine.segment(scene.frames, scene.visible, recrop)[1].masks
            self._scores.add(masks, scene.visible, scene.amodal)

    def summarize(self) -> dict[str, float]:
        """Return `miou` and `hidden_iou` in percent."""
        return {"miou": self._scores.miou, "hidden_iou": self._scores.hidden_iou}
