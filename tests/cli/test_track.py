"""Tests of `occjepa track --boxes`. The fast tests replace SAM 2 with `BoxFiller`."""

import json

import numpy as np
import pytest

from runtime.adapters import sam2_tracker
from runtime.demo_scene import draw_scene
from runtime.evaluation.scores import iou
from runtime.io.annotations import rle
from tests.support import moving_discs
from tests.support.command import occjepa
from tests.support.fake_tracker import BoxFiller
from tests.support.files import save_coco, save_images, save_video, save_windows_text

FRAMES, _ = moving_discs(6)
# Frame, id, x, y, width, height, all from 0. Object 3 is missed once, and 8 enters later.
BOXES = [(0, 3, 4, 6, 20, 10), (1, 3, 6, 6, 20, 10), (3, 3, 9, 6, 20, 10)]
BOXES += [(2, 8, 70, 30, 20, 12), (3, 8, 60, 30, 20, 12), (4, 8, 50, 30, 20, 12)]
EXPECTED_BOXES = {
    (t, object_id): [x, y, min(x + w, 80), y + h] for t, object_id, x, y, w, h in BOXES
}
EXPECTED_BOXES[2, 3] = EXPECTED_BOXES[1, 3]


@pytest.fixture
def track(tmp_path, capsys, toy_bundle):
    def run(frames, *options):
        """Return the visible masks and annotations by (frame, id), or the output on failure."""
        arguments = "-o", tmp_path / "out", "--overwrite", "--model", toy_bundle, "--no-recrop"
        status, output = occjepa(capsys, "track", frames, *arguments, *options)
        if status:
            return output
        document = json.loads((tmp_path / "out/coco.json").read_text())
        rows = {(x["image_id"] - 1, x["track_id"]): x for x in document["annotations"]}
        shape = document["images"][0]["height"], document["images"][0]["width"]
        regions = {pair: rle.decode(row["visible_mask"], shape) for pair, row in rows.items()}
        return {pair: region for pair, region in regions.items() if region.area}, rows

    return run


@pytest.fixture
def track_with_fake(track, monkeypatch):
    monkeypatch.setattr(sam2_tracker, "load_sam", lambda *_: None)
    monkeypatch.setattr(sam2_tracker, "Sam2Tracker", BoxFiller)

    def run(*arguments):
        if isinstance(result := track(*arguments), str):
            return result
        return {
            k: [x.x, x.y, x.slices[1].stop, x.slices[0].stop] for k, x in result[0].items()
        }, result[1]

    return run


def format_mot(suffix=",0.75,2,-1,-1", boxes=BOXES):
    return "\n".join(
        f"{t + 1},{object_id},{x + 1}.0,{y + 1},{w},{h}{suffix}"
        for t, object_id, x, y, w, h in boxes
    )


@pytest.mark.parametrize(
    "text",
    [
        format_mot(),
        format_mot(boxes=BOXES[::-1]),
        format_mot().replace(",", " "),
        format_mot().replace(",", ";").replace(".", ","),
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,y,z\n" + format_mot(),
        format_mot(",0.75,2,0"),
        ",class,Track ID,frame,note,x,y,w,h,score\n"
        + "\n".join(
            f'0,2,{k},{t + 1},"a, b",{x + 1},{y + 1},{w},{h},.75' for t, k, x, y, w, h in BOXES
        ),
    ],
    ids=[
        "plain",
        "unsorted",
        "spaces",
        "semicolons",
        "header",
        "a detection's index last",
        "other columns",
    ],
)
def test_mot_boxes_start_and_end_tracks(tmp_path, track_with_fake, text):
    path = save_windows_text(tmp_path / "boxes.txt", text)
    visible, rows = track_with_fake(save_images(tmp_path / "frames", FRAMES), "--boxes", path)
    assert visible == EXPECTED_BOXES and (rows[4, 8]["category_id"], rows[4, 8]["score"]) == (
        2,
        0.75,
    )
    assert (tmp_path / "out/overlay.mp4").exists()


def test_coco_boxes_with_omitted_frame_and_frame_range(tmp_path, track_with_fake):
    rows = [
        (t, {"track_id": object_id, "bbox": [*box[:3], str(box[3])]})
        for t, object_id, *box in BOXES
    ]
    path = save_coco(tmp_path / "a.json", [f"{t}.jpg" for t in range(5)], rows, (60, 80))
    video = save_video(tmp_path / "v.mp4", FRAMES)
    assert track_with_fake(video, "--boxes", path, "--outputs", "coco")[0] == EXPECTED_BOXES
    assert not (tmp_path / "out/overlay.mp4").exists()
    expected = {(t - 3, object_id): box for (t, object_id), box in EXPECTED_BOXES.items() if t >= 3}
    assert track_with_fake(video, "--boxes", path, "--frames", "3:5")[0] == expected


def test_single_boxes_are_tracked_to_the_last_frame(tmp_path, track_with_fake):
    (path := tmp_path / "boxes.txt").write_text(format_mot("", BOXES[::3]))
    frames = save_images(tmp_path / "frames", FRAMES)
    assert track_with_fake(frames, "--boxes", path)[0].keys() == {(t, 3) for t in range(6)} | {
        (t, 8) for t in range(2, 6)
    }
    visible, _ = track_with_fake(frames, "--box", "4,6,24,16", "--frames", "4:")
    assert visible == {(0, 1): [4, 6, 24, 16], (1, 1): [4, 6, 24, 16]}


def test_ignored_and_occluded_ground_truth_boxes_are_not_prompts(tmp_path, track_with_fake):
    lines = (
        format_mot(",1,1,0.9"),
        format_mot(",0,7,1", [(0, 5, 1, 1, 9, 9)]),
        format_mot(",1,1,0.1", [(2, 3, 1, 1, 9, 9)]),
    )
    (path := tmp_path / "gt.txt").write_text("\n".join(lines))
    assert (
        track_with_fake(save_images(tmp_path / "frames", FRAMES), "--boxes", path)[0]
        == EXPECTED_BOXES
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no box"),
        ("1,-1,5,5,9,9,0.9", "run a tracker first"),
        ("1,1,5,5,9", "line 1"),
        ("1,1,5,,9,9,1,1", "line 1"),
        ("1,1,5,5,9,9\n1,1,6,6,9,9", "repeats object 1"),
        ("7,1,5,5,9,9", "count from 1 to 6"),
        ("1,1,500,5,9,9", "another size"),
        ("1,1,0.5,0.5,0.2,0.1", "from 0 to 1"),
        ("frame,id,x1,y1,x2,y2\n1,1,5,5,9,9", "must have the columns"),
    ],
)
def test_invalid_boxes_are_reported(tmp_path, track_with_fake, text, message):
    (path := tmp_path / "boxes.txt").write_text(text)
    assert message in track_with_fake(save_images(tmp_path / "frames", FRAMES), "--boxes", path)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_sam2_follows_tracked_boxes_through_a_gap(tmp_path, track):
    """The duck enters in the second frame, and the buoy leaves after it."""
    scene, lines = draw_scene(5), ["1,2,373,169,110,160", "2,2,373,169,110,160"]
    for t in (1, 2, 4):
        rows, columns = scene.visible[t].nonzero()
        box = columns.min() + 1, rows.min() + 1, np.ptp(columns) + 1, np.ptp(rows) + 1
        lines.append(",".join(map(str, (t + 1, 6, *box))))
    (path := tmp_path / "boxes.txt").write_text("\n".join(lines))
    visible, _ = track(save_images(tmp_path / "frames", scene.frames), "--boxes", path)
    assert visible.keys() == {(0, 2), (1, 2), (1, 6), (2, 6), (3, 6), (4, 6)}
    assert min(iou(visible[t, 6].to_mask((360, 640)), scene.visible[t]) for t in range(1, 5)) > 0.8
