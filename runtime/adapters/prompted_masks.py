"""Turns boxes and clicks into visible masks, by prompting SAM 2 as objects come and go."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from runtime.adapters.sam2_tracker import Prompt, Sam2Tracker
from runtime.errors import InputError
from runtime.io.annotations import rle
from runtime.io.annotations.coco_json import read_json_annotations
from runtime.io.annotations.mot_text import read_mot_boxes
from runtime.io.annotations.records import Annotation, Annotations
from runtime.io.frames import Frames
from runtime.io.masks.reader import Masks, decode_annotations
from runtime.io.regions import Shape, extract_regions
from runtime.pipeline.inputs import check_object_count


@dataclass(frozen=True)
class Prompts:
    by_frame: list[dict[int, Prompt]]
    annotations: Annotations

    @classmethod
    def in_first_frame(cls, prompts: list[Prompt], frames: Frames) -> "Prompts":
        check_object_count(len(prompts))
        for prompt in prompts:
            prompt.check(frames.shape)
        first = dict(enumerate(prompts, 1))
        return cls([first, *({} for _ in frames.stems[1:])], Annotations())

    @classmethod
    def of_file(cls, path: Path, frames: Frames, first_frame: int | None) -> "Prompts":
        if path.suffix.lower() == ".json":
            annotations = read_json_annotations(path, frames, first_frame, for_boxes=True)
        else:
            annotations = read_mot_boxes(path, frames, first_frame)
        boxes = [x.box for objects in annotations.frames for x in objects.values() if x.box]
        if not boxes:
            raise InputError(f"{path} has no box in the frames that are used")
        if max(max(box[2] - box[0], box[3] - box[1]) for box in boxes) <= 1:
            raise InputError(f"the boxes in {path} run from 0 to 1: multiply them to get pixels")
        by_frame = [_inside(objects, frames.shape) for objects in annotations.frames]
        # Boxes may leave the frame, but a detector does not put many wholly outside it.
        if (outside := len(boxes) - sum(map(len, by_frame))) > 0.1 * len(boxes):
            raise InputError(
                f"{outside} of the {len(boxes)} boxes in {path} lie outside the frames, of "
                f"{frames.shape[1]} x {frames.shape[0]}: are they for another size?"
            )
        check_object_count(max(map(len, by_frame)))
        return cls(by_frame, annotations)

    def endings(self) -> dict[int, set[int]]:
        """The objects whose last box is in each frame. Where each has just one, none ends."""
        counts = Counter(key for prompts in self.by_frame for key in prompts)
        last = {key: index for index, prompts in enumerate(self.by_frame) for key in prompts}
        ending: dict[int, set[int]] = defaultdict(set)
        for key, index in last.items() if max(counts.values()) > 1 else ():
            ending[index].add(key)
        return ending


def _inside(objects: dict[int, Annotation], shape: Shape) -> dict[int, Prompt]:
    limits = shape[::-1] * 2
    boxes = {key: np.clip(x.box, 0, limits) for key, x in objects.items() if x.box}
    return {key: Prompt(tuple(x.tolist())) for key, x in boxes.items() if (x[2:] > x[:2]).all()}


def follow(
    tracker: Sam2Tracker, frames: Frames, prompts: Prompts, advance: Callable[[], None]
) -> Masks:
    endings, given, tracked = prompts.endings(), prompts.annotations.frames, []
    for index, frame in enumerate(frames):
        for key, prompt in prompts.by_frame[index].items():
            tracker.prompt(key, prompt)
        labels = given[index] if given else {}
        objects = {key: Annotation(category=x.category, score=x.score) for key, x in labels.items()}
        for key, mask in tracker(frame).items():
            for region in extract_regions(mask).values():
                stored = rle.encode(region, frames.shape)
                objects[key] = objects.get(key, Annotation())._replace(segmentation=stored)
        tracked.append(objects)
        if index in endings:
            tracker.forget(endings[index])
        advance()
    masks = decode_annotations(replace(prompts.annotations, frames=tracked), frames, frames.path)
    if not masks.ids:
        raise InputError("SAM 2 found no object there: try a box, or another point")
    return replace(masks, ids=sorted({key for x in prompts.by_frame for key in x}))
