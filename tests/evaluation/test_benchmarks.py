import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools import mask as coco

from runtime.cli import common
from runtime.evaluation.diffusion_vas import SailVos, TaoAmodal
from runtime.evaluation.movi import RenderedBenchmark, compute_crop_mask
from runtime.evaluation.scores import Scores
from tests.support import moving_discs
from tests.support.command import occjepa
from tests.support.files import encode_rle, save_images, to_palette_image


def make_columns(start, end):
    mask = np.zeros((256, 512), bool)
    mask[:, start:end] = True
    return mask


def test_scene_scores_match_known_values():
    scores, truth = Scores(), make_columns(0, 100)
    predicted = [make_columns(60, 80), make_columns(0, 0), make_columns(0, 0)]
    scores.add(
        predicted, [make_columns(0, 60), make_columns(0, 50), make_columns(0, 96)], [truth] * 3
    )
    assert scores.miou == pytest.approx((80 + 50 + 96) / 3)
    assert scores.hidden_iou == pytest.approx((50 + 0) / 2)  # the third is only 4% hidden


def test_flicker_matches_known_value():
    """A band moves 30 columns a frame. Its mask lacks 20 columns, then 20 again, then 5."""
    scores, starts = Scores(), (0, 30, 60)
    truth = [make_columns(x, x + 100) for x in starts]
    predicted = [make_columns(x, x + width) for x, width in zip(starts, (80, 80, 95), strict=True)]
    scores.add(predicted, predicted, truth)
    assert scores.flicker == pytest.approx((0 + 15) / 2)


def test_sail_vos_metrics_match_known_values():
    """The image's top and bottom do not erode, so a band loses two columns on each side."""
    scores, truth = SailVos(), make_columns(10, 110)
    # 16 of 36 columns
    scores.score_frame(make_columns(10, 90), make_columns(10, 70), truth)
    # eroded to nothing: a miss
    scores.score_frame(make_columns(10, 73), make_columns(10, 70), truth)
    # the hidden part erodes to nothing
    scores.score_frame(make_columns(0, 0), make_columns(10, 106), truth)
    expected = {
        "mIoU": (80 + 63 + 96) / 3,
        "mIoU_occ": 100 * 16 / 36,
        "mIoU_occ_fixed": 50 * 16 / 36,
    }
    assert scores.summarize() == pytest.approx(expected)


def test_tao_metrics_match_known_values():
    scores = TaoAmodal({})
    for width in (10, 5, 3, 0):  # an IoU of exactly 0.5 is not above 0.5
        scores.score_frame([-4, 2, width, 8], [-4, 2, 10, 8])
    assert scores.summarize() == {"AP25": 75, "AP50": 25, "AP75": 25}


def test_eval_command_on_scenes_sail_vos_and_tao(tmp_path, capsys, toy_bundle, engine):
    frames, ids = moving_discs(3)
    track, visible = engine.segment(frames, ids)[1], ids == 1
    for name, images in {"frames": frames, "visible": visible, "amodal": track.masks}.items():
        save_images(tmp_path / "scenes/one" / name, images)
    command = "eval", "--model", toy_bundle, "--precision", "fp32", "--images", tmp_path / "scenes"
    assert '"miou": 100.0' in occjepa(capsys, *command, tmp_path / "scenes")[1]

    names, masks = [f"one/frames/{t:05d}.png" for t in range(3)], list(map(encode_rle, visible))
    sail = {"obj_id": 4, "image_ids": [7, 8, 9], "image_file_names": names, "visible_mask": masks}
    (tmp_path / "sail.json").write_text(
        json.dumps([sail | {"segmentation": list(map(encode_rle, track.masks))}])
    )
    assert (
        '"mIoU": 100.0'
        in occjepa(capsys, *command, tmp_path / "sail.json", "-o", tmp_path / "a")[1]
    )
    document = json.loads((tmp_path / "a/predictions.json").read_text())
    assert coco.decode(document["(8, 4)"]["diffvas_res_rle"]).shape == (256, 512)

    boxes = [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in track.boxes.tolist()]
    tao = {"video_id": 5, "track_id": 32, "height": 60, "width": 80, "file_names": names}
    (tmp_path / "tao.json").write_text(
        json.dumps([tao | {"rles": [x["counts"] for x in masks], "amodal_bboxes": boxes}])
    )
    (tmp_path / "first.json").write_text('{"5": 30}')
    assert "--abs2rel" in occjepa(capsys, *command, tmp_path / "tao.json")[1]
    extra_options = "--abs2rel", tmp_path / "first.json", "-o", tmp_path / "b"
    assert '"AP75": 100.0' in occjepa(capsys, *command, tmp_path / "tao.json", *extra_options)[1]
    document = json.loads((tmp_path / "b/predictions.json").read_text())
    assert document["(5, '00001.png', '3')"] == {"diffvas_res_bbox": boxes[1]}


@pytest.fixture
def evaluate(capsys, monkeypatch):
    """Run `occjepa eval` with a fake model that extends the visible mask ten columns right."""

    def segment(frames, visible, recrop):
        run.calls.append((frames, recrop))
        masks = np.any([np.roll(visible, shift, axis=2) for shift in range(11)], axis=0)
        return {1: SimpleNamespace(masks=masks)}

    def run(*arguments):
        status, output = occjepa(capsys, "eval", *arguments)
        return json.loads(output.splitlines()[-1]) if status == 0 else output

    run.calls, model = [], SimpleNamespace(segment=segment)
    monkeypatch.setattr(common, "load_engine", lambda *_: nullcontext(model))
    return run


def make_band(start, end, rows=slice(8, 16), shape=(32, 128)):
    mask = np.zeros(shape, bool)
    mask[rows, start:end] = True
    return mask


def save_scene(directory, visible, amodal):
    frames = [np.zeros((32, 128, 3), np.uint8)] * len(visible)
    for name, images in {"frames": frames, "visible": visible, "amodal": amodal}.items():
        save_images(directory / "scene" / name, images)
    return directory


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask,
        lambda mask: np.dstack([np.full((32, 128, 3), 255), 255 * mask]).astype(np.uint8),
        lambda mask: to_palette_image(3 * mask),
    ],
    ids=["plain", "alpha", "palette"],
)
def test_scene_scores_are_independent_of_mask_format(tmp_path, evaluate, encode):
    scenes = save_scene(tmp_path, [encode(make_band(0, 20))], [encode(make_band(0, 40))])
    assert evaluate(scenes) == {"miou": 75.0, "hidden_iou": 50.0}


def test_scene_objects_are_scored_separately(tmp_path, evaluate):
    visible, amodal = (
        make_band(0, 20) + 2 * make_band(40, 50),
        make_band(0, 40) + 2 * make_band(40, 60),
    )
    scenes = save_scene(tmp_path / "a", [to_palette_image(visible)], [to_palette_image(amodal)])
    assert evaluate(scenes) == {"miou": (75 + 100) / 2, "hidden_iou": (50 + 100) / 2}
    swapped = save_scene(
        tmp_path / "b", [to_palette_image(visible)], [to_palette_image(-amodal % 3)]
    )
    assert "the same ids in both" in evaluate(swapped)
    (scenes / "other/visible").mkdir(parents=True)
    assert "other/frames does not exist" in evaluate(scenes)


def test_score_without_frames_is_null(tmp_path, evaluate):
    scenes = save_scene(tmp_path / "a", [make_band(0, 10)], [make_band(0, 10)])
    assert evaluate(scenes, "-o", tmp_path / "out") == {"miou": 50.0, "hidden_iou": None}
    assert (tmp_path / "out/scores.json").read_text() == '{"miou": 50.0, "hidden_iou": null}'


def test_movi_metrics_match_known_values():
    scores, truth = RenderedBenchmark([]), make_band(0, 40)
    # half of the hidden part
    scores.score_frame(make_band(0, 30), make_band(0, 20), truth)
    scores.score_frame(truth, make_band(0, 20), truth)  # all of it, which is excluded
    scores.score_frame(truth, truth, truth)  # nothing is hidden, which counts as zero
    # all of 8 pixels, which falls just short of 1
    scores.score_frame(truth, make_band(0, 39), truth)
    assert scores.summarize() == pytest.approx({"mIoU": 375 / 4, "mIoU_occ": (50 + 0 + 100) / 3})


def test_crop_mask_matches_known_rectangle():
    """Rows 8 to 16 have their middle at 12, and columns 3 to 8 theirs at 5."""
    np.testing.assert_array_equal(
        compute_crop_mask(make_band(3, 8)), make_band(0, 11, slice(4, 21))
    )
    assert not compute_crop_mask(make_band(0, 0)).any()


def test_eval_command_on_movi(tmp_path, evaluate):
    video, lower = tmp_path / "test/12", slice(20, 28)
    amodal = [[make_band(0, 40)] * 3, [make_band(50, 70, lower)] * 3, [make_band(100, 120)] * 3]
    visible = [make_band(0, 20) + 2 * make_band(50, 54, lower) + 3 * make_band(100, 110)] * 2 + [
        0 * make_band(0, 0)
    ]
    save_images(video, [np.full((32, 128, 4), 200, np.uint8)] * 3, "rgba_full_{:05d}.png")
    save_images(video, map(to_palette_image, visible), "segmentation_full_{:05d}.png")
    for n, masks in enumerate(amodal):
        save_images(
            video, [to_palette_image(x * (n + 1)) for x in masks], f"segmentation_{n}_{{:05d}}.png"
        )
    instances = [{"bbox_frames": [0, 1]}, {"bbox_frames": [1]}, {"bbox_frames": [0, 1]}]
    metadata = {"metadata": {"num_frames": 3}, "instances": instances}
    (video / "metadata.json").write_text(json.dumps(metadata))
    np.save(tmp_path / "test/instance_list.npy", ["12-0", "12-1"])

    # The first has 30 of 40 columns, twice. The second has 14 of 20, of which 10 of 16 hidden.
    expected = {"mIoU": (75 + 75 + 70) / 3, "mIoU_occ": (50 + 50 + 62.5) / 3}
    assert evaluate(tmp_path) == evaluate(tmp_path / "test") == pytest.approx(expected, abs=0.005)
    # Cropped, the second is cut after column 56: 7 of 20 columns, and 3 of 16.
    expected = {"mIoU": (75 + 75 + 35) / 3, "mIoU_occ": (50 + 50 + 18.75) / 3}
    assert evaluate(tmp_path, "--cropped") == pytest.approx(expected, abs=0.005)
    frames, recrop = evaluate.calls[-1]
    assert recrop is False and not frames[2].any()
    np.testing.assert_array_equal(frames[0, ..., 0], 200 * make_band(48, 57, slice(16, 32)))
    (video / "segmentation_1_00002.png").unlink()
    assert "segmentation_1_00002.png: No such file" in evaluate(tmp_path)


def test_eval_command_on_kubric(tmp_path, evaluate):
    """At half size, 39 columns become 20. Of 24 frames, 6 are wholly hidden, and 12 are empty."""
    visible, amodal, empty = (make_band(0, end, shape=(512, 512)) for end in (39, 80, 0))
    directories = {
        "origin_rgb": [empty] * 24,
        "visible_mask": [visible] * 6 + [empty] * 18,
        "amodal_mask": [amodal] * 12 + [empty] * 12,
    }
    for name, images in directories.items():
        save_images(tmp_path / "7" / name, images, "{:02d}.png")
    (tmp_path / "val.json").write_text('["7"]')
    assert evaluate(tmp_path) == {"mIoU": 75 / 2, "mIoU_occ": 50 / 2}
    assert evaluate.calls[0][0].shape == (24, 256, 256, 3)
    assert "apply only to scenes" in evaluate(tmp_path, "--every", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{", "not JSON"),
        ("{}", "a list of sequences"),
        ('[{"obj_id": 1}]', "no list named 'image_ids'"),
    ],
)
def test_invalid_annotation_files_are_reported(tmp_path, evaluate, text, message):
    (tmp_path / "a.json").write_text(text)
    assert message in evaluate(tmp_path / "a.json")
