"""`base` and `edge` with their trained weights, which need no download."""

from functools import cache

import numpy as np
import pytest

import runtime
from bench.gpu_sections import compare_with_cpu
from runtime.backends import cuda
from runtime.demo_scene import draw_scene
from runtime.evaluation.scores import Scores, iou
from runtime.model.catalog import find_model
from tests.support import python

MODELS = "base", "edge"
SCENE = draw_scene()
IMAGE = np.s_[3:4]


@cache
def segment_scene(model, precision):
    with runtime.Engine(model, "cpu", precision) as engine:
        with engine.stream() as stream:
            pairs = zip(SCENE.frames, SCENE.visible, strict=True)
            results = [x for pair in pairs for x in stream.push(*pair)] + stream.flush()
        return {
            "clip": engine.segment(SCENE.frames, SCENE.visible)[1].masks,
            "image": engine.segment(SCENE.frames[IMAGE], SCENE.visible[IMAGE])[1].masks,
            "stream": np.stack([x.objects[1].mask for x in results]),
        }


@pytest.mark.parametrize("mode", ["clip", "image", "stream"])
@pytest.mark.parametrize("model", MODELS)
def test_the_default_precision_completes_a_drawn_scene_as_fp32_does(model, mode):
    masks, scores = segment_scene(model, "auto")[mode], Scores()
    frames = IMAGE if mode == "image" else np.s_[:]
    scores.add(masks, SCENE.visible[frames], SCENE.complete[frames])
    assert scores.miou > 92 and scores.hidden_iou > 75
    assert iou(masks, segment_scene(model, "fp32")[mode]) > 0.99


def test_the_demo_runs_offline_with_an_empty_cache(tmp_path):
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    printed = python("-m", "runtime", "demo", env=environment, cwd=tmp_path)
    assert "license: CC-BY-NC-4.0" in printed.stdout + printed.stderr
    assert (tmp_path / "occjepa-demo" / "overlay.mp4").stat().st_size > 10_000
    assert not (tmp_path / "hub").exists()


@pytest.mark.parametrize("model", [pytest.param("base", marks=pytest.mark.slow), "edge"])
def test_the_fake_gpu_graphs_give_the_cpu_masks(gpu, monkeypatch, model):
    monkeypatch.setattr(cuda, "largest_batch", lambda *_: 1)
    errors = dict(compare_with_cpu(find_model(model), SCENE, ("fp32",)))
    assert len(errors) == 6 and max(errors.values()) < 1e-4
