import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from runtime.adapters.ray import _layout
from tests.support import moving_discs
from tests.support.command import (
    list_files,
    occjepa,
    save_clip,
    save_version_1_results,
    wait_for_first_mask,
)


def make_dataset(root, level="", **lengths):
    for seed, (name, count) in enumerate(lengths.items()):
        directories = (root / kind / level / name for kind in ("JPEGImages", "Annotations"))
        save_clip(*directories, *moving_discs(count, seed=seed))
    return root


@pytest.mark.parametrize("level", ["", "480p"], ids=["YouTube-VOS", "DAVIS"])
def test_failed_sequence_is_reported_and_rerun_resumes(tmp_path, capsys, toy_bundle, level):
    root, out = make_dataset(tmp_path / "data", level, bear=2, cat=3, dog=2), tmp_path / "out"
    missing_mask = root / "Annotations" / level / "cat/00001.png"
    missing_mask.rename(tmp_path / "lost.png")
    command = "batch", root, "-o", out, "--model", toy_bundle
    status, output = occjepa(capsys, *command)
    assert status == 1 and "cat failed" in output and "00001 is missing" in output
    assert sorted(path.parent.name for path in out.glob("*/tracks.json")) == ["bear", "dog"]

    modified_time = (out / "bear/tracks.json").stat().st_mtime_ns
    (tmp_path / "lost.png").rename(missing_mask)
    status, output = occjepa(capsys, *command)
    assert status == 0 and "2 already done" in output and (out / "cat/tracks.json").exists()
    status, output = occjepa(capsys, *command, "--no-recrop")
    assert status == 1 and "--overwrite" in output
    assert (out / "bear/tracks.json").stat().st_mtime_ns == modified_time


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model", "differ in model"),
        ("precision", "differ in precision"),
        ("frame", "differ in inputs"),
        ("mask", "differ in inputs"),
        ("outputs", "differ in outputs"),
        ("result", "lack masks/1/00001.png"),
    ],
)
def test_resume_requires_identical_model_settings_and_inputs(
    tmp_path, capsys, toy_bundle, micro_bundle, change, message
):
    root, out = make_dataset(tmp_path / "data", bear=2), tmp_path / "out"
    model = shutil.copytree(toy_bundle, tmp_path / "model")

    def batch(*extra_options, data=root, bundle=model):
        return occjepa(
            capsys, "batch", data, "-o", out, "--model", bundle, "--no-recrop", *extra_options
        )

    assert batch("--precision", "fp32")[0] == 0
    moved = shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copy)
    assert "1 already done" in batch("--precision", "fp32", data=moved, bundle=toy_bundle)[1]
    options = ["--precision", "fp16" if change == "precision" else "fp32"]
    if change == "model":
        shutil.rmtree(model)
        shutil.copytree(micro_bundle, model)
    elif change in ("frame", "mask"):
        directory = root / ("JPEGImages" if change == "frame" else "Annotations") / "bear"
        shutil.copy2(directory / "00000.png", directory / "00001.png")
    elif change == "outputs":
        options += ["--overlay"]
    elif change == "result":
        (out / "bear/masks/1/00001.png").unlink()
    before = (out / "bear/tracks.json").read_text()
    status, output = batch(*options)
    assert status == 1 and message in output and (out / "bear/tracks.json").read_text() == before
    if change != "precision":  # which is slow to emulate
        assert batch(*options, "--overwrite")[0] == 0
        assert "1 already done" in batch(*options)[1]


def test_version_1_results_are_kept_but_not_resumed(tmp_path, capsys, toy_bundle):
    root, out = make_dataset(tmp_path / "data", bear=2, cat=2), tmp_path / "out"
    before = list_files(
        save_version_1_results(out / "bear", moving_discs(2)[1], model=toy_bundle.name)
    )
    command = "batch", root, "-o", out, "--model", toy_bundle
    status, output = occjepa(capsys, *command)
    assert status == 1 and "do not record which model" in output
    assert list_files(out / "bear") == before and (out / "cat/tracks.json").exists()
    assert occjepa(capsys, *command, "--overwrite")[0] == 0
    assert list_files(out / "bear") == list_files(out / "cat")


def test_invalid_or_ambiguous_layout_is_reported(tmp_path, capsys, toy_bundle):
    command = "batch", tmp_path, "--model", toy_bundle, "-o"
    assert "no JPEGImages" in occjepa(capsys, *command, tmp_path / "out")[1]
    make_dataset(tmp_path, "480p", bear=1)
    make_dataset(tmp_path, "1080p", bear=2)
    assert "480p, 1080p" in occjepa(capsys, *command, tmp_path / "out")[1]
    assert (
        "input directories"
        in occjepa(capsys, *command, tmp_path / "Annotations/480p", "--resolution", "480p")[1]
    )
    assert occjepa(capsys, *command, tmp_path / "out", "--resolution", "480p")[0] == 0
    assert list_files(tmp_path / "out/bear/masks") == ["1/00000.png"]


@pytest.mark.parametrize(
    ("nodes", "backend", "workers", "expected"),
    [
        ([{"CPU": 16, "GPU": 2}], "auto", None, (2, {"num_gpus": 1, "num_cpus": 8})),
        ([{"CPU": 18, "GPU": 2}], "auto", 4, (4, {"num_gpus": 0.5, "num_cpus": 4})),
        ([{"CPU": 2, "GPU": 1}], "auto", 4, (4, {"num_gpus": 0.25, "num_cpus": 0.5})),
        ([{"GPU": 1}], "auto", None, (1, {"num_gpus": 1, "num_cpus": 0})),
        (
            [{"CPU": 2}, {"CPU": 16, "GPU": 1}, {"CPU": 24, "GPU": 4}],
            "auto",
            None,
            (5, {"num_gpus": 1, "num_cpus": 6}),
        ),
        ([{"CPU": 16, "GPU": 2}], "cpu", 2, (2, {"num_cpus": 8})),
    ],
)
def test_ray_workers_divide_the_cpus_of_their_node(nodes, backend, workers, expected):
    ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": node} for node in nodes])
    assert _layout(ray, backend, workers) == expected


def test_batch_on_ray_states_the_license(tmp_path, capsys, monkeypatch, light_bundle):
    monkeypatch.setattr("runtime.adapters.ray.run_on_ray", lambda *_: [])
    options = "--model", light_bundle, "-o", tmp_path / "out", "--ray"
    _, output = occjepa(capsys, "batch", make_dataset(tmp_path / "data", bear=2), *options)
    assert f"Model {light_bundle} on Ray; license: 0BSD\n" in output


def get_lock_holder_pid(directory):
    rows = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return next(int(row[4]) for row in rows if row[5].endswith(f":{directory.stat().st_ino}"))


@pytest.mark.slow
def test_ray_survives_a_killed_worker(tmp_path, capsys, toy_bundle):
    root = make_dataset(tmp_path / "data", long=400, short=3)
    arguments = "batch", "--model", toy_bundle, root, "-o"
    command = [
        sys.executable,
        "-m",
        "runtime",
        *arguments,
        tmp_path / "ray",
        "--ray",
        "--workers",
        "2",
    ]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    with subprocess.Popen(command, env=environment) as process:
        wait_for_first_mask(process, tmp_path / "ray/long")
        os.kill(get_lock_holder_pid(tmp_path / "ray/long"), signal.SIGKILL)
        assert not (tmp_path / "ray/long/tracks.json").exists()
        assert process.wait(300) == 0
    assert occjepa(capsys, *arguments, tmp_path / "local")[0] == 0
    assert list_files(tmp_path / "ray") == list_files(tmp_path / "local")
    for name in ("long", "short"):
        assert (tmp_path / "ray" / name / "mot.txt").read_text() == (
            tmp_path / "local" / name / "mot.txt"
        ).read_text()
