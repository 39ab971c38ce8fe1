"""Slow checks of the shipped models. The `vitl` ones download their backbone."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import runtime
from runtime.adapters.sam2_tracker import DEFAULT_SAM, Prompt, Sam2Tracker, load_sam
from runtime.demo_scene import draw_scene
from runtime.evaluation.scores import Scores, iou
from runtime.kernels.crop import DEVIATION, MEAN, tubelet_rows
from runtime.model.catalog import find_model, shipped_models
from runtime.model.encoder import Tokens
from runtime.model.network import build_network
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_encoder_matches_transformers():
    from transformers import VJEPA2Model

    model = find_model("vitl-128")
    theirs = VJEPA2Model.from_pretrained(
        model.backbone.repo, revision=model.backbone.revision, crop_size=128
    )
    colours = torch.from_numpy(draw_scene(6, (128, 128)).frames).permute(0, 3, 1, 2)[None].float()
    mean, deviation = torch.tensor([MEAN, DEVIATION])[..., None, None]
    with torch.no_grad():
        wanted = theirs.eval()(
            (colours / 255 - mean) / deviation, skip_predictor=True
        ).last_hidden_state
    rows, places = tubelet_rows(colours), torch.arange(192)[None]
    encoder = build_network(model.config, model.weights()).encoder
    (got,) = encoder.features(Tokens.context(rows, places))
    assert (got - wanted).norm() / wanted.norm() < 1e-4


@cache
def demo_masks(model, precision, frames):
    scene, part = draw_scene(), slice(*frames or [None])
    with runtime.Engine(model, "cpu", precision) as engine:
        return engine.segment(scene.frames[part], scene.visible[part], recrop=True)[1].masks


@pytest.mark.parametrize("model", shipped_models())
@pytest.mark.parametrize("frames", [None, (3, 4)], ids=["clip", "still"])
def test_a_shipped_model_completes_a_drawn_scene(model, frames):
    scene, part, scores = draw_scene(), slice(*frames or [None]), Scores()
    scores.add(demo_masks(model, "fp32", frames), scene.visible[part], scene.complete[part])
    assert scores.miou > 85 and scores.hidden_iou > 50


@pytest.mark.parametrize(
    ("model", "precision", "least"),
    [
        ("vitl-128", "bf16", 0.98),
        *(
            (model, precision, 0.98)
            for model in ("edge", "base")
            for precision in ("bf16", "fp16", "int8")
        ),
        ("vitl-128", "fp16", 0.98),
        ("vitl-128", "fp8", 0.97),
        ("vitl-256", "bf16", 0.98),
        ("vitl-256", "fp16", 0.98),
        ("vitl-256", "fp8", 0.97),
    ],
)
def test_faster_precisions_keep_the_masks(wide_products, record_property, model, precision, least):
    agreement = iou(demo_masks(model, precision, None), demo_masks(model, "fp32", None))
    record_property("iou", agreement)
    assert agreement >= least


def test_sam2_follows_a_box_in_flat_memory(monkeypatch):
    scene = draw_scene(4)
    model = load_sam(DEFAULT_SAM, "cpu")
    monkeypatch.setattr(model.config, "num_maskmem", 2)
    monkeypatch.setattr(model.config, "max_object_pointers_in_encoder", 2)
    tracker = Sam2Tracker(model, [Prompt((88, 125, 312, 290))], (360, 640))
    masks = np.stack([tracker(frame)[1] for frame in scene.frames])
    assert iou(masks, scene.visible) > 0.8
    assert len(tracker.session.processed_frames) == 1
    assert list(tracker.session.output_dict_per_obj[0]["non_cond_frame_outputs"]) == [2, 3]


@pytest.mark.parametrize(("source", "options"), [("wheel", []), ("git", ["--model", "vitl-128"])])
def test_the_demo_runs_from_an_install_outside_the_checkout(tmp_path, source, options):
    """Dependencies come from this environment, but nothing of this package does."""
    pip, target = [sys.executable, "-m", "pip", "-q"], tmp_path / "installed"
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", target, package], check=True)
    assert sorted(x.name for x in target.iterdir() if "dist-info" not in x.name) == [
        "bin",
        "runtime",
    ]
    paths = [str(target), str(Path(torch.__file__).parents[1])]
    script = (
        f"import runpy, sys; sys.path[:0] = {json.dumps(paths)}; sys.modules['triton'] = None; "
        f"sys.argv[1:] = {['demo', *options]}; "
        f"runpy.run_path({str(target / 'bin/occjepa')!r}, run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, text=True)
    assert "IoU" in printed and (tmp_path / "occjepa-demo/overlay.mp4").stat().st_size > 10_000
