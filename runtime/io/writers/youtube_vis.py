"""Writes youtube-vis.json: a YouTube-VIS dataset of one video."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from statistics import fmean

from runtime.io.writers.coco import build_dataset_header
from runtime.io.writers.json_list import drop_none, open_json_list
from runtime.io.writers.records import OutputFrame, SourceInfo, WriteFrame
from runtime.io.writers.track_spool import open_track_spool

_COLUMNS = ("segmentations", "visible_masks", "bboxes", "areas", "occluded", "visibilities")


@contextmanager
def write_youtube_vis(path: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Yield a function that buffers a frame of `source`. The tracks go to `path` on exit."""
    frames = source.frames
    size = {"height": frames.shape[0], "width": frames.shape[1], "length": len(frames)}
    video_name = frames.path.resolve().name if frames.path.is_dir() else frames.path.stem
    names = [
        name if "/" in name else str(PurePosixPath(video_name, name)) for name in source.file_names
    ]
    header = {**build_dataset_header(source), "videos": [{"id": 1, **size, "file_names": names}]}

    def write_frame(frame: OutputFrame) -> None:
        for record in frame.objects:
            geometry = record.rle, record.visible_rle, record.xywh, record.area
            row = *geometry, record.occluded, record.visible_fraction
            tracks.add(record.object_id, frame.frame_index, [row, record.score])

    with (
        open_track_spool(path.parent) as tracks,
        open_json_list(path, header, "annotations") as append,
    ):
        yield write_frame
        for object_id, entries in tracks:
            columns = {name: [None] * len(frames) for name in _COLUMNS}
            for frame_index, (row, _) in entries.items():
                for column, value in zip(columns.values(), row, strict=True):
                    column[frame_index] = value
            scores = [score for _, score in entries.values() if score is not None]
            append(
                drop_none(
                    id=object_id,
                    video_id=1,
                    category_id=source.resolve_category(
                        source.annotations.object_categories.get(object_id)
                    ),
                    score=fmean(scores) if scores else None,
                    iscrowd=0,
                    **size,
                    **columns,
                )
            )
