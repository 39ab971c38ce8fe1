"""The sections of gpu_check.py. Their steps raise at a mismatch, or give figures."""

import gc
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import latency, recordings
from bench.measures import Report
from bench.models import RandomModel, open_model
from bench.recordings import require
from bench.variants import TimedEngine
from bench.workload import draw_workload, hardware
from runtime import Engine, Track, _native
from runtime.backends.base import Backend
from runtime.backends.choose import load_backend
from runtime.backends.device import Device
from runtime.backends.gpu import Gpu
from runtime.backends.precision import load_network
from runtime.demo_scene import DemoClip, draw_scene
from runtime.evaluation.scores import iou
from runtime.model.bundle import Bundle
from runtime.model.catalog import DEFAULT_MODEL, Model
from runtime.model.probe import probe_window
from runtime.pipeline.graphs import GraphExecutor
from runtime.pipeline.self_check import checked_stages
from runtime.pipeline.stages import Stages
from runtime.pipeline.workspace import staging_bytes

Figures = Iterable[tuple[str, Any]]
Step = tuple[str, Callable[[], Figures]]

PRECISIONS = ("fp16", "bf16", "fp32")
_CPU_TOLERANCES = {"fp32": (1e-3, 1e-3), "fp16": (5e-3, 1e-2)}  # 1 - IoU, and mean probability
_LIGHT_MODELS = "base", "edge"
_SIZES = ("--frames 1", "--frames 240", "--size 2160p", "--size 1080p --objects 32")


def kernels(bundle: Path, precision: str) -> Figures:
    backend = load_backend(Bundle.open(bundle), "cuda", precision, None)
    stages = checked_stages(backend)
    with backend.device.computing():
        space = recordings.recorded_window(backend)
        stages.prepare(space)
        stages.infer(space, 640)
        for full, working in (((1080, 1920), (405, 720)), ((721, 333), (720, 333))):
            frames = space.staged.new_empty(3, *full, 3).random_()
            stages.ops.resize(frames, True, frames.new_empty(3, *working, 3))
    yield "kernels agree with their twins", True
    if precision != "fp8":
        yield from recordings.check_window(backend).items()


def graphs(model: Model, precision: str) -> Figures:
    """Each graph of each lane, replayed on a window with as many kept tokens as it can hold."""
    backend = load_backend(model, "cuda", precision, None)
    gpu, config, stages = backend.device, backend.config, Stages(backend.networks, backend.ops)
    assert isinstance(gpu, Gpu)
    sizes = config.window, config.crop_size, backend.largest_batch, staging_bytes(backend)
    errors = []
    with closing(GraphExecutor(_native.Scheduler(*sizes), backend)) as executor, gpu.computing():
        if torch.cuda.is_initialized():
            torch._C._cuda_clearCublasWorkspaces()  # as any torch.compile with CUDA graphs does
            torch.cuda.empty_cache()
        for lane in executor.lanes:
            for batch, by_bucket in lane.for_windows.infer.items():
                space = lane.space.first(batch)
                space.stage(*probe_window(config.window))
                for bucket, graph in by_bucket.items():
                    executor.graphs.replay(lane.for_windows.prepare[batch], gpu.io)
                    order = torch.arange(config.tokens, device=space.pixels.device)
                    space.selection.kept.copy_(torch.where(order < bucket - 1, order + 1, -1))
                    space.selection.rank.copy_(torch.where(order < bucket, order - 1, -1))
                    stages.infer(space, bucket)
                    wanted = space.logits.clone()
                    space.logits.fill_(torch.nan)
                    executor.graphs.replay(graph, gpu.compute)
                    errors.append(float((space.logits - wanted).abs().max()))
                    require(f"the error for batch {batch} and bucket {bucket}", errors[-1], 0.01)
    return {"graphs": len(errors), "largest logit error": max(errors)}.items()


def _same(what: str, a: Any, b: Track) -> Report:
    masks = np.asarray(torch.as_tensor(a).cpu())
    return require(f"{what}: 1 - IoU", 1 - iou(masks, np.asarray(b.masks)), 0.001)


def dispatcher(bundle: Path, backend: str, precision: str) -> Figures:
    with Engine(bundle, backend, precision) as engine:
        for case in recordings.CASES:
            yield from recordings.check_case(engine, case).items()
        if precision == "fp32":
            yield from mixed_use(engine).items()


def mixed_use(engine: Engine, shape: tuple[int, int] = (720, 1280)) -> Report:
    work = draw_workload(24, 3, shape)
    report: Report = {}
    alone = {key: engine.segment(work.frames, {key: x})[key] for key, x in work.visible.items()}
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: engine.segment(work.frames, work.visible), range(3)):
            report |= _same("batched, from threads", result[2].masks, alone[2])
    with engine.stream(stride=24) as stream:
        done = [x for t in range(24) for x in stream.push(work.frames[t], {3: work.visible[3][t]})]
        masks = np.stack([x.objects[3].mask for x in done + stream.flush()])
        report |= _same("streamed", masks, alone[3])
    with torch.cuda.stream(torch.cuda.Stream()):
        frames, visible = (torch.from_numpy(x).cuda() for x in (work.frames, work.visible[1]))
        late = torch.zeros_like(frames)
        torch.cuda._sleep(200_000_000)  # the frames are written long after the call begins
        future = engine.submit(late.copy_(frames), visible.byte())
        late.zero_()
        on_device = torch.as_tensor(future.result()[1].masks)
        require("results that left the device", on_device.is_cpu, 0)
        report |= _same("a device id map", on_device, alone[1])
        report |= _same("device masks", engine.segment(frames, {1: visible})[1].masks, alone[1])
    return report


def _segment_in_every_mode(engine: Engine, scene: DemoClip) -> dict[str, list[Any]]:
    """Return the object's results for a clip, a single image and a stream, and close `engine`."""
    middle = len(scene.frames) // 2
    image = np.s_[middle : middle + 1]
    with engine:
        results = {
            "clip": [*engine.segment(scene.frames, scene.visible)[1]],
            "image": [*engine.segment(scene.frames[image], scene.visible[image])[1]],
        }
        # The lookahead fills the first window. A GPU pads a shorter one, which the CPU does not.
        with engine.stream(stride=8, lookahead=16) as stream:
            pairs = zip(scene.frames, scene.visible, strict=True)
            frames = [x for pair in pairs for x in stream.push(*pair)] + stream.flush()
        return results | {"stream": [x.objects[1] for x in frames]}


def compare_with_cpu(
    model: Model, scene: DemoClip, precisions: tuple[str, ...] = ("fp32", "fp16")
) -> Figures:
    """Check the cuda backend's results against those of the PyTorch reference on the CPU.

    Probabilities are compared only where the reference is uncertain, since the rest would agree
    in spite of an error.
    """
    network = load_network(model, "fp32", Device.torch_device)
    reference = TimedEngine(Backend("cpu", "fp32", model.config, Device(), network))
    expected = _segment_in_every_mode(reference, scene)
    for precision in precisions:
        max_mask_error, max_probability_error = _CPU_TOLERANCES[precision]
        actual = _segment_in_every_mode(Engine(model, "cuda", precision), scene)
        for mode in expected:
            both = expected[mode], actual[mode]
            masks = [np.stack([x.mask for x in results]) for results in both]
            label = f"{precision} {mode}"
            yield from require(f"{label}: 1 - IoU", 1 - iou(*masks), max_mask_error).items()
            cpu, gpu = (np.stack([x.probability for x in results]) for results in both)
            error = float(np.abs(gpu - cpu)[np.abs(cpu - 0.5) < 0.45].mean())
            yield from require(f"{label}: probability error", error, max_probability_error).items()


def disturbed(model: Model) -> Figures:
    """Another thread synchronises the device during captures, and Engines come and go."""
    work, done, refusals = draw_workload(24, 2, (360, 640)), threading.Event(), list[Exception]()

    def track() -> Track:
        with Engine(model, "cuda") as engine:
            return engine.segment(work.frames, work.visible)[1]

    def synchronise() -> None:
        while not done.wait(0.2):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                refusals.append(error)

    def held_after(masks: Any) -> int:
        _same("another Engine", masks, track())
        gc.collect()
        return torch.cuda.memory_allocated()

    masks = track().masks
    before = held_after(masks)
    yield from require("bytes that an Engine leaves", held_after(masks) - before, 0).items()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(synchronise)
        try:
            yield from _same("disturbed", masks, track()).items()
        finally:
            done.set()
    yield "captures broken", len(refusals)
    yield from require("undisturbed runs", not refusals, 0).items()
    torch.rand(1, device="cuda")  # refused, while torch believes that it is still capturing


def tensorrt(bundle: Path, precision: str) -> Figures:
    if not (find_spec("tensorrt") and find_spec("torch_tensorrt")):
        return [("skipped", "tensorrt and torch-tensorrt are not both installed")]
    from runtime.export.build import build_plans

    os.environ["OCCJEPA_CACHE"] = str(bundle.parent / "cache")
    build_plans(Bundle.open(bundle), precision, report=print)
    return dispatcher(bundle, "tensorrt", precision)


def tune(name: str) -> Figures:
    from bench.kernel_times import time_attention, time_kernels

    config = open_model(name).config
    depth = len(config.levels)  # one block times as any other does
    shallow = replace(config, encoder=replace(config.encoder, depth=depth), levels=(*range(depth),))
    backend = load_backend(RandomModel(shallow, name), "cuda", "auto", None)
    with backend.device.computing():
        yield from time_attention(config, backend.dtype)
        yield from time_kernels(backend)


def _latency(model: str, words: str = "", baselines: str = "") -> Callable[[], Figures]:
    """A model that would download its backbone gets random weights, so that this works offline."""
    name = model if model in _LIGHT_MODELS else f"random:{model}"
    line = f"--backend cuda --model {name} --repeats 30 {words} --baselines {baselines}"
    return lambda: latency.Benchmark(latency.parse(line.split())).figures()


def steps(section: str) -> Iterator[Step]:
    yield "", lambda: [("hardware", hardware(torch.device("cuda")))]
    with tempfile.TemporaryDirectory() as folder:
        yield from _steps(recordings.reference_bundle(Path(folder)))[section]


def _steps(bundle: Path) -> dict[str, list[Step]]:
    fp8 = ["fp8"] if torch.cuda.get_device_capability() >= (8, 9) else []
    light = open_model(DEFAULT_MODEL)
    small = "vitl-128", "--objects 8"
    return {
        "kernels": [(x, partial(kernels, bundle, x)) for x in (*PRECISIONS, *fp8)],
        "dispatcher": [
            ("graphs", partial(graphs, Bundle.open(bundle), "fp32")),
            ("light graphs", partial(graphs, light, "auto")),
            *((x, partial(dispatcher, bundle, "cuda", x)) for x in PRECISIONS),
            ("disturbed", partial(disturbed, open_model("edge"))),
        ],
        "masks": [
            (x, partial(compare_with_cpu, open_model(x), draw_scene())) for x in _LIGHT_MODELS
        ],
        "shipped": [
            (DEFAULT_MODEL, _latency(DEFAULT_MODEL, "--stages")),
            ("edge", _latency("edge")),
            *((f"{x} x 8", _latency(x, "--objects 8")) for x in (DEFAULT_MODEL, "edge")),
            ("vitl-256", _latency("vitl-256")),
            (small[0], _latency(*small)),
        ],
        "vitG": [(x, _latency("vitG", f"--precision {x}")) for x in ("bf16", *fp8)],
        "stream": [(x, _latency(x, "--stream --objects 8")) for x in (small[0], DEFAULT_MODEL)],
        "sizes": [(x, _latency(DEFAULT_MODEL, f"{x} --repeats 10")) for x in _SIZES],
        "tune": [(x, partial(tune, f"random:{x}")) for x in ("vitG", DEFAULT_MODEL, small[0])],
        "baselines": [
            ("vitG", _latency("vitG", "--gil --stages", "eager transformers")),
            (DEFAULT_MODEL, _latency(DEFAULT_MODEL, "", "eager")),
        ],
        "ablations": [
            (DEFAULT_MODEL, _latency(DEFAULT_MODEL, "--ablations")),
            (small[0], _latency(small[0], "--objects 8 --ablations")),
        ],
        "compiled": [(x, _latency(x, "", "compiled")) for x in (DEFAULT_MODEL, "vitG")],
        "tensorrt": [(x, partial(tensorrt, bundle, x)) for x in PRECISIONS],
    }
