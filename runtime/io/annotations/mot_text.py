"""Reads masks from MOTS text and boxes from MOTChallenge text."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.io.annotations.records import Annotation, Annotations, parse_finite_float
from runtime.io.frames import Frames
from runtime.io.pairing import pair_by_line

MOTS_IGNORE_ID = 10000  # The object id of ignore regions.
_MOTS_CLASSES = {1: "car", 2: "pedestrian"}
_BOX_FIELDS = "frame,id,left,top,width,height"
_COLUMN_ALIASES = (
    "frame frameid",
    "trackid trackerid id",
    "left x",
    "top y",
    "width w",
    "height h",
    "conf confidence score",
    "classid class cls",
    "visibility vis",
)
_MIN_VISIBILITY = 0.25  # Below this, a box mostly contains the occluder.


def read_mots(path: Path, frames: Frames, first_frame: int | None) -> Annotations:
    """Read the MOTS masks at `path` for the selected `frames`.

    `first_frame` is the file's number for frame 0; None infers it. Raises `InputError` if a line is
    malformed or does not match the frames.
    """
    entries = []
    for number, line in _read_lines(path):
        try:
            *numbers, counts = line.split()
            frame, object_id, category, height, width = map(int, numbers)
        except ValueError:
            hint = ". For boxes, use occjepa track --boxes" if line.count(",") >= 5 else ""
            raise InputError(
                f"line {number} of {path} is not 'frame id class height width rle'{hint}"
            ) from None
        mask = Annotation({"size": [height, width], "counts": counts}, category=category)
        entries.append((number, frame, object_id, None if object_id == MOTS_IGNORE_ID else mask))
    objects = _group_by_frame(entries, path, frames, first_frame, default_first=None)
    used = {annotation.category for frame in objects for annotation in frame.values()}
    return Annotations("MOTS text", objects, _MOTS_CLASSES if used <= {1, 2} else {})


def read_mot_boxes(path: Path, frames: Frames, first_frame: int | None) -> Annotations:
    """Read the MOTChallenge boxes at `path`. Parameters and errors are as for `read_mots`.

    A line has frame, id, left, top, width and height, then optionally score, class and visibility.
    Pixel coordinates count from 1 in the file, and from 0 in the result.
    """
    lines, columns = list(_read_lines(path)), list(range(10))
    if lines and "frame" in lines[0][1].lower():
        columns = _parse_header(lines.pop(0)[1], path)
    table = np.array([_parse_row(line, columns, number, path) for number, line in lines]).reshape(
        -1, 10
    )
    scores, classes, visibilities, heights = table[:, 6:].T
    # The last columns are world coordinates in some files, and a detection's index in others.
    is_world_xyz = (heights != -1).any() or (classes % 1).any()
    has_visibility = not is_world_xyz and (visibilities % 1).any() and visibilities.max() <= 1
    scores_are_flags = set(scores.tolist()) == {0, 1}  # In ground truth, 0 means ignore.
    entries = []
    for (number, _), row in zip(lines, table.tolist(), strict=True):
        frame, object_id, left, top, width, height, score, category, visibility, _ = row
        if object_id < 0:
            raise InputError(f"line {number} of {path} has no track id: run a tracker first")
        is_visible = width > 0 and height > 0
        is_visible &= not (has_visibility and 0 <= visibility < _MIN_VISIBILITY)
        annotation = Annotation(
            box=(left - 1, top - 1, left - 1 + width, top - 1 + height) if is_visible else None,
            category=None if is_world_xyz or category < 0 else int(category),
            score=None if score == -1 else score,
        )
        is_ignored = scores_are_flags and not score
        entries.append((number, int(frame), int(object_id), None if is_ignored else annotation))
    return Annotations(
        "MOTChallenge boxes", _group_by_frame(entries, path, frames, first_frame, default_first=1)
    )


def _read_lines(path: Path) -> Iterator[tuple[int, str]]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes: save it as UTF-8 text")
    lines = enumerate(text.splitlines(), start=1)
    return ((line_number, line) for line_number, line in lines if line.strip(" \t,;"))


def _split_fields(line: str) -> list[str]:
    """Split `line`. Spreadsheets with semicolon delimiters write decimal commas."""
    delimiter = next((mark for mark in ";,\t" if mark in line), " ")
    try:
        fields = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [field.strip().replace(",", ".") for field in fields]


def _parse_header(header: str, path: Path) -> list[int]:
    """Return the column index of each of MOTChallenge's ten fields, or -1 if it is absent."""
    names = [
        re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("bb") for name in _split_fields(header)
    ]
    indices = [
        next((names.index(x) for x in aliases.split() if x in names), -1)
        for aliases in _COLUMN_ALIASES
    ]
    if min(indices[:6]) < 0:
        raise InputError(f"{path} must have the columns {_BOX_FIELDS}, but has {header.strip()}")
    return [*indices, -1]


def _parse_row(line: str, columns: list[int], number: int, path: Path) -> list[float]:
    fields = _split_fields(line)
    texts = [fields[index] if 0 <= index < len(fields) else "" for index in columns]
    values = [parse_finite_float(text) for text in texts[:6] + [x or "-1" for x in texts[6:]]]
    numbers = [value for value in values if value is not None]
    if len(numbers) < len(values) or numbers[0] % 1 or numbers[1] % 1:
        raise InputError(f"line {number} of {path} is not the numbers {_BOX_FIELDS}: {line[:80]}")
    return numbers


def _group_by_frame(
    entries: Iterable[tuple[int, int, int, Annotation | None]],
    path: Path,
    frames: Frames,
    first_frame: int | None,
    default_first: int | None,
) -> list[dict[int, Annotation]]:
    """Group `entries`: (line number, frame number, object id, annotation or None to ignore)."""
    by_frame: dict[int, dict[int, Annotation]] = defaultdict(dict)
    for number, frame, object_id, annotation in entries:
        if object_id in by_frame[frame]:
            raise InputError(f"line {number} of {path} repeats object {object_id} in frame {frame}")
        if annotation:
            by_frame[frame][object_id] = annotation
    return [
        by_frame[n] for n in pair_by_line(frames, set(by_frame), path, first_frame, default_first)
    ]
