"""The architecture of `edge` and `base`, with small random weights, on every backend."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import runtime
from bench.baselines import PlainPipeline
from bench.onnx_baseline import OnnxModel
from bench.plain_light_model import PlainLightModel
from bench.workload import draw_workload, job_flops
from runtime.backends.plan_store import timings
from runtime.evaluation.scores import iou
from runtime.export import compile as compiler
from runtime.export.build import build_plans
from runtime.export.onnx_files import export_onnx
from runtime.kernels.crop import tubelet_rows
from runtime.model.backbone import image_encoder_weights
from runtime.model.bundle import Bundle
from runtime.model.network import build_network
from runtime.model.observer import ImageEncoder
from runtime.model.probe import probe_inputs
from runtime.model.wiring import Wiring
from tests.support import assert_same_track, moving_discs, stub_gpu, stub_tensorrt
from tests.test_tensorrt import rtx_build

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(light_bundle):
    return Bundle.open(light_bundle)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    export_onnx(model, folder := tmp_path_factory.mktemp("light") / "onnx")
    return folder


@pytest.fixture(scope="module")
def expected(model):
    clip = moving_discs(model.config.window)
    with runtime.Engine(model, "cpu", "fp32") as engine:
        return clip, engine.segment(*clip)[1]


def test_its_logits_are_those_of_the_plain_model_and_of_its_export(model, exported):
    pixels, (mask, half, _, kept, rank, counts) = probe_inputs(model.config, torch.float32)
    kept, side = kept[:, : int(counts)], model.config.crop_size // 16
    assert 1 < kept.shape[1] < model.config.tokens - 1
    patches = pixels.view(-1, side, side, 3, 2, 16, 16).permute(0, 4, 3, 1, 5, 2, 6)
    inputs = patches.reshape(-1, 3, 16 * side, 16 * side), mask[0], half[0], kept[0].long()
    ours = Wiring(build_network(model.config, model.weights()))(pixels, kept, rank, mask, half)
    for other in (PlainLightModel(model, torch.float32, CPU), OnnxModel(model, exported)):
        torch.testing.assert_close(other(*inputs), ours.flatten(0, 1), atol=5e-4, rtol=0)


def test_the_whole_job_is_the_plain_pipelines(model):
    model = replace(model, config=replace(model.config, crop_rule="smoothed"))
    work = draw_workload(2 * model.config.window, 1, (450, 800))
    masks, boxes = PlainPipeline(PlainLightModel(model, torch.float32, CPU))(work)[1]
    with runtime.Engine(model, "cpu", "fp32") as engine:
        track = engine.segment(work.frames, work.visible)[1]
    assert iou(track.masks, masks) >= 0.999 > iou(track.masks, work.visible[1])
    np.testing.assert_allclose(track.boxes, boxes, atol=1)


def test_the_image_encoder_is_dinov2_on_shrunken_patches(model, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config, stack = model.config, model.config.observer.stack
    sizes = {"hidden_size": stack.width, "num_hidden_layers": stack.depth, "num_attention_heads": 1}
    theirs = Dinov2Model(Dinov2Config(**sizes, mlp_ratio=2, image_size=98, patch_size=14)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    side = config.crop_size // 16
    ours = ImageEncoder(config.observer, side**2)
    weights = image_encoder_weights(tmp_path / "model.safetensors", config)
    ours.load_state_dict({name.removeprefix("observer.image."): x for name, x in weights})

    rows = tubelet_rows(255 * torch.rand(1, 2, 3, config.crop_size, config.crop_size))
    patches = F.interpolate(rows.view(-1, 3, 2, 16, 16)[:, :, 0], 14, mode="bicubic")
    image = F.fold(patches.flatten(1).T[None], 14 * side, 14, stride=14)
    states = theirs(image, output_hidden_states=True).hidden_states
    wanted = [F.layer_norm(states[x + 1][:, 1:], (stack.width,)) for x in config.observer.levels]
    torch.testing.assert_close(ours(rows), torch.cat(wanted, -1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_short_clip_is_a_short_window_on_a_cpu(model, count):
    frames, visible = moving_discs(count)
    short = replace(model, config=replace(model.config, window=count + count % 2))
    with runtime.Engine(model, "cpu", "fp32") as engine, engine.record_jobs() as jobs:
        track = engine.segment(frames, visible, False)[1]
    with runtime.Engine(short, "cpu", "fp32") as engine:
        assert_same_track(track, engine.segment(frames, visible, False)[1], 0.999)
    assert max(jobs[0].token_counts) < short.config.tokens and job_flops(model.config, jobs) > 0


def test_it_runs_in_cuda_graphs(gpu, model, expected):
    with runtime.Engine(model, "cuda", "fp32") as engine:
        assert_same_track(engine.segment(*expected[0])[1], expected[1])


def assert_stills_match_a_cpus(model, engine, least):
    frames, ids = moving_discs(1, objects=3)
    with runtime.Engine(model, "cpu", "fp32") as cpu, engine.record_jobs() as jobs:
        # One pass, or the batches would depend on when the second is asked for.
        wanted, tracks = cpu.segment(frames, ids, False), engine.segment(frames, ids, False)
    assert sorted({len(job.tasks) for job in jobs}) == [1, 2]
    assert max(max(job.token_counts) for job in jobs) < model.config.grid_side**2
    for key, track in tracks.items():
        assert_same_track(track, wanted[key], least)


def test_a_still_is_one_tubelet_in_cuda_graphs_too(gpu, model):
    with runtime.Engine(model, "cuda", "fp32") as engine:
        assert_stills_match_a_cpus(model, engine, 0.999)


def with_window(model, window):
    return replace(model, config=replace(model.config, window=window, crop_rule="smoothed"))


def streamed(engine, frames, ids, lookahead=0):
    """Each frame's probabilities, by object. No two windows' tasks can share a job."""
    with engine.stream(4, lookahead, recrop=False) as stream:
        done = []
        for count, pair in enumerate(zip(frames, ids, strict=True), 1):
            done += stream.push(*pair)
            while len(done) < (count - lookahead) // 4 * 4:
                done += stream.poll(60)
        done += stream.flush()
    return [{key: x.probability for key, x in result.objects.items()} for result in done]


def standing_disc(count):
    frames = np.random.default_rng(0).integers(0, 256, (count, 60, 80, 3), np.uint8)
    return frames, moving_discs(1)[1].repeat(count, axis=0)


@pytest.mark.parametrize("lookahead", [0, 2, 8])
def test_a_stream_encodes_its_new_frames_as_a_window_of_their_own(model, lookahead):
    frames, ids = standing_disc(12 + lookahead)
    ids[:8] = ids[12:] = 0
    with runtime.Engine(with_window(model, 12), "cpu", "fp32") as engine:
        got = streamed(engine, frames, ids, lookahead)[8:12]
    with runtime.Engine(with_window(model, 4), "cpu", "fp32") as engine:
        wanted = engine.segment(frames[8:12], ids[8:12], False)[1]
    np.testing.assert_allclose([x[1] for x in got], [x.probability for x in wanted], atol=1e-4)


def test_a_stream_still_sees_the_masks_of_its_old_frames_but_not_their_pixels(model):
    frames, ids = standing_disc(12)
    darkened, holed = frames.copy(), ids.copy()
    darkened[:8], holed[:8, 26:34] = 0, 0
    with runtime.Engine(with_window(model, 12), "cpu", "fp32") as engine:
        plain, dark, with_holes = (
            streamed(engine, *x)[-1][1] for x in ((frames, ids), (darkened, ids), (frames, holed))
        )
    assert (dark == plain).all() and np.abs(with_holes - plain).max() > 0.01


def test_a_stream_runs_excerpts_in_cuda_graphs_too(gpu, model):
    model, clip = with_window(model, 12), moving_discs(18, objects=3)
    with runtime.Engine(model, "cpu", "fp32") as engine:
        wanted = streamed(engine, *clip, 2)
    with runtime.Engine(model, "cuda", "fp32") as engine, engine.record_jobs() as jobs:
        got = streamed(engine, *clip, 2)
    for ours, theirs in zip(got[8:], wanted[8:], strict=True):  # the first windows are short
        assert np.abs(np.subtract([*ours.values()], [*theirs.values()])).mean() < 1e-5
    batches = {(len(job.tasks), job.tasks[0].subwindow_start) for job in jobs}
    assert batches >= {(2, 6), (1, 6), (2, 8)}
    flops = [job_flops(model.config, [job]) for job in jobs if len(job.tasks) == 1]
    assert flops[-1] < flops[1] / 2


@pytest.mark.slow
def test_it_runs_on_tritons_kernels_in_fp16(gpu, model, expected, monkeypatch, wide_products):
    stub_gpu.use_triton(monkeypatch)
    with runtime.Engine(model, "cuda") as engine:
        assert engine.precision == "fp16"
        assert_same_track(engine.segment(*expected[0])[1], expected[1], 0.95)
        assert_stills_match_a_cpus(model, engine, 0.95)


def test_it_runs_as_tensorrt_engines(gpu, model, expected, exported, monkeypatch, tmp_path):
    monkeypatch.setenv("OCCJEPA_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorrt", stub_tensorrt.module())
    monkeypatch.setattr(stub_tensorrt.ICudaEngine, "most_kept", model.config.tokens)
    monkeypatch.setattr(compiler, "import_compiler", lambda: None)
    monkeypatch.setattr(
        compiler, "compile_network", lambda _, name, *__: (exported / f"{name}.onnx").read_bytes()
    )
    assert min(timings(build_plans(model, "fp32", largest_batch=1)).values()) > 0
    with runtime.Engine(model, "tensorrt", "fp32") as engine:
        assert_same_track(engine.segment(*expected[0])[1], expected[1])


def test_its_manifest_states_its_licence(exported):
    assert json.loads((exported / "manifest.json").read_text())["licence"] == "0BSD"


@pytest.mark.slow
def test_tensorrt_builds_its_networks(exported, light_bundle):
    names = ["observer", "encoder", "predictor", "head"]
    for words in (("--onnx", exported), (light_bundle, "fp16")):
        assert [x["network"] for x in rtx_build(*words) if x["bytes"]] == names
