"""Writes coco.json: a COCO dataset, with the attributes that Datumaro and CVAT read."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from runtime.io.writers.json_list import drop_none, open_json_list
from runtime.io.writers.records import OutputFrame, SourceInfo, WriteFrame


def build_dataset_header(source: SourceInfo) -> dict[str, Any]:
    """Return the info, licenses and categories of `source`, as COCO and YouTube-VIS store them."""
    categories = [
        {"id": number, "name": name, "supercategory": ""}
        for number, name in source.categories.items()
    ]
    return {"info": {}, "licenses": [], "categories": categories}


@contextmanager
def write_coco(path: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Yield a function that appends a frame of `source` to the COCO file `path`."""
    (height, width), annotation_ids = source.frames.shape, count(1)
    images = [
        {"id": number, "file_name": name, "height": height, "width": width}
        for number, name in enumerate(source.file_names, 1)
    ]

    def write_frame(frame: OutputFrame) -> None:
        for record in frame.objects:
            attributes = drop_none(
                track_id=record.object_id,
                name=source.annotations.object_names.get(record.object_id),
                occluded=record.occluded,
                confidence=record.confidence,
            ) | {"visibility": record.visible_fraction}
            append(
                drop_none(
                    id=next(annotation_ids),
                    image_id=frame.frame_index + 1,
                    track_id=record.object_id,
                    category_id=source.resolve_category(record.category),
                    score=record.confidence if record.score is None else record.score,
                    iscrowd=0,
                    bbox=record.xywh,
                    area=record.area,
                    attributes=attributes,
                    segmentation=record.rle,
                    visible_mask=record.visible_rle,
                )
            )

    with open_json_list(
        path, {**build_dataset_header(source), "images": images}, "annotations"
    ) as append:
        yield write_frame
