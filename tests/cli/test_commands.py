import errno
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import av
import motmetrics
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import runtime
from runtime import choices
from runtime.backends import choose
from runtime.model import catalog
from tests.support import REFERENCE, moving_discs, python
from tests.support.command import (
    list_files,
    occjepa,
    save_clip,
    save_version_1_results,
    wait_for_first_mask,
)
from tests.support.files import save_images, save_video

FRAMES, IDS = moving_discs(5, 2, (61, 83))


@pytest.fixture
def segment(tmp_path, toy_bundle, capsys):
    inputs = save_clip(tmp_path / "frames [red] é", tmp_path / "ids", FRAMES, IDS)
    options = "--model", toy_bundle, "--precision", "fp32"

    def run(*extra_options, inputs=inputs, output=tmp_path / "out"):
        return occjepa(capsys, "segment", *inputs, "-o", output, *options, *extra_options)

    run.inputs, run.options = inputs, options
    return run


def test_outputs_match_engine_results(segment, engine, tmp_path):
    status, output_text = segment("--overlay")
    assert status == 0 and "Objects found: 1, 2" in output_text and "5/5" in output_text
    out = tmp_path / "out"
    document, coco = json.loads((out / "tracks.json").read_text()), COCO(out / "coco.json")
    mot = motmetrics.io.loadtxt(out / "mot.txt", "mot15-2D")
    round_tripped = runtime.open_clip(segment.inputs[0], out / "coco.json").arrays()[1]
    assert (document["version"], document["ids"], document["width"]) == (2, [1, 2], 83)
    for object_id, track in engine.segment(FRAMES, IDS).items():
        for t, (mask, box) in enumerate(zip(track.masks, track.boxes.tolist(), strict=True)):
            np.testing.assert_array_equal(
                Image.open(out / f"masks/{object_id}/{t:05d}.png"), 255 * mask
            )
            (annotation,) = (x for x in coco.imgToAnns[t + 1] if x["track_id"] == object_id)
            np.testing.assert_array_equal(coco.annToMask(annotation), mask)
            np.testing.assert_array_equal(round_tripped[object_id][t], mask)
            entry = document["frames"][t]["objects"][str(object_id)]
            assert (entry["box"], entry["state"]) == (box, "visible")
            assert entry["visible_fraction"] == round(track[t].visible_fraction, 4)
            size = [box[2] - box[0], box[3] - box[1]]
            assert mot.loc[t + 1, object_id].tolist()[:4] == [*box[:2], *size] == annotation["bbox"]
    with av.open(out / "overlay.mp4") as video:
        assert len(list(video.decode(video=0))) == 5


def test_every_selects_video_frames(segment, tmp_path):
    inputs = (
        save_video(tmp_path / "v.mp4", FRAMES),
        save_images(tmp_path / "m", IDS == 2, "m{}.png"),
    )
    assert segment("--every", 2, "--no-recrop", inputs=inputs)[0] == 0
    assert list_files(tmp_path / "out/masks") == ["1/00000.png", "1/00002.png", "1/00004.png"]


def test_frame_range_matches_engine_on_those_frames(segment, engine, tmp_path):
    expected = engine.segment(FRAMES[1:4:2], IDS[1:4:2])[2].boxes.tolist()
    for options in (["--frames", "1:4", "--every", 2], ["--frames", "1::2", "--every", 5]):
        assert segment(*options, "--overwrite")[0] == 0
        document = json.loads((tmp_path / "out/tracks.json").read_text())["frames"]
        assert [(x["index"], x["name"]) for x in document] == [(1, "00001"), (3, "00003")]
        assert [x["objects"]["2"]["box"] for x in document] == expected
    assert (tmp_path / "out/mot.txt").read_text().startswith("2,1,")


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--frames", "3", "START:STOP"),
        ("--frames", "3:3", "START:STOP"),
        ("--frames", "-2:", "START:STOP"),
        ("--frames", "5:", "has 5 frames"),
        ("--outputs", "coco,gif", "not 'gif'"),
    ],
)
def test_invalid_options_are_reported(segment, option, value, message):
    status, output_text = segment(option, value)
    assert status == 1 and message in output_text


def test_control_characters_in_names_are_escaped(segment, tmp_path):
    masks = save_images(tmp_path / "m" / "\x1b[2J[red]cat", IDS == 1).parent
    assert "1 (\\x1b[2J[red]cat)" in segment("--no-recrop", inputs=(segment.inputs[0], masks))[1]
    assert "\\x1b[2J does not exist" in segment("--overwrite", inputs=("\x1b[2J", masks))[1]


def test_help_imports_no_heavy_modules():
    script = (
        "import sys; from runtime.cli.main import app\n"
        "for words in ([], ['segment'], ['track'], ['batch'], ['eval'], ['doctor']):\n"
        "    app([*words, '--help'], standalone_mode=False)\n"
        "print(sorted({'torch', 'numpy', 'av', 'PIL'} & sys.modules.keys()))"
    )
    output_text = python("-c", script).stdout
    assert "--mask-kind" in output_text and output_text.endswith("[]\n")
    cli_choices = choices.DEFAULT_MODEL, choices.BACKENDS, choices.PRECISIONS
    assert cli_choices == (catalog.DEFAULT_MODEL, choose.BACKENDS, choose.PRECISIONS)
    assert all(getattr(runtime, name).__name__ == name for name in runtime.__all__)


def test_overwriting_removes_only_what_a_run_wrote(segment, tmp_path):
    out = tmp_path / "out"
    segment("--overlay", "--outputs", "masks,cvat,mot")
    user_files = [".partial/a.png", "coco.json", "masks/1/a.png", "masks/notes.txt", "overlay.mp4"]
    for name in user_files:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("user data")
    assert "coco.json exists" in segment("--overwrite")[1]
    shorter_inputs = save_clip(tmp_path / "f", tmp_path / "m", FRAMES[:1], IDS[:1] == 1)
    assert segment("--overwrite", "--outputs", "masks", inputs=shorter_inputs)[0] == 0
    assert list_files(out) == sorted([*user_files, "masks/1/00000.png", "tracks.json"])
    assert not (out / "masks/2").exists()
    assert "overlay.mp4 exists" in segment("--overwrite", "--outputs", "overlay")[1]
    (out / "masks/1/00003.png").write_text("user data")
    assert "00003.png exists" in segment("--overwrite", "--outputs", "masks")[1]
    assert all(
        (out / name).read_text() == "user data" for name in [*user_files, "masks/1/00003.png"]
    )


def test_symlinks_and_stored_names_cannot_escape_output_directory(segment, tmp_path):
    out = tmp_path / "out"
    segment()
    (out / "masks").rename(tmp_path / "kept")
    (out / "masks").symlink_to(tmp_path / "kept")
    document = json.loads((out / "tracks.json").read_text())
    document["files"]["../kept/1/00000.png"] = None
    (out / "tracks.json").write_text(json.dumps(document))
    assert "masks exists" in segment("--overwrite")[1]
    assert segment("--overwrite", "--outputs", "none")[0] == 0
    assert len(list_files(tmp_path / "kept")) == 10


@pytest.mark.parametrize("overlay", [False, True])
def test_version_1_output_is_readable_and_overwritable(segment, tmp_path, overlay):
    out = save_version_1_results(tmp_path / "out", IDS == 1, overlay)
    (out / "overlay.mp4").write_text("owned by the run only if settings.overlay is true")
    read = runtime.open_clip(segment.inputs[0], out / "masks").arrays()[1]
    np.testing.assert_array_equal(read[7], IDS == 1)
    assert "--overwrite" in segment()[1]
    assert segment("--overwrite", "--outputs", "mot")[0] == 0
    assert list_files(out) == ["mot.txt", *["overlay.mp4"] * (not overlay), "tracks.json"]


def test_overwrite_is_required_and_removes_stale_results(segment, tmp_path):
    out = tmp_path / "out"
    segment("--overlay")
    (out / "notes.txt").write_text("user data")
    before = list_files(out)
    status, output_text = segment()
    assert status == 1 and "--overwrite" in output_text and list_files(out) == before
    shorter_inputs = save_clip(tmp_path / "f", tmp_path / "m", FRAMES[:1], IDS[:1] == 1)
    assert segment("--overwrite", inputs=shorter_inputs)[0] == 0
    assert list_files(out) == [
        "coco.json",
        "masks/1/00000.png",
        "mot.txt",
        "notes.txt",
        "tracks.json",
    ]


def test_inputs_and_unrelated_files_are_never_replaced(segment, tmp_path):
    frames, _ = segment.inputs
    masks = save_images(tmp_path / "masks", IDS)
    before = list_files(tmp_path)
    assert (
        "would replace the input"
        in segment("--overwrite", inputs=(frames, masks), output=tmp_path)[1]
    )
    assert "not a finished result" in segment("--overwrite", output=tmp_path)[1]
    assert "is a file" in segment(output=masks / "00000.png")[1]
    assert list_files(tmp_path) == before


def test_invalid_input_prints_one_line_and_writes_nothing(segment, tmp_path):
    frames, _ = segment.inputs
    for options in (["--backend", "tpu"], ["--model", "nothing"], ["--model", tmp_path]):
        status, output_text = segment(*options)
        assert status == 1 and output_text.splitlines()[-1].startswith("error: ")
    os.truncate(frames / "00004.png", 50)
    status, output_text = segment()
    assert status == 1 and f"error: cannot read {frames}/00004.png" in output_text
    assert not (tmp_path / "out").exists()


def test_full_disk_preserves_previous_results(segment, tmp_path, monkeypatch):
    segment()
    before, save, remaining_writes = list_files(tmp_path / "out"), Path.write_bytes, iter(range(3))

    def write_until_full(path, contents):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        save(path, contents)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    status, output_text = segment("--overwrite")
    assert (
        status == 1
        and "error: No space left" in output_text
        and list_files(tmp_path / "out") == before
    )


@pytest.mark.parametrize("rename_count", range(6))
def test_interrupted_publish_leaves_no_tracks_file(segment, tmp_path, monkeypatch, rename_count):
    segment("--no-recrop")
    rename, remaining_renames = Path.rename, iter(range(rename_count))

    def rename_until_exit(path, target):
        if next(remaining_renames, None) is None:
            raise SystemExit(137)
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_until_exit)
        assert segment("--overwrite", "--no-recrop")[0] == 137
    assert (tmp_path / "out/tracks.json").exists() == (rename_count == 0)
    assert segment("--no-recrop", *["--overwrite"] * (rename_count == 0))[0] == 0
    assert len(list_files(tmp_path / "out")) == 13


def test_killed_run_publishes_nothing_and_next_run_recovers(segment, tmp_path):
    inputs, out = save_clip(tmp_path / "f", tmp_path / "m", *moving_discs(700)), tmp_path / "out"
    command = [sys.executable, "-m", "runtime", "segment", *inputs, "-o", out, *segment.options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for_first_mask(process, out)
        assert "another run" in segment()[1]
        process.kill()
    assert [path.name for path in out.iterdir()] == [".occjepa-draft"]
    assert segment()[0] == 0 and len(list_files(out)) == 13


def test_oversized_frames_are_rejected_under_a_memory_limit(segment, tmp_path):
    directory = save_images(tmp_path / "huge", [Image.new("1", (13000, 13000))])
    completed = python(
        *("-m", "runtime", "segment", directory, directory, "-o", tmp_path / "out"),
        check=False,
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30)),
    )
    assert (
        completed.returncode == 1
        and completed.stderr.count("\n") == 1
        and "limit" in completed.stderr
    )


def test_segment_reports_out_of_memory(segment, monkeypatch):
    monkeypatch.setattr("runtime.pipeline.stages.Stages.infer", lambda *_: torch.empty(1 << 50))
    status, output_text = segment()
    assert status == 1 and "too little memory" in output_text


def test_segment_reports_download_failure(segment, tmp_path):
    command = "-m", "runtime", "segment", *segment.inputs, "-o", tmp_path / "out"
    command += "--model", "vitl-128"
    completed = python(
        *command, check=False, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    )
    assert completed.returncode == 1 and completed.stderr.startswith(
        "error: could not download the backbone"
    )


@pytest.mark.parametrize(("bundle", "expected"), [("light_bundle", "0BSD"), ("toy_bundle", None)])
def test_engine_and_model_line_state_the_license(segment, capsys, request, bundle, expected):
    model = request.getfixturevalue(bundle)
    with runtime.Engine(model, "cpu", "fp32") as engine:
        assert engine.license == expected
    suffix = f"; license: {expected or 'not stated'}\n"
    assert f"Model {model} on cpu, in fp32{suffix}" in segment("--model", model)[1]
    assert f"{model}{suffix}" in occjepa(capsys, "doctor", "--model", model)[1]


@pytest.mark.parametrize("command", ["build", "export"])
def test_build_and_export_state_the_license(tmp_path, capsys, light_bundle, command):
    """The model line precedes the work, which the invalid precision prevents."""
    options = ["-o", tmp_path / "out"] if command == "export" else []
    _, output_text = occjepa(
        capsys, command, "--model", light_bundle, "--precision", "none", *options
    )
    assert output_text.startswith(f"Model {light_bundle}; license: 0BSD\n")


def test_demo_convert_and_doctor(tmp_path, capsys, monkeypatch, toy_bundle):
    monkeypatch.chdir(tmp_path)
    files = "--backbone", REFERENCE / "backbone.pt", "--adapter", REFERENCE / "adapter.pt"
    assert occjepa(capsys, "convert", *files, "-o", "tiny")[0] == 0
    status, output_text = occjepa(capsys, "doctor", "--model", "tiny")
    assert status == 0 and "backend cpu" in output_text and "Next step" in output_text
    for directory in ("occjepa-demo", "occjepa-demo-2"):
        status, output_text = occjepa(capsys, "demo", "--model", toy_bundle)
        assert (
            status == 0
            and "IoU" in output_text
            and list_files(tmp_path / directory) == ["overlay.mp4"]
        )


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "specify the objects"),
        (["--box", "1,2,3,4", "--boxes", "a.txt"], "specify the objects"),
        (["--box", "1,2,3"], "X1,Y1,X2,Y2"),
        (["--point", "90,5"], "outside"),
        (["--box", "9,9,3,3"], "empty"),
    ],
)
def test_invalid_prompts_are_reported(segment, capsys, tmp_path, prompt, message):
    status, output_text = occjepa(
        capsys, "track", segment.inputs[0], "-o", tmp_path / "out", *prompt
    )
    assert status == 1 and message in output_text
