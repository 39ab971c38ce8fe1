"""Regroups per-frame entries by track through a temporary file, to bound memory use."""

import json
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class TrackSpool:
    """Buffers entries in the seekable `file`, and keeps only their offsets in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[int, array[int]] = defaultdict(lambda: array("q"))

    def add(self, object_id: int, frame_index: int, entry: Any) -> None:
        """Append the JSON-serializable `entry` of `object_id` at `frame_index`."""
        self._offsets[object_id].append(self._file.tell())
        self._file.write(json.dumps([frame_index, entry]).encode() + b"\n")

    def __iter__(self) -> Iterator[tuple[int, dict[int, Any]]]:
        """Yield (object id, {frame index: entry}) in order of id."""
        for object_id in sorted(self._offsets):
            yield object_id, dict(map(self._read, self._offsets[object_id]))

    def _read(self, offset: int) -> Any:
        self._file.seek(offset)
        return json.loads(self._file.readline())


@contextmanager
def open_track_spool(directory: Path) -> Iterator[TrackSpool]:
    """Yield a spool backed by a temporary file in `directory`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        yield TrackSpool(file)
