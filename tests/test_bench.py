"""The benchmarks measure the same work on both sides, and count it rightly."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import runtime
from bench import accuracy, ceiling, gpu_check, gpu_sections, latency, measures
from bench.baselines import PlainPipeline
from bench.models import RandomModel
from bench.onnx_baseline import OnnxModel
from bench.plain_model import PlainModel
from bench.variants import timed_engine
from bench.workload import draw_workload, pass_flops
from runtime.evaluation.scores import iou
from runtime.model.bundle import Bundle
from runtime.model.config import PUBLISHED_SIZES
from runtime.model.network import empty_network
from tests.support import moving_discs, python
from tests.support.files import save_images, save_video


@pytest.mark.parametrize(
    ("bundle", "count", "steady"),
    [
        ("toy_bundle", 30, False),
        ("toy_bundle", 30, True),
        ("micro_bundle", 5, True),
        ("short_bundle", 11, True),
    ],
)
def test_the_plain_baseline_gives_the_runtimes_result(request, bundle, count, steady):
    model, work = Bundle.open(request.getfixturevalue(bundle)), draw_workload(count, 1, (450, 800))
    rule = "smoothed" if steady else "paper"
    model = replace(
        model, config=replace(model.config, crop_rule=rule, steadying="all" if steady else "none")
    )
    masks, boxes = PlainPipeline(PlainModel(model, torch.float32, torch.device("cpu")))(work)[1]
    with runtime.Engine(model, "cpu", "fp32") as engine:
        track = engine.segment(work.frames, work.visible)[1]
    assert iou(track.masks, masks) >= 0.999
    np.testing.assert_allclose(track.boxes, boxes, atol=1)


def test_flops_agree_with_the_paper_and_with_pytorchs_count():
    assert pass_flops(PUBLISHED_SIZES["vitG"], 461, 12) == pytest.approx(16.9e12, rel=0.01)
    config = PUBLISHED_SIZES["vitl-128"]
    network = empty_network(config).requires_grad_(False).to("meta")
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        network.encoder(
            torch.empty(1, 768, 1536),
            torch.empty(1, 100, 1536),
            torch.empty(1, 100, dtype=torch.int32),
        )
        network.predictor(torch.empty(1, 768, 384))
    assert 0.998 < pass_flops(config, 100, 0) / counter.get_total_flops() < 1


def benchmark(words):
    return latency.nested(latency.Benchmark(latency.parse(words.split())).figures())


def test_the_onnx_baseline_gives_the_plain_ones_result(short_bundle):
    model, work = Bundle.open(short_bundle), draw_workload(4, 1, (90, 160))
    plain = PlainModel(model, torch.float32, torch.device("cpu"))
    assert iou(*(PlainPipeline(x)(work)[1][0] for x in (OnnxModel(model), plain))) >= 0.999


def test_a_random_models_passes_keep_alike_numbers_of_tokens(micro_bundle):
    model = RandomModel(replace(Bundle.open(micro_bundle).config, crop_size=128), "random")
    with timed_engine(model, "cpu", "fp32") as engine:
        first, second = measures.latency(engine, draw_workload(24, 1, (360, 640)), 1)["kept_tokens"]
    assert 0.85 < second / first < 1.15


def test_a_failing_baseline_costs_only_its_own_figure(micro_bundle, monkeypatch):
    monkeypatch.setattr(ceiling, "_CPU_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr(latency.baselines, "compiled", lambda _: 1 / 0)
    times = benchmark(f"--model {micro_bundle} --size 90p --baselines compiled eager")[
        "baselines_ms"
    ]
    assert "ZeroDivisionError" in times["compiled"] and times["eager"] > 0


def test_host_report(micro_bundle):
    report = benchmark(f"--model {micro_bundle} --host --size 90p --objects 2 --repeats 1")
    cases = report["host_ms_an_object"]
    assert list(cases) == ["160x90, 2 objects, id map", "160x90, 2 objects, dict"]
    assert all(len(times) == 4 and min(times.values()) > 0 for times in cases.values())


def test_latency_report(micro_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(ceiling, "_CPU_SHAPES", [(64, 64, 64)])
    words = f"--model {micro_bundle} --size 160x90 --objects 2 --repeats 1"
    words += f" --trace {tmp_path}/trace.json"
    report = benchmark(f"{words} --ablations --gil --baselines eager transformers")
    assert len(report["kept_tokens"]) == 4
    assert report["ceiling_share"] == pytest.approx(
        report["useful_tflop"] / report["runtime_ms"] * 500 / max(report["product_tflops"].values())
    )
    assert list(report["baselines_ms"]) == ["eager", "transformers"]
    assert list(report["without_ms"]) == [
        "packed_weights",
        "packed_rows",
        "layer_kernels",
        "stage_kernels",
    ]
    assert all(x > 0 for x in (report["without_ms"] | report["baselines_ms"]).values())
    assert {"torch", "NumPy", "ONNX Runtime"} <= report["product_tflops"].keys()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"ingest", "encoder", "paste"} <= report["stage_ms"].keys() & {x["name"] for x in events}


def test_scaling_cancels_a_steady_drift(monkeypatch):
    clock = []

    def job(_, work):
        clock.append(len(work.frames) * len(work.visible) * (1 + 0.1 * len(clock)))

    def timed(work, repeats, warm_up):
        return [work() or clock[-1] for _ in range(repeats)]

    monkeypatch.setattr(measures, "whole_job", job)
    monkeypatch.setattr(measures, "timed", timed)
    report = measures.scaling(None, draw_workload(3, 2, (36, 64)), repeats=3)
    assert report == pytest.approx({"time_for_10x_frames": 10, "time_for_10x_objects": 10})


def test_accuracy_report(micro_bundle, tmp_path):
    frames, ids = moving_discs(3)
    with runtime.Engine(micro_bundle, "cpu", "fp32") as engine:
        masks = engine.segment(frames, ids)[1].masks
    for name, images in {"frames": frames, "visible": ids == 1, "amodal": masks}.items():
        save_images(tmp_path / "scenes/one" / name, images)
    (clip := tmp_path / "clips/one").mkdir(parents=True)
    save_video(clip / "video.mp4", frames)
    np.savez(clip / "masks.npz", labels=ids)
    words = f"{tmp_path}/scenes default unsteady no-predictor still nothing-hidden"
    words += f" --model {micro_bundle} --clips {clip.parent}"
    default, *changed, nothing_hidden = accuracy.run(accuracy.parse(words.split()))
    assert (default["miou"], default["flicker"]) == (100, 0)
    assert all(0 < report["miou"] < 100 for report in changed)
    assert nothing_hidden["miou of 95"] == "MISSED"  # random weights invent


def test_stream_report(micro_bundle, monkeypatch):
    monkeypatch.setattr(latency, "_CAMERA_RATE", 1e6)
    report = benchmark(f"--model {micro_bundle} --size 90p --stream")
    assert report["objects_at_30_fps"] == 0 and report["delay_p99_ms"] >= report["delay_p50_ms"] > 0


def test_gpu_sections_on_the_stub_driver(gpu, micro_bundle):
    assert dict(gpu_sections.graphs(Bundle.open(micro_bundle), "fp32"))["graphs"] == 12
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        assert len(gpu_sections.mixed_use(engine, (90, 160))) == 4


def test_the_gpu_sections_need_no_video_library():
    python("-c", "import sys; sys.modules['av'] = None; import bench.gpu_sections")


def test_gpu_check_keeps_what_it_has_through_failures_and_its_deadline(
    tmp_path, monkeypatch, capsys
):
    def half_way():
        yield "runtime_ms", 61.5
        raise RuntimeError("out of memory")

    def run_apart(section, out, seconds):
        figures = gpu_check.Figures(out)
        figures.add(section, "", "started", value="")
        gpu_check.run_here(section, figures)
        figures.add(section, "", "ended", value="")
        ran.append(section)

    steps, ran = {"vitG": [("bf16", half_way), ("fp8", lambda: [("runtime_ms", 44.0)])]}, []
    monkeypatch.setattr(gpu_sections, "steps", lambda section: steps.get(section, []))
    monkeypatch.setattr(gpu_check, "_run_apart", run_apart)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: len(ran)))
    assert gpu_check.run_until(5, [], tmp_path).startswith(
        "Failed: vitG\nNot reached: stream sizes"
    )
    table = capsys.readouterr().out
    assert "70 or less | 61.5 |" in table and "52 or less | 44 |" in table
    del steps["vitG"]
    assert gpu_check.run_until(99, [], tmp_path) is None
    assert ran[:7] == ["kernels", "dispatcher", "masks", "shipped", "vitG", "vitG", "stream"]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_check_does_not_pass_without_a_gpu(tmp_path):
    done = python("bench/gpu_check.py", "kernels", "--out", tmp_path, check=False)
    assert done.returncode == 1 and "Nothing was checked" in done.stderr
