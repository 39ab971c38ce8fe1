"""Reads the outputs of `occjepa segment` back with third-party libraries."""

import io
import itertools
import json
import shutil
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import av
import motmetrics
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import runtime
from bench import latency
from runtime.choices import OUTPUTS
from runtime.cli.main import app
from runtime.io.annotations import rle
from runtime.io.regions import Region
from runtime.io.writers import png
from runtime.io.writers.overlay import draw_overlay
from runtime.io.writers.records import ObjectRecord
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.network import random_weights
from tests.support import moving_discs, python
from tests.support.command import list_files, occjepa, save_clip
from tests.support.files import encode_rle, save_coco, save_images, save_video

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")

FRAME_COUNT = 60
FRAMES, IDS = moving_discs(FRAME_COUNT, 2)
VISIBLE = {4: IDS == 1, 9: IDS == 2}
VISIBLE[4][2::7] = VISIBLE[9][3:] = False  # 4 is occluded periodically, and 9 leaves
NAMES = [f"shot {t}.JPG" for t in range(FRAME_COUNT)]
CLASSES = {4: (3, 'a <car> & "van"'), 9: (1, "pièton")}


def get_score(t):
    return round(0.3 + t / 100, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, toy_bundle, engine):
    """The output directory, and the Engine's result for each (object id, frame index)."""
    root = tmp_path_factory.mktemp("outputs")
    frames = save_images(root / "clip", FRAMES, NAMES)
    rows = [
        (
            t,
            {
                "track_id": k,
                "category_id": CLASSES[k][0],
                "score": get_score(t),
                "segmentation": encode_rle(x),
            },
        )
        for k, masks in VISIBLE.items()
        for t, x in enumerate(masks)
        if x.any()
    ]
    categories = [{"id": number, "name": name} for number, name in CLASSES.values()]
    masks = save_coco(root / "a.json", NAMES, rows, categories=categories)
    arguments = (
        "segment",
        frames,
        masks,
        "-o",
        root / "out",
        "--model",
        toy_bundle,
        "--precision",
        "fp32",
    )
    app([*map(str, arguments), "--outputs", ",".join(OUTPUTS)], standalone_mode=False)
    results = engine.segment_iter(runtime.open_clip(frames, masks))
    expected = {
        (object_id, x.index): object_result
        for x in results
        for object_id, object_result in x.objects.items()
    }
    assert {is_occluded(result, *pair) for pair, result in expected.items()} == {False, True}
    assert (9, FRAME_COUNT - 1) not in expected
    return root / "out", expected


def get_xywh(result):
    x0, y0, x1, y1 = result.box.tolist()
    return [x0, y0, x1 - x0, y1 - y0]


def is_occluded(result, object_id, t):
    return bool((result.mask & ~VISIBLE[object_id][t]).sum() >= 0.05 * result.mask.sum())


def test_nothing_is_written_for_an_absent_object(run):
    out, expected = run
    assert list_files(out / "masks") == sorted(
        f"{object_id}/shot {t}.png" for object_id, t in expected
    )
    document = json.loads((out / "tracks.json").read_text())
    assert {
        (int(k), x["index"]) for x in document["frames"] for k in x["objects"]
    } == expected.keys()
    assert document["categories"] == {str(number): name for number, name in CLASSES.values()}
    first = document["frames"][0]["objects"]["4"]
    assert (first["category"], first["score"]) == (3, 0.3)


@pytest.mark.parametrize("name", ["masks", "coco.json", "youtube-vis.json"])
def test_outputs_round_trip_as_input_masks(run, tmp_path, name):
    out, expected = run
    for frames in (out.parent / "clip", save_video(tmp_path / "v.mp4", FRAMES)):
        for object_id, masks in runtime.open_clip(frames, out / name).arrays()[1].items():
            expected_masks = [
                expected[object_id, t].mask if (object_id, t) in expected else IDS[t] > 9
                for t in range(FRAME_COUNT)
            ]
            np.testing.assert_array_equal(masks, expected_masks)


def test_missing_result_mask_is_an_error_not_an_absence(run, tmp_path):
    out, expected = shutil.copytree(run[0], tmp_path / "out"), run[1]
    frames = run[0].parent / "clip"
    single_object = runtime.open_clip(frames, out / "masks/9").arrays()[1][1]
    assert [mask.any() for mask in single_object] == [
        (9, t) in expected for t in range(FRAME_COUNT)
    ]
    (out / "masks/9/shot 1.png").unlink()
    with pytest.raises(runtime.InputError, match=r"shot 1\.png: No such file"):
        runtime.open_clip(frames, out / "masks")


def test_coco_loads_in_pycocotools(run):
    out, expected = run
    dataset = COCO(out / "coco.json")
    assert [image["file_name"] for image in dataset.dataset["images"]] == NAMES
    assert len(dataset.anns) == len(expected)
    for row in dataset.anns.values():
        object_id, t = row["track_id"], row["image_id"] - 1
        result, visible = expected[object_id, t], VISIBLE[object_id][t]
        np.testing.assert_array_equal(dataset.annToMask(row), result.mask)
        np.testing.assert_array_equal(coco_mask.decode(row["visible_mask"]), visible)
        assert (row["bbox"], row["area"]) == (get_xywh(result), result.mask.sum())
        assert dataset.cats[row["category_id"]]["name"] == CLASSES[object_id][1]
        assert row["score"] == (get_score(t) if visible.any() else row["attributes"]["confidence"])
        assert row["attributes"] == {
            "track_id": object_id,
            "confidence": round(result.confidence, 3),
            "occluded": is_occluded(result, object_id, t),
            "visibility": round(result.visible_fraction, 4),
        }


def test_mot_loads_in_motmetrics(run):
    out, expected = run
    table = motmetrics.io.loadtxt(out / "mot.txt", "mot16", min_confidence=-1)
    labels = (out / "labels.txt").read_text(encoding="utf-8").splitlines()
    assert len(table) == len(expected)
    for (object_id, t), result in expected.items():
        *box, confidence, number, visibility = table.loc[t + 1, object_id].tolist()
        assert box == get_xywh(result) and visibility == round(result.visible_fraction, 4)
        assert (number, labels[int(number) - 1]) == CLASSES[object_id]
        assert confidence == (get_score(t) if VISIBLE[object_id][t].any() else 1)


def test_youtube_vis(run):
    out, expected = run
    document = json.loads((out / "youtube-vis.json").read_text())
    assert document["videos"][0]["file_names"] == [f"clip/{name}" for name in NAMES]
    assert [(x["id"], x["category_id"]) for x in document["annotations"]] == [(4, 3), (9, 1)]
    track = document["annotations"][1]
    assert track["score"] == pytest.approx(0.31)
    for t in range(FRAME_COUNT):
        result = expected.get((9, t))
        assert track["segmentations"][t] == (result and encode_rle(result.mask))
        assert track["visible_masks"][t] == (result and encode_rle(VISIBLE[9][t]))
        assert track["bboxes"][t] == (result and get_xywh(result))


def test_cvat_tracks_end_with_an_outside_box(run):
    out, expected = run
    tracks = ElementTree.parse(out / "cvat.xml").findall("track")
    assert [(int(x.get("id")), x.get("label")) for x in tracks] == [
        (k, CLASSES[k][1]) for k in (4, 9)
    ]
    boxes = {(int(x.get("id")), int(box.get("frame"))): box for x in tracks for box in x}
    ends = {(k, t + 1) for k, t in expected if (k, t + 1) not in expected and t + 1 < FRAME_COUNT}
    assert ends and {pair for pair, box in boxes.items() if box.get("outside") == "1"} == ends
    for pair, result in expected.items():
        assert [int(boxes[pair].get(x)) for x in ("xtl", "ytl", "xbr", "ybr")] == [*result.box]


WITH_DATUMARO = """
import json, sys, datumaro
dataset = datumaro.Dataset.import_from(*sys.argv[1:3])
labels = dataset.categories()[datumaro.AnnotationType.label]
print(json.dumps([
    {"item": item.id, "label": labels[x.label].name, **x.attributes}
    | ({"area": int(x.image.sum())} if hasattr(x, "image") else {"size": x.get_bbox()[2:]})
    for item in dataset for x in item.annotations
]))
dataset.export(sys.argv[3], "coco_instances")
"""


@pytest.fixture(scope="module")
def datumaro(tmp_path_factory):
    """Installed separately, because it needs older versions of Pillow and OpenCV."""
    directory = tmp_path_factory.mktemp("datumaro")
    python("-m", "pip", "install", "--no-compile", "--target", directory, "datumaro==1.13.12")
    options = {"env": {"PYTHONPATH": str(directory)}}

    def read(path, form, exported):
        if form == "coco_instances":  # Datumaro requires COCO's directory layout.
            root = tmp_path_factory.mktemp("coco")
            for name in ("annotations", "images/default"):
                (root / name).mkdir(parents=True)
            path = shutil.copy(path, root / "annotations/instances_default.json").parents[1]
        return json.loads(python("-S", "-c", WITH_DATUMARO, path, form, exported, **options).stdout)

    return read


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [("coco.json", "coco_instances"), ("cvat.xml", "cvat"), ("mot.txt", "mot_seq")],
)
def test_datumaro_keeps_tracks_classes_and_occlusion(run, datumaro, tmp_path, name, form):
    (out, expected), imported_keys = run, set()
    for shape in (x for x in datumaro(out / name, form, tmp_path) if not x.get("outside")):
        t = int(shape["item"].replace("_", " ").split()[-1]) - (form == "mot_seq")
        result = expected[object_id := shape["track_id"], t]
        imported_keys.add((object_id, t))
        assert shape["label"] == CLASSES[object_id][1]
        assert shape["visibility"] == round(result.visible_fraction, 4)
        # MOT has no flag, so Datumaro marks only fully hidden objects as occluded.
        expected_occluded = (
            result.state == "hidden" if form == "mot_seq" else is_occluded(result, object_id, t)
        )
        assert shape["occluded"] == expected_occluded
        assert shape.get("area") == result.mask.sum() or shape["size"] == get_xywh(result)[2:]
    assert imported_keys == expected.keys()


@pytest.mark.slow
def test_coco_round_trips_through_datumaro(run, datumaro, tmp_path):
    out, expected = run
    datumaro(out / "coco.json", "coco_instances", tmp_path)
    exported_dataset = COCO(path := next(tmp_path.rglob("*.json")))
    clip = runtime.open_clip(out.parent / "clip", path)
    masks, annotations = clip.arrays()[1], clip.masks.annotations
    assert len(exported_dataset.anns) == len(expected)
    for row in exported_dataset.anns.values():
        object_id, t = row["attributes"]["track_id"], row["image_id"] - 1
        # Datumaro converts masks to polygons, and writes none for a very thin mask.
        expected_mask = (
            exported_dataset.annToMask(row) if row["segmentation"] else expected[object_id, t].mask
        )
        np.testing.assert_array_equal(masks[object_id][t], expected_mask)
        assert (
            annotations.categories[annotations.object_categories[object_id]]
            == CLASSES[object_id][1]
        )


def load_strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_propagated_and_unknown_values_are_marked(tmp_path, capsys, micro_bundle):
    """Object 2 is one pixel that the working resolution misses, so the model never sees it."""
    config = Bundle.open(micro_bundle).config
    model = tmp_path / "model"
    write_bundle(model, replace(config, crop_rule="remembered"), random_weights(config))
    frames, ids = np.zeros((9, 64, 1440, 3), np.uint8), np.zeros((9, 64, 1440), np.uint8)
    ids[[0, 1, 2, 6, 7, 8], 10:50, 600:680], ids[:, 0, 0] = 1, 2
    inputs, out = save_clip(tmp_path / "f", tmp_path / "m", frames, ids), tmp_path / "out"
    options = "--model", model, "--outputs", "coco,mot,youtube-vis,cvat"
    assert occjepa(capsys, "segment", *inputs, "-o", out, *options)[0] == 0

    document = [frame["objects"] for frame in load_strict_json(out / "tracks.json")["frames"]]
    assert [x["1"]["age"] for x in document] == [0, 0, 0, 1, 2, 1, 0, 0, 0]
    assert [x["1"]["held"] for x in document] == [False] * 3 + [True] * 3 + [False] * 3
    assert {(x["2"]["visible_fraction"], x["2"]["age"]) for x in document} == {(None, None)}
    rows = load_strict_json(out / "coco.json")["annotations"]
    assert [x["attributes"]["visibility"] for x in rows if x["track_id"] == 2] == [None] * 9
    assert (
        load_strict_json(out / "youtube-vis.json")["annotations"][1]["visibilities"] == [None] * 9
    )
    table = np.loadtxt(out / "mot.txt", delimiter=",")
    assert table[table[:, 1] == 2, 8].tolist() == [1] * 9
    assert ElementTree.parse(out / "cvat.xml").findall("track[@id='2']/box/attribute") == []


def test_zero_based_categories_and_video_frame_names(tmp_path, capsys, toy_bundle):
    names = [f"frame_{t:06d}.PNG" for t in range(2)]
    rows = [
        (t, {"category_id": 2 * k, "segmentation": encode_rle(IDS[t] == k + 1)})
        for t in (0, 1)
        for k in (0, 1)
    ]
    inputs = save_video(tmp_path / "v.mp4", FRAMES[:2]), save_coco(tmp_path / "a.json", names, rows)
    out = tmp_path / "out"
    assert occjepa(capsys, "segment", *inputs, "-o", out, "--model", toy_bundle)[0] == 0
    document = json.loads((out / "coco.json").read_text())
    assert [image["file_name"] for image in document["images"]] == names
    assert [row["category_id"] for row in document["annotations"]] == [0, 2, 0, 2]
    assert [x.split(",")[7] for x in (out / "mot.txt").read_text().split()] == ["1", "2"] * 2
    assert (out / "labels.txt").read_text() == "0\n2\n"


@given(st.integers(0, 999), *[st.integers(1, 40)] * 4, *[st.integers(-45, 45)] * 2)
def test_region_encoding_matches_full_frame_encoding(seed, height, width, rows, columns, x, y):
    cutout = np.random.default_rng(seed).random((rows, columns)) < seed % 4 / 3
    canvas = np.zeros((200, 200), bool)
    canvas[50 + y : 50 + y + rows, 50 + x : 50 + x + columns] = cutout
    expected, region = canvas[50 : 50 + height, 50 : 50 + width], Region(x, y, cutout)
    assert rle.encode(region.clip_to_frame(expected.shape), expected.shape) == encode_rle(expected)
    document = png.encode(region.clip_to_frame(expected.shape), expected.shape)
    np.testing.assert_array_equal(Image.open(io.BytesIO(document)), 255 * expected)
    # Pillow stops reading at the last pixel, but zlib checks the sum after it.
    assert len(zlib.decompress(document[41:-16])) == height * (width + 1)


def make_rectangle(x, y, width, height=20):
    return Region(x, y, np.ones((height, width), bool))


@pytest.mark.parametrize(
    ("amodal", "visible", "occluded", "fraction"),
    [
        (make_rectangle(0, 5, 40), make_rectangle(0, 5, 40), False, 1),
        (make_rectangle(0, 5, 40), make_rectangle(0, 5, 39), False, 0.975),
        (make_rectangle(0, 5, 40), make_rectangle(0, 5, 30), True, 0.75),
        (make_rectangle(-20, 5, 40), make_rectangle(0, 5, 20), False, 0.5),
    ],
)
def test_leaving_the_frame_lowers_visibility_but_is_not_occlusion(
    amodal, visible, occluded, fraction
):
    record = ObjectRecord(1, "visible", [], amodal, visible, (60, 80))
    assert (record.occluded, record.visible_fraction) == (occluded, fraction)


def test_overlay_opacity_of_visible_hidden_and_outline_pixels(run):
    record = ObjectRecord(
        1, "visible", [], make_rectangle(-10, 5, 50), make_rectangle(0, 5, 20), (60, 80)
    )
    change = draw_overlay(np.zeros((60, 80, 3), np.uint8), [record]).max(axis=2)
    np.testing.assert_array_equal(change > 0, make_rectangle(0, 5, 40).to_mask((60, 80)))
    assert change[15, [0, 10, 30, 39]].tolist() == [37, 37, 139, 255]
    with av.open(run[0] / "overlay.mp4") as video:
        assert len(list(video.decode(video=0))) == FRAME_COUNT


def test_output_benchmark_reports_timings():
    """The fake clock advances 0.25 s per reading, so every measurement takes 0.25 s."""
    clock = SimpleNamespace(perf_counter=itertools.count(step=0.25).__next__)
    with mock.patch("subprocess.run"), mock.patch("bench.outputs.time", clock):
        arguments = "--outputs --frames 2 --objects 2 --size 160x90 --repeats 1"
        report = dict(latency.output_figures(latency.parse(arguments.split())))
    assert {"write_coco_fps", "draw_overlay_ms", "churn_growth", "help_s"} < report.keys()
    assert report["size"] == "160x90" and report["files_coco_fps"] == 2 / 0.25
    assert (report["draw_overlay_ms"], report["churn_growth"], report["help_s"]) == (250, 1, 0.25)
