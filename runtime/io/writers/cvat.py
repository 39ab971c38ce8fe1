"""Writes cvat.xml: box tracks in the format "CVAT for video 1.1". CVAT has no mask tracks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from runtime.io.writers.records import OutputFrame, SourceInfo, WriteFrame
from runtime.io.writers.track_spool import open_track_spool

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_ATTRIBUTES = ("visibility", "score")


@contextmanager
def write_cvat(path: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Yield a function that buffers a frame of `source`. The tracks go to `path` on exit."""
    labels = {
        number: _INVALID_XML_CHARACTERS.sub(" ", name) for number, name in source.categories.items()
    }

    def write_frame(frame: OutputFrame) -> None:
        for record in frame.objects:
            tracks.add(
                record.object_id,
                frame.frame_index,
                [record.box, record.occluded, record.visible_fraction, record.score],
            )

    with open_track_spool(path.parent) as tracks, path.open("w", encoding="utf-8") as file:
        yield write_frame
        file.write(
            '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
        )
        file.write(tostring(_build_metadata(source, labels), "unicode") + "\n")
        for object_id, entries in tracks:
            label = labels[
                source.resolve_category(source.annotations.object_categories.get(object_id))
            ]
            track = Element("track", id=str(object_id), label=label, source="auto")
            for frame_index, entry in entries.items():
                index = source.frames.indices[frame_index]
                _add_box(track, index, entry, outside=False)
                # Without an outside box, CVAT would extend the track over the next frames.
                next_index = index + source.frames.indices.step
                if frame_index + 1 not in entries and next_index < len(source.frames.all_stems):
                    _add_box(track, next_index, entry, outside=True)
            file.write(tostring(track, "unicode") + "\n")
        file.write("</annotations>\n")


def _build_metadata(source: SourceInfo, labels: dict[int, str]) -> Element:
    meta, (height, width) = Element("meta"), source.frames.shape
    task = _add_element(meta, "task", size=len(source.frames.all_stems), mode="interpolation")
    _add_element(task, "original_size", width=width, height=height)
    labels_element = _add_element(task, "labels")
    for name in dict.fromkeys(labels.values()):
        attributes = _add_element(_add_element(labels_element, "label", name=name), "attributes")
        for attribute in _ATTRIBUTES:
            definition = {"input_type": "number", "default_value": 1, "values": "0\n1\n0.0001"}
            _add_element(attributes, "attribute", name=attribute, mutable=True, **definition)
    return meta


def _add_element(parent: Element, tag: str, **fields: object) -> Element:
    child = SubElement(parent, tag)
    for name, value in fields.items():
        SubElement(child, name).text = str(value)
    return child


def _add_box(track: Element, index: int, entry: Any, outside: bool) -> None:
    corners, occluded, *values = entry
    fields = dict(zip(("xtl", "ytl", "xbr", "ybr"), corners, strict=True))
    fields |= {
        "frame": index,
        "keyframe": 1,
        "outside": outside,
        "occluded": occluded,
        "z_order": 0,
    }
    box = SubElement(track, "box", {name: str(int(value)) for name, value in fields.items()})
    box.tail = "\n"
    for name, value in zip(_ATTRIBUTES, values, strict=True):
        if value is not None:
            SubElement(box, "attribute", name=name).text = str(value)
