"""Writes the selected outputs frame by frame, each on its own thread."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from runtime.io.background import write_behind
from runtime.io.regions import Regions
from runtime.io.stored_run import MASKS_DIRECTORY
from runtime.io.writers.coco import write_coco
from runtime.io.writers.cvat import write_cvat
from runtime.io.writers.mot import LABELS_FILE, write_mot
from runtime.io.writers.overlay import write_overlay
from runtime.io.writers.png import write_masks
from runtime.io.writers.records import SourceInfo, WriterFactory, build_frame_record
from runtime.io.writers.tracks import write_tracks
from runtime.io.writers.youtube_vis import write_youtube_vis
from runtime.results import FrameResult

_WRITERS: dict[str, tuple[str, WriterFactory]] = {
    "masks": (MASKS_DIRECTORY, write_masks),
    "coco": ("coco.json", write_coco),
    "mot": ("mot.txt", write_mot),
    "youtube-vis": ("youtube-vis.json", write_youtube_vis),
    "cvat": ("cvat.xml", write_cvat),
    "overlay": ("overlay.mp4", write_overlay),
}


def get_output_names(outputs: Sequence[str], source: SourceInfo | None = None) -> list[str]:
    """Return the entries that the formats `outputs` create, besides tracks.json.

    labels.txt is included only if `source` is given and has categories.
    """
    names = [_WRITERS[output][0] for output in outputs]
    has_classes = source is not None and source.annotations.categories
    return [*names, LABELS_FILE] if has_classes and "mot" in outputs else names


@contextmanager
def open_result_writer(
    directory: Path, source: SourceInfo, outputs: Sequence[str], settings: Mapping[str, Any]
) -> Iterator[Callable[[FrameResult, Regions], None]]:
    """Yield a function that writes a frame's result and visible masks into `directory`.

    It writes the formats `outputs` for `source`, and tracks.json with `settings`. A writer's
    exception is raised by a later call, or on exit.
    """

    def write_result(result: FrameResult, visible: Regions) -> None:
        frame = build_frame_record(result, visible, source.frames.shape, source.annotations)
        for write in writers:
            write(frame)

    files = [write_tracks(directory, source, settings, get_output_names(outputs, source))]
    selected = [
        output(directory / name, source) for name, output in map(_WRITERS.__getitem__, outputs)
    ]
    with ExitStack() as stack:  # Closes tracks.json last.
        writers = [
            stack.enter_context(write_behind(stack.enter_context(file)))
            for file in files + selected
        ]
        yield write_result
