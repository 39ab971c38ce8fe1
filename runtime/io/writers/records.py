"""Format-independent records from which every output is written."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runtime.io.annotations import rle
from runtime.io.annotations.records import Annotations
from runtime.io.frames import Frames
from runtime.io.regions import EMPTY_REGION, MIN_OCCLUDED_FRACTION, Region, Regions, Shape
from runtime.results import FrameResult, ObjectResult


@dataclass
class ObjectRecord:
    """The result for one object in one frame. Coordinates are in pixels."""

    object_id: int
    state: str
    box: list[int]  # x0, y0, x1, y1, unclipped
    amodal: Region  # including any part outside the frame
    visible: Region
    shape: Shape  # of the frame
    category: int | None = None
    score: float | None = None
    held: bool = False
    age: int | None = 0
    confidence: float | None = None
    is_completed: bool = True  # If False, the mask is only the visible one.

    @classmethod
    def from_result(
        cls, object_id: int, result: ObjectResult, visible: Region, shape: Shape
    ) -> "ObjectRecord":
        """Build the record of `object_id` from `result`, which must have NumPy masks.

        `visible` is its input mask, and `shape` is the frame's (H, W).
        """
        cutout, box = result.cutout, [int(value) for value in result.box]
        amodal = Region(cutout.x, cutout.y, np.asarray(cutout.mask))
        record = cls(object_id, result.state.value, box, amodal, visible, shape)
        record.held, record.age = result.held, result.age
        record.is_completed = result.age is not None or not math.isnan(result.visible_fraction)
        record.confidence = (
            None if math.isnan(confidence := result.confidence) else round(confidence, 3)
        )
        return record

    @property
    def region(self) -> Region:
        """The amodal mask, clipped to the frame."""
        return self.amodal.clip_to_frame(self.shape)

    @property
    def xywh(self) -> list[int]:
        """The unclipped box as x, y, width and height."""
        x0, y0, x1, y1 = self.box
        return [x0, y0, x1 - x0, y1 - y0]

    @cached_property
    def area(self) -> int:
        """The number of amodal pixels inside the frame."""
        return self.region.area

    @cached_property
    def visible_fraction(self) -> float | None:
        """Visible over amodal area. None where the API returns NaN, which JSON lacks."""
        return round(self.visible.area / max(self.amodal.area, 1), 4) if self.is_completed else None

    @property
    def occluded(self) -> bool:
        """Whether `MIN_OCCLUDED_FRACTION` or more of the area inside the frame is hidden."""
        return self.area - self.visible.area >= MIN_OCCLUDED_FRACTION * max(self.area, 1)

    @cached_property
    def rle(self) -> dict[str, Any]:
        """The amodal mask as COCO RLE."""
        return rle.encode(self.region, self.shape)

    @cached_property
    def visible_rle(self) -> dict[str, Any]:
        """The visible mask as COCO RLE."""
        return rle.encode(self.visible, self.shape)


class OutputFrame(NamedTuple):
    """The records of all `objects` in one frame."""

    frame_index: int  # among the selected frames
    objects: list[ObjectRecord]


@dataclass(frozen=True)
class SourceInfo:
    """The input metadata that writers need: `frames`, object `ids` and `annotations`."""

    frames: Frames
    ids: Sequence[int]
    annotations: Annotations = field(default_factory=Annotations)

    @cached_property
    def file_names(self) -> list[str]:
        """The name of each selected frame. For a video, annotated names take precedence."""
        frame_names, annotated_names = self.frames.file_names, self.annotations.file_names
        if self.frames.is_video and annotated_names:
            return [
                name or fallback
                for name, fallback in zip(annotated_names, frame_names, strict=True)
            ]
        return frame_names

    @cached_property
    def categories(self) -> dict[int, str]:
        """Category names by id, with a final "object" category if any object has none."""
        known = self.annotations.categories
        if all(object_id in self.annotations.object_categories for object_id in self.ids):
            return known
        return known | {max(known, default=0) + 1: "object"}

    def resolve_category(self, category_id: int | None) -> int:
        """Return `category_id`, or the fallback category's id if it is None."""
        return next(reversed(self.categories)) if category_id is None else category_id


WriteFrame: TypeAlias = Callable[[OutputFrame], None]
WriterFactory: TypeAlias = Callable[[Path, SourceInfo], AbstractContextManager[WriteFrame]]


def build_frame_record(
    result: FrameResult, visible: Regions, shape: Shape, annotations: Annotations
) -> OutputFrame:
    """Combine `result` with its `visible` masks and `annotations`, for a frame of `shape`."""
    objects = [
        ObjectRecord.from_result(k, x, visible.get(k, EMPTY_REGION), shape)
        for k, x in result.objects.items()
    ]
    for record in objects:
        record.category, record.score = annotations.get_label(result.index, record.object_id)
    return OutputFrame(result.index, objects)
