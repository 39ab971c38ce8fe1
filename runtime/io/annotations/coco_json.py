"""Reads COCO and YouTube-VIS JSON. An annotation that cannot be assigned is an error."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from runtime.errors import InputError
from runtime.io.annotations.records import (
    Annotation,
    Annotations,
    assign_ids,
    parse_finite_float,
    parse_integer,
)
from runtime.io.frames import Frames
from runtime.io.pairing import pair_by_count, pair_by_name

Record: TypeAlias = dict[str, Any]

_TRACK_KEYS = ("track_id", "instance_id", "object_id", "obj_id")


def load_json(path: Path) -> Any:
    """Return the parsed contents of `path`. Raises `InputError` unless it is UTF-8 JSON."""
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        location = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path} is truncated or is not JSON, at {location}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON in UTF-8") from error


def read_json_annotations(
    path: Path, frames: Frames, first_frame: int | None, for_boxes: bool = False
) -> Annotations:
    """Read the COCO or YouTube-VIS annotations at `path` for the selected `frames`.

    `first_frame` is as for `pair_by_name`. With `for_boxes`, frames without detections may be
    omitted. Raises `InputError` if the file is malformed or does not match the frames.
    """
    document = load_json(path)
    if isinstance(document, list):
        if not all(isinstance(track, dict) and "segmentations" in track for track in document):
            raise InputError(f"{path} is a bare list: add the 'images' that name its frames")
        document = {"annotations": document, "videos": []}
    if not isinstance(document, dict) or not document.keys() & {"images", "videos"}:
        raise InputError(f"{path} has neither COCO's 'images' nor YouTube-VIS's 'videos'")
    parser = _Parser(document, path, frames, first_frame, for_boxes)
    return parser.parse_coco() if "images" in document else parser.parse_youtube_vis()


class _Parser:
    def __init__(
        self, document: Record, path: Path, frames: Frames, first_frame: int | None, for_boxes: bool
    ) -> None:
        self._document, self._path, self._frames = document, path, frames
        self._first_frame, self._for_boxes = first_frame, for_boxes
        categories = self._get_records("categories", "id") if document.get("categories") else []
        used = [x.get("category_id") for x in self._get_records("annotations")]
        self._category_ids, names = assign_ids(
            label for label in (*(x["id"] for x in categories), *used) if label is not None
        )
        self._category_names = names | {
            self._category_ids[str(x["id"])]: str(x.get("name") or x["id"]) for x in categories
        }

    def parse_coco(self) -> Annotations:
        listed = self._index_by_id(self._get_records("images", "id", "file_name"), "images")
        images = self._select_video_images(listed.values())
        rows: dict[str, list[Record]] = {str(image["id"]): [] for image in images}
        for row in self._get_records("annotations", "image_id"):
            self._require_listed(row, "image_id", listed)
            attributes = row["attributes"] if isinstance(row.get("attributes"), dict) else {}
            if attributes.get("outside") is not True:  # CVAT's end-of-track flag
                rows.get(str(row["image_id"]), []).append({**attributes, **row})
        track_key = self._find_track_key([row for part in rows.values() for row in part])
        ids, names = assign_ids(row.get(track_key, 1) for part in rows.values() for row in part)

        def parse_objects(image: Record) -> dict[int, Annotation]:
            self._require_size(image, f"image {image['file_name']}")
            annotations: dict[int, Annotation] = {}
            for row in rows[str(image["id"])]:
                if (object_id := ids[str(row.get(track_key, 1))]) in annotations:
                    raise InputError(
                        f"{self._path} has two annotations with {track_key} {row.get(track_key)} "
                        f"on image {image['id']}: give each object its own track_id"
                    )
                annotations[object_id] = self._parse_annotation(
                    row, row.get("segmentation"), row.get("bbox")
                )
            return annotations

        indices, file_names = self._pair_with_frames([str(image["file_name"]) for image in images])
        frames = [{} if index is None else parse_objects(images[index]) for index in indices]
        return Annotations("COCO annotations", frames, self._category_names, names, file_names)

    def parse_youtube_vis(self) -> Annotations:
        tracks = self._get_records("annotations")
        declared = self._get_records("videos", "id")
        implied = [{"id": key} for key in dict.fromkeys(str(x.get("video_id")) for x in tracks)]
        listed = self._index_by_id(declared or implied or [{"id": None}], "videos")
        for track in tracks:
            self._require_listed(track, "video_id", listed)
        video = self._select_video(
            [(self._get_video_path(video), video) for video in listed.values()]
        )
        self._require_size(video, "the video")
        tracks = [track for track in tracks if str(track.get("video_id")) == str(video["id"])]
        labels = [track.get("id", number) for number, track in enumerate(tracks, 1)]
        ids, names = assign_ids(labels)
        stored_names = [str(name) for name in self._get_list(video, "file_names")]
        columns = [
            (self._get_list(x, "segmentations"), self._get_list(x, "bboxes")) for x in tracks
        ]
        lengths = {len(column) for pair in (*columns, [stored_names]) for column in pair} - {0}
        if len(lengths) != 1 or len(set(ids.values())) < len(tracks):
            raise InputError(
                f"the tracks in {self._path} must have one length and unique ids, got lengths "
                f"{sorted(lengths)} and {len(set(ids.values()))} ids for {len(tracks)} tracks"
            )
        indices: Sequence[int | None]
        if stored_names:
            indices, file_names = self._pair_with_frames(stored_names)
        else:
            indices, file_names = pair_by_count(self._frames, lengths.pop(), self._path), []
        frames: list[dict[int, Annotation]] = [{} for _ in indices]
        for label, track, pair in zip(labels, tracks, columns, strict=True):
            for objects, index in zip(frames, indices, strict=True):
                mask, box = (x[index] if x and index is not None else None for x in pair)
                if mask or box:
                    objects[ids[str(label)]] = self._parse_annotation(track, mask, box)
        return Annotations("YouTube-VIS tracks", frames, self._category_names, names, file_names)

    def _parse_annotation(self, row: Record, segmentation: Any, box: Any) -> Annotation:
        corners = None
        match [parse_finite_float(side) for side in box] if isinstance(box, list) else box:
            case [float(x), float(y), float(width), float(height)]:
                corners = (x, y, x + width, y + height) if width > 0 and height > 0 else None
            case _ if box and (self._for_boxes or not segmentation):
                raise InputError(f"a bbox in {self._path} is not four numbers: {str(box)[:80]}")
        score = parse_finite_float(row.get("score"))
        category = self._category_ids.get(str(row.get("category_id")))
        return Annotation(segmentation if segmentation != [[]] else None, corners, category, score)

    def _find_track_key(self, rows: list[Record]) -> str:
        """Return the one field that identifies all objects. Mixing two could merge objects."""
        key = next((k for k in _TRACK_KEYS if any(k in row for row in rows)), "category_id")
        for row in rows if key in _TRACK_KEYS else []:
            if row.get(key) in (None, "") or parse_integer(row[key]) == -1:
                raise InputError(
                    f"an annotation on image {row['image_id']} of {self._path} has no {key}, as "
                    "others have: give it one, or remove it"
                )
        return key

    def _pair_with_frames(self, file_names: list[str]) -> tuple[list[int | None], list[str | None]]:
        stems = [_parse_path(name).stem for name in file_names]
        indices = pair_by_name(self._frames, stems, self._path, self._first_frame, self._for_boxes)
        return indices, [None if index is None else file_names[index] for index in indices]

    def _select_video_images(self, images: Iterable[Record]) -> list[Record]:
        videos = self._get_records("videos", "id") if self._document.get("videos") else []
        video_paths = {str(video["id"]): self._get_video_path(video) for video in videos}
        groups = defaultdict(list)
        for image in images:
            video = str(image.get("video_id"))
            parts = video_paths.get(video, ()) + _parse_path(image["file_name"]).parent.parts
            groups[video, parts].append(image)
        if not groups:
            raise InputError(f"{self._path} lists no images")
        return list(self._select_video([(parts, group) for (_, parts), group in groups.items()]))

    def _get_video_path(self, video: Record) -> tuple[str, ...]:
        if names := self._get_list(video, "file_names"):
            return _parse_path(names[0]).parent.parts
        name = _parse_path(video.get("name") or video.get("file_name") or video["id"])
        return (*name.parent.parts, name.stem)

    def _select_video(self, videos: list[tuple[tuple[str, ...], Any]]) -> Any:
        """Return the only video, or the one whose directories best match the frames' path."""
        if len(videos) == 1:
            return videos[0][1]
        path = self._frames.path.resolve()
        frame_path_parts = [*path.parent.parts, path.name if path.is_dir() else path.stem][::-1]
        common_parts = set(videos[0][0]).intersection(*(parts for parts, _ in videos))
        # Rank by the match nearest to the end of the path, then by further matches.
        matches = [
            [part in set(parts) - common_parts for part in frame_path_parts] for parts, _ in videos
        ]
        if any(best := max(matches)) and matches.count(best) == 1:
            return videos[matches.index(best)][1]
        raise InputError(
            f"{self._path} describes {len(videos)} videos, such as {'/'.join(videos[0][0])}, and "
            f"the path of {self._frames.path} does not name one of them"
        )

    def _require_size(self, record: Record, description: str) -> None:
        height, width = (parse_integer(record.get(side)) for side in ("height", "width"))
        if height and width:
            self._frames.require_shape((height, width), f"{description} in {self._path}")

    def _require_listed(self, row: Record, key: str, listed: dict[str, Record]) -> None:
        if str(row.get(key)) not in listed:
            raise InputError(
                f"{self._path} has an annotation with {key} {row.get(key)}, which it does not list"
            )

    def _index_by_id(self, records: list[Record], name: str) -> dict[str, Record]:
        by_id = {str(record["id"]): record for record in records}
        if len(by_id) < len(records):
            raise InputError(f"two of the {name} in {self._path} have the same id")
        return by_id

    def _get_records(self, name: str, *required: str) -> list[Record]:
        records = self._document.get(name)
        if not isinstance(records, list) or not all(isinstance(x, dict) for x in records):
            raise InputError(f"{self._path} has no list of objects named '{name}'")
        for key in required:
            if any(record.get(key) is None for record in records):
                raise InputError(f"one of the {name} in {self._path} has no '{key}'")
        return records

    def _get_list(self, record: Record, key: str) -> list[Any]:
        if not isinstance(values := record.get(key) or [], list):
            raise InputError(f"'{key}' in {self._path} is not a list with an entry for each frame")
        return values


def _parse_path(name: Any) -> PurePosixPath:
    return PurePosixPath(str(name).replace("\\", "/"))
