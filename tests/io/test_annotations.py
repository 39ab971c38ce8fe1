import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco

from runtime import InputError, open_clip
from runtime.io.annotations import rle
from runtime.io.regions import Region
from tests.support import moving_discs
from tests.support.files import encode_rle, save_coco, save_images, save_video, save_windows_text
from tests.support.reading import assert_reads, get_error_message

FRAMES, IDS = moving_discs(6, 2, (120, 160))
IDS[3] = 0
MASKS_1, MASKS_2 = IDS == 1, IDS == 2


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("data") / "clip", FRAMES)


def encode_uncompressed_rle(mask):
    flat = mask.flatten("F")
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *edges, flat.size]).tolist()}


def encode_rle_with_string_size(mask):
    return encode_rle(mask) | {"size": [str(side) for side in mask.shape]}


OBSERVATIONS = [
    (t, key, IDS[t] == key) for t in range(6) for key in (1, 2) if (IDS[t] == key).any()
]


@pytest.mark.parametrize("form", [encode_rle, encode_uncompressed_rle, encode_rle_with_string_size])
def test_coco_and_youtube_vis(tmp_path, frames, form):
    images = [{"id": 50 - t, "file_name": f"clip\\{t:05d}.jpg"} for t in reversed(range(6))]
    rows = [
        {"image_id": 50 - t, "track_id": k, "segmentation": form(m)} for t, k, m in OBSERVATIONS
    ]
    dataset = {"images": [*images, {"id": 1, "file_name": "other/00000.jpg"}], "annotations": rows}
    tracks = [
        {
            "id": key,
            "video_id": 4,
            "segmentations": [form(m) if m.any() else None for m in key == IDS],
        }
        for key in (1, 2)
    ]
    videos = [
        {"id": n, "file_names": [f"{name}/{t:05d}.jpg" for t in range(6)]}
        for n, name in ((3, "x"), (4, "clip"))
    ]
    for document in (dataset, {"videos": videos, "annotations": tracks}, tracks):
        path = save_windows_text(tmp_path / "m.JSON", json.dumps(document, indent=1))
        assert_reads(path, frames, {1: MASKS_1, 2: MASKS_2})
    for row in rows:
        row["category_id"] = row.pop("track_id") * 0
    with pytest.raises(InputError, match="its own track_id"):
        open_clip(frames, save_windows_text(tmp_path / "m.json", json.dumps(dataset)))


def format_mots(rows, first):
    return "\n".join(
        f"{t + first} {2000 + k} 2 120 160 {encode_rle(m)['counts']}" for t, k, m in rows
    )


def test_mots_text(tmp_path, frames):
    video, expected = save_video(tmp_path / "v.mp4", FRAMES), {2001: MASKS_1, 2002: MASKS_2}
    for first in (0, 1):
        path = save_windows_text(
            tmp_path / "m.txt", format_mots([*OBSERVATIONS, (0, 8000, MASKS_1[0])], first)
        )
        assert_reads(path, frames, expected)
        assert_reads(path, video, expected)
    path.write_text(format_mots([row for row in OBSERVATIONS if row[:2] == (2, 1)], 1))
    with pytest.raises(InputError, match="--first-frame"):
        open_clip(video, path)
    assert_reads(path, video, {2001: MASKS_1 & (np.arange(6) == 2)[:, None, None]}, first_frame=1)
    for text, message in [
        ("1,1,10,10,5,5", "line 1"),
        (format_mots(OBSERVATIONS, 0)[:-3], "frame 00005"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            open_clip(frames, path)


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.integers(1, 5))
def test_rle_round_trips_and_rejects_truncation(seed, height, width, truncated_length):
    mask = np.random.default_rng(seed).random((height, width)) < seed % 5 / 4
    document = rle.encode(Region(0, 0, mask), mask.shape)
    assert document == encode_rle(mask)
    for form in (document, encode_uncompressed_rle(mask)):
        np.testing.assert_array_equal(rle.decode(form, mask.shape).to_mask(mask.shape), mask)
    with pytest.raises(ValueError):
        rle.decode({**document, "counts": document["counts"][:-truncated_length]}, mask.shape)


@settings(max_examples=100)
@given(
    st.sampled_from([".json", ".txt", ".npy", ".npz"]),
    st.binary(max_size=60)
    | st.sampled_from([b"[]", b"{}", b"3", b"null", b'{"videos":[{}]}', b'[{"segmentations":4}]']),
)
def test_malformed_file_raises_input_error(tmp_path_factory, frames, suffix, invalid_value):
    path = tmp_path_factory.getbasetemp() / f"junk{suffix}"
    path.write_bytes(invalid_value)
    with pytest.raises(InputError):
        open_clip(frames, path)


NAMES = [f"{t:05d}.png" for t in range(6)]
CORNERS = [[10, 20], [50, 20], [50, 60], [10, 60]]
FLAT_POLYGON = [value for corner in CORNERS for value in corner]
SQUARE = np.zeros_like(MASKS_1)
SQUARE[:, 20:60, 10:50] = True


def make_rows(**fields):
    return [(t, {"segmentation": [FLAT_POLYGON], **fields}) for t in range(6)]


@pytest.mark.parametrize(
    "polygon", [[FLAT_POLYGON], FLAT_POLYGON, CORNERS, [CORNERS], [FLAT_POLYGON, [3, 4, 5, 6]]]
)
def test_polygon_nesting_variants(tmp_path, frames, polygon):
    path = save_coco(tmp_path / "a.json", NAMES, make_rows(segmentation=polygon), (120, 160))
    assert_reads(path, frames, {1: SQUARE})


@pytest.mark.parametrize("polygon", [[], [[]], [[10, 20, 10, 59]]])
def test_thin_object_without_polygon_uses_its_box(tmp_path, frames, polygon):
    path = save_coco(
        tmp_path / "a.json", NAMES, make_rows(segmentation=polygon, bbox=[10, 20, 1, 40])
    )
    assert_reads(path, frames, {1: SQUARE & (np.arange(160) == 10)})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(st.lists(st.tuples(st.integers(-9, 170), st.integers(-9, 119)), min_size=3, max_size=9))
def test_polygon_rasterization_matches_pycocotools(points):
    flat = [value + 0.3 for point in [(5, 5), *points] for value in point]
    expected = coco.decode(coco.frPyObjects([flat], 120, 160))[..., 0]
    np.testing.assert_array_equal(rle.decode([flat], (120, 160)).to_mask((120, 160)), expected)


@pytest.mark.parametrize(
    ("labels", "ids", "names"),
    [
        (["7", 3.0], (7, 3), {}),
        (["car-b", "car-a"], (2, 1), {1: "car-a", 2: "car-b"}),
        ([1.25, 1.5], (2, 1), {1: "1.5", 2: "1.25"}),
        ([0, 5], (0, 5), {}),
    ],
)
def test_track_ids_of_any_type_remain_distinct(tmp_path, frames, labels, ids, names):
    rows = [
        (t, {"segmentation": encode_rle(mask), "attributes": {"track_id": labels[key - 1]}})
        for t, key, mask in OBSERVATIONS
    ]
    path = save_coco(tmp_path / "a.json", NAMES, rows)
    clip = assert_reads(path, frames, dict(zip(ids, (MASKS_1, MASKS_2), strict=True)))
    assert clip.masks.annotations.object_names == names


@pytest.mark.parametrize(
    ("rows", "extra_fields", "message"),
    [
        (make_rows(), {"size": (64, 64)}, "00000.png in .* has size 64 x 64"),
        (make_rows(), {"size": ("160", "120")}, "rotated by 90 degrees"),
        ([*make_rows(), (9, {})], {}, "image_id 10, which it does not list"),
        ([*make_rows(track_id=1)[1:], make_rows()[0]], {}, "has no track_id"),
        (make_rows(track_id=-1), {}, "has no track_id"),
        (make_rows(segmentation=[], bbox=[1, 2, 3, 4]), {}, "box but no segmentation"),
        ([*make_rows()[1:], (0, {"bbox": [1, 2, 3, 4]})], {}, "box but no segmentation"),
        (make_rows(segmentation=[[0.1, 0.1, 0.9, 0.1, 0.5, 0.5]]), {}, "from 0 to 1"),
        (make_rows(segmentation=[[1, 2, 30, 40]]), {}, "three points"),
        (make_rows(segmentation=[[*FLAT_POLYGON, 3]]), {}, "three points"),
        (make_rows(segmentation=[[x + 300 for x in FLAT_POLYGON]]), {}, "another size"),
        (make_rows(segmentation=[["a"] * 6]), {}, "other than numbers"),
        (make_rows(segmentation="mask.png"), {}, "neither a list of polygons"),
        (make_rows(), {"images": [{"id": 1, "file_name": x} for x in NAMES]}, "the same id"),
        (make_rows(), {"images": [{"id": 1}]}, "has no 'file_name'"),
    ],
)
def test_invalid_coco_annotation_raises(tmp_path, frames, rows, extra_fields, message):
    get_error_message(save_coco(tmp_path / "a.json", NAMES, rows, **extra_fields), frames, message)


def test_youtube_vis_rejects_wrong_size_and_unlisted_video(tmp_path, frames):
    path, video = tmp_path / "a.json", {"id": 1, "file_names": NAMES, "height": 60, "width": 80}
    for video_id, message in ((1, "size 80 x 60"), (2, "video_id 2, which it does not list")):
        track = {"video_id": video_id, "segmentations": [[FLAT_POLYGON]] * 6}
        path.write_text(json.dumps({"videos": [video], "annotations": [track]}))
        get_error_message(path, frames, message)


@pytest.mark.parametrize("layout", ["{}/img1/{}", "data/{}/{}", "C:\\sets\\{}\\img1\\{}", "{1}"])
def test_frames_path_selects_the_video(tmp_path, layout):
    names = [layout.format(video, name) for video in ("MOT-02", "MOT-05") for name in NAMES]
    rows = [(t, {"segmentation": encode_rle(x)}) for t, x in enumerate([*MASKS_1, *MASKS_2])]
    document = json.loads(save_coco(path := tmp_path / "a.json", names, rows).read_text())
    if layout == "{1}":
        document["videos"] = [{"id": 1, "name": "MOT-02"}, {"id": 2, "name": "MOT-05"}]
        for t, image in enumerate(document["images"]):
            image["video_id"] = t // 6 + 1
    path.write_text(json.dumps(document))
    assert_reads(path, save_images(tmp_path / "MOT-02/MOT-05/img1", FRAMES), {1: MASKS_2})
    assert_reads(path, save_video(tmp_path / "MOT-02.mp4", FRAMES), {1: MASKS_1})
    get_error_message(path, save_images(tmp_path / "MOT-09/img1", FRAMES), "describes 2 videos")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=7)
        | st.dictionaries(st.sampled_from(["id", "size", "counts", "track_id"]), inner, max_size=2)
    ),
    max_leaves=8,
)


def iter_fields(value):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in inner:
        yield value, key
        if isinstance(item, dict | list):
            yield from iter_fields(item)


@settings(max_examples=300)
@given(st.data(), JSON_VALUES, st.booleans())
def test_fuzzed_field_is_parsed_or_raises_input_error(
    tmp_path_factory, frames, data, invalid_value, tracks
):
    path, mask = tmp_path_factory.getbasetemp() / "fields.json", encode_uncompressed_rle(SQUARE[0])
    shared = {"id": 1, "category_id": 1, "score": 0.5}
    row = {**shared, "image_id": 1, "track_id": 1, "bbox": [1, 2, 3, 4], "segmentation": mask}
    document = {"images": [{"id": 1, "file_name": NAMES[0], "width": 160, "height": 120}]}
    if tracks:
        row = {**shared, "video_id": 1, "segmentations": [[[*FLAT_POLYGON]]], "bboxes": [None]}
        document = {"videos": [{"id": 1, "file_names": NAMES[:1]}]}
    document |= {"annotations": [row], "categories": [{"id": 1, "name": "car"}]}
    parent, key = data.draw(st.sampled_from(list(iter_fields(document))))
    parent[key] = invalid_value
    path.write_text(json.dumps(document))
    try:
        assert len(open_clip(frames / NAMES[0], path).arrays()[1]) == 1
    except InputError as error:
        assert not re.search("NoneType|object has no|literal|subscript|operand", str(error))


def test_utf_16_text_raises(tmp_path, frames):
    (tmp_path / "a.txt").write_text(f"0 1 1 120 160 {encode_rle(MASKS_1[0])['counts']}", "utf-16")
    get_error_message(tmp_path / "a.txt", frames, "UTF-8")
