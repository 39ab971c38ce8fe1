"""Writes tracks.json: every object's state and box, and the settings of the run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.io.stored_run import TRACKS_FILE, TRACKS_FORMAT, TRACKS_VERSION, compute_file_digest
from runtime.io.writers.json_list import drop_none, open_json_list
from runtime.io.writers.records import ObjectRecord, OutputFrame, SourceInfo, WriteFrame


@contextmanager
def write_tracks(
    directory: Path, source: SourceInfo, settings: Mapping[str, Any], files: list[str]
) -> Iterator[WriteFrame]:
    """Yield a function that appends a frame of `source` to tracks.json in `directory`.

    The file records `settings` and the digests of the other `files`, so close it after them.
    """
    frames, annotations = source.frames, source.annotations
    header = drop_none(
        format=TRACKS_FORMAT,
        version=TRACKS_VERSION,
        height=frames.shape[0],
        width=frames.shape[1],
        ids=list(source.ids),
        names=annotations.object_names or None,
        categories=annotations.categories or None,
        settings=settings,
    )

    def write_frame(frame: OutputFrame) -> None:
        objects = {record.object_id: _build_entry(record) for record in frame.objects}
        index, name = frames.indices[frame.frame_index], frames.stems[frame.frame_index]
        append({"index": index, "name": name, "objects": objects})

    def build_footer() -> dict[str, Any]:
        return {"files": {name: compute_file_digest(directory / name) for name in files}}

    with open_json_list(directory / TRACKS_FILE, header, "frames", build_footer) as append:
        yield write_frame


def _build_entry(record: ObjectRecord) -> dict[str, Any]:
    return {
        "state": record.state,
        "box": record.box,
        "visible_fraction": record.visible_fraction,
        "confidence": record.confidence,
        "occluded": record.occluded,
        "held": record.held,
        "age": record.age,
        **drop_none(category=record.category, score=record.score),
    }
