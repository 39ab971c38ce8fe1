"""Per-frame, per-object annotations, independent of the file format."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from runtime.io.listing import natural_sort_key


class Annotation(NamedTuple):
    """One object in one frame. A field that the file omits is None."""

    segmentation: Any = None  # COCO polygons or RLE
    box: tuple[float, ...] | None = None  # x0, y0, x1, y1 in pixels
    category: int | None = None
    score: float | None = None


@dataclass(frozen=True)
class Annotations:
    """The contents of an annotation file.

    `frames` has {object id: annotation}, and `file_names` the annotated name, for each selected
    frame. `description` names the format.
    """

    description: str = ""
    frames: list[dict[int, Annotation]] = field(default_factory=list)
    category_names: dict[int, str] = field(default_factory=dict)
    object_names: dict[int, str] = field(default_factory=dict)  # If the file's ids are strings.
    file_names: list[str | None] = field(default_factory=list)

    @cached_property
    def object_categories(self) -> dict[int, int]:
        """The most frequent category of each object id."""
        votes: dict[int, Counter[int]] = defaultdict(Counter)
        for objects in self.frames:
            for object_id, annotation in objects.items():
                if annotation.category is not None:
                    votes[object_id][annotation.category] += 1
        return {object_id: counter.most_common(1)[0][0] for object_id, counter in votes.items()}

    @cached_property
    def categories(self) -> dict[int, str]:
        """The name of each listed or used category. An unnamed one is named by its number."""
        used = {x.category for objects in self.frames for x in objects.values()}
        unnamed = {number: str(number) for number in used if number is not None}
        return dict(sorted((unnamed | self.category_names).items()))

    def get_label(self, frame_index: int, object_id: int) -> tuple[int | None, float | None]:
        """Return the category and score of `object_id` at the selected frame `frame_index`.

        Without an annotation there, return its most frequent category and no score.
        """
        objects = self.frames[frame_index] if self.frames else {}
        _, _, category, score = objects.get(object_id, Annotation())
        return self.object_categories.get(object_id) if category is None else category, score


def parse_finite_float(value: Any) -> float | None:
    """Return `value`, such as 7.5 or "7.5", as a finite float, or None."""
    try:
        return number if math.isfinite(number := float(value)) else None
    except (ValueError, TypeError, OverflowError):
        return None


def parse_integer(value: Any) -> int | None:
    """Return `value`, such as 7, 7.0 or "7", as an integer, or None."""
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 20 else None


def assign_ids(labels: Iterable[Any]) -> tuple[dict[str, int], dict[int, str]]:
    """Return {str(label): id} and {id: name} for `labels`.

    If all labels are integers, they are the ids, and there are no names. Otherwise the ids count
    from 1 in natural order.
    """
    label_list = list(labels)
    parsed = {str(label): parse_integer(label) for label in label_list}
    ids = {text: number for text, number in parsed.items() if number is not None}
    if len(ids) == len(parsed) and all(abs(number) < 2**63 for number in ids.values()):
        return ids, {}
    names = dict(enumerate(sorted(parsed, key=natural_sort_key), 1))
    return {name: object_id for object_id, name in names.items()}, names
