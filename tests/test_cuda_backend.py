"""The cuda backend, its graphs and the native dispatcher, on a strict stand-in that computes."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import runtime
from bench.variants import timed_engine
from runtime.backends import cuda
from runtime.backends.gpu import Gpu
from runtime.backends.precision import load_network
from runtime.errors import explain
from runtime.kernels import attention
from runtime.kernels.ops import TWIN_LAYERS, TWIN_STAGES
from runtime.model.block import RowGroup
from runtime.model.bundle import Bundle
from runtime.model.config import PUBLISHED_SIZES
from runtime.pipeline.stages import Stages
from runtime.pipeline.workspace import buckets
from tests.support import assert_same_track, moving_discs, python, stub_gpu, stub_graph
from tests.support import strict_device as device


@pytest.fixture
def single(gpu, monkeypatch):
    """Without batches, which quickens capture."""
    monkeypatch.setattr(cuda, "largest_batch", lambda *_: 1)
    return gpu


@pytest.fixture(scope="module")
def on_cpu(micro_bundle):
    with runtime.Engine(micro_bundle, "cpu", "fp32") as engine:
        yield engine


def uploaded(array):
    return torch.from_numpy(array).cuda()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_error_says_why(toy_bundle):
    with pytest.raises(runtime.BackendError, match="sees no GPU"):
        runtime.Engine(toy_bundle, "cuda")
    with runtime.Engine(toy_bundle) as engine:
        assert engine.backend == "cpu"


def test_buckets():
    assert buckets(3072) == [*range(128, 1025, 128), 1536, 2048, 3072]
    assert buckets(768) == [size // 4 for size in buckets(3072)]
    assert buckets(4) == [1, 2, 3, 4]


def test_batches_fit_the_board():
    h100, orin = (SimpleNamespace(multiprocessors=count) for count in (132, 8))
    sizes = [PUBLISHED_SIZES[name] for name in ("vitl-128", "vitl-256", "vitG")]
    assert [cuda.largest_batch(size, h100) for size in sizes] == [8, 2, 1]
    assert [cuda.largest_batch(size, orin) for size in sizes] == [1, 1, 1]


def test_graphs_give_the_cpus_results_and_are_freed(gpu, toy_bundle, engine):
    clips = [moving_discs(30, 3, seed=1), moving_discs(5, 1, (90, 801), seed=2)]
    before = gpu.stubLiveObjects()
    with runtime.Engine(toy_bundle, "auto", "fp32") as graphs, ThreadPoolExecutor() as pool:
        assert graphs.backend == "cuda" and gpu.stubLiveObjects() > before
        with graphs.record_jobs() as jobs:
            results = list(pool.map(lambda clip: graphs.segment(*clip), clips))
    assert gpu.stubLiveObjects() == before
    assert max(len(job.tasks) for job in jobs) == 2
    for clip, result in zip(clips, results, strict=True):
        for key, track in engine.segment(*clip).items():
            assert_same_track(result[key], track)


def test_tritons_kernels_run_inside_the_graphs_in_the_default_precision(
    single, short_bundle, monkeypatch
):
    stub_gpu.use_triton(monkeypatch)
    frames, ids = moving_discs(4, 2)
    with runtime.Engine(short_bundle, "cpu", "fp32") as engine:
        wanted = engine.segment(frames, ids, recrop=False)
    with runtime.Engine(short_bundle) as engine:
        assert (engine.backend, engine.precision) == ("cuda", "fp16")
        for key, track in engine.segment(uploaded(frames), uploaded(ids), recrop=False).items():
            assert track.masks.is_cuda and track.boxes.is_cuda
            assert_same_track(track, wanted[key], 0.98)


def test_a_triton_that_cannot_compile_gives_way_to_the_twins(
    single, micro_bundle, on_cpu, monkeypatch
):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(cuda, "HAS_TRITON", True)
    monkeypatch.setattr(cuda, "TRITON_STAGES", replace(TWIN_STAGES, resize=fail))
    with pytest.warns(UserWarning, match="without Triton.*C compiler"):
        engine = runtime.Engine(micro_bundle, "cuda", "fp32")
    with engine:
        assert_same_track(*(x.segment(*moving_discs(3))[1] for x in (engine, on_cpu)))


def test_the_host_waits_as_often_for_many_objects_as_for_one(single, micro_bundle):
    def waits(work):
        device.blocking.clear()
        work()
        return device.blocking.total()

    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        for objects in (1, 5):
            frames, ids = moving_discs(4, objects, (90, 801))
            by_id = {key: uploaded(ids == key) for key in range(1, objects + 1)}
            id_map, on_device, results = uploaded(ids.astype(np.uint16)), uploaded(frames), []
            # One of them is for the few samples of the frames that show the camera's motion.
            for visible, most in ((ids, 1), (by_id, 2), (id_map, 5)):
                assert (
                    waits(lambda v=visible, f=on_device, r=results: r.append(engine.segment(f, v)))
                    <= most
                )
            host, *others = results
            assert waits(lambda x=others: [(t.masks, t.boxes) for r in x for t in r.values()]) == 0
            assert waits(lambda x=host: [found.cutout for found in x[1]]) == 1
            assert waits(lambda x=others: x[0][1].visible_fractions) == 1
            for key, track in host.items():
                for result in others:
                    assert_same_track(result[key], track, 1)
                    np.testing.assert_allclose(
                        result[key].visible_fractions.tolist(), track.visible_fractions
                    )


def test_inputs_and_results_may_each_be_on_a_stream_of_their_own(single, micro_bundle, on_cpu):
    frames, ids = moving_discs(6, 2)
    writing, pasting, reading = (torch.cuda.Stream() for _ in range(3))
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine, engine.stream(6) as stream:
        with torch.cuda.stream(writing):
            for frame, masks in zip(frames, ids, strict=True):
                done = stream.push(uploaded(frame) + 0, uploaded(masks) + 0)
        found = (done + stream.flush())[-1].objects
    with torch.cuda.stream(pasting):
        first = found[1].mask
    with torch.cuda.stream(reading):
        second = found[2].mask
    del found, done, stream
    gc.collect()
    wanted = on_cpu.segment(frames, ids)
    for key, mask, its_stream in ((1, first, pasting), (2, second, reading)):
        with torch.cuda.stream(its_stream):
            assert (mask.cpu().numpy() != wanted[key].masks[-1]).mean() < 1e-3


NVML_ASSERT = RuntimeError(
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/CUDACachingAllocator.cpp":995, '
    "please report a bug to PyTorch."
)


def inject_allocation_error(monkeypatch, error):
    allocate = torch.empty

    def allocate_or_raise(*shape, device, **options):
        if device != "cpu":
            raise error
        return allocate(*shape, device=device, **options)

    monkeypatch.setattr(torch, "empty", allocate_or_raise)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), NVML_ASSERT])
def test_logits_fall_back_to_the_host_when_out_of_memory(gpu, monkeypatch, error):
    inject_allocation_error(monkeypatch, error)
    logits = Gpu().room_for_logits(2, 8)
    assert logits.is_cpu and logits.shape == (2, 8, 8)
    assert "too little memory" in explain(error)


def test_logits_allocation_propagates_other_errors(gpu, monkeypatch):
    inject_allocation_error(monkeypatch, RuntimeError("an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Gpu().room_for_logits(2, 8)


def test_logits_go_to_the_host_beyond_their_share_of_the_device(single, micro_bundle, on_cpu):
    single.stubSetMemory(8 * 30 * 32 * 32 * 4)
    clip = moving_discs(72)
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        for _ in range(2):  # the first result's share comes back
            track = engine.segment(*clip)[1]
            assert [x.prediction.room.is_cuda for x in track._estimates[::24]] == [
                True,
                False,
                False,
            ]
            assert_same_track(track, on_cpu.segment(*clip)[1])
            del track
            gc.collect()


def test_the_weights_live_exactly_as_long_as_their_graphs(single, micro_bundle, monkeypatch):
    def load(*arguments):
        alive.add(network := load_network(*arguments))
        return network

    alive = weakref.WeakSet()
    monkeypatch.setattr(cuda, "load_network", load)
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        gc.collect()
        assert len(alive) == 1
    gc.collect()
    assert engine.backend == "cuda" and not alive


def test_without_graphs(gpu, micro_bundle, on_cpu):
    gpu.stubSetDelay(-1)
    clip = moving_discs(4, 2)
    with timed_engine(Bundle.open(micro_bundle), "cuda", "fp32", without="graphs") as eager:
        assert_same_track(eager.segment(*clip)[2], on_cpu.segment(*clip)[2])


def test_a_fault_fails_every_pending_result(single, micro_bundle):
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        futures = [engine.submit(*moving_discs(480)) for _ in range(2)]
        single.stubFaultAfter(1)
        for future in futures:
            with pytest.raises(runtime.BackendError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
                future.result(60)
        with pytest.raises(runtime.BackendError, match="the GPU failed"):
            engine.segment(*moving_discs(1))


def test_start_up_warms_each_shape_once_and_needs_few_attention_plans(
    gpu, micro_bundle, monkeypatch
):
    warmed, plans, infer, attend = [], set(), Stages.infer, attention.attend_twin

    def counting(stages, space, bucket):
        warmed.extend([] if device.capturing() else [(len(space.slots), bucket)])
        infer(stages, space, bucket)

    def noting(q, k, v, real_keys):
        if real_keys is None and device.capturing():
            plans.add((q.shape, v.stride()[len(q) == 1 :]))
        return attend(q, k, v, real_keys)

    monkeypatch.setattr(Stages, "infer", counting)
    monkeypatch.setattr(attention, "attend_twin", noting)
    runtime.Engine(micro_bundle, "cuda", "fp32").close()
    assert len(warmed) == len(set(warmed)) == 2 * 3 + 1  # and the check's own pass
    assert len(plans) == 2 * 2  # the encoder's and the predictor's, for each batch size


def test_engines_start_side_by_side_and_outlast_a_device_synchronise(
    single, micro_bundle, on_cpu, monkeypatch
):
    infer, intrusions = (
        Stages.infer,
        [threading.Thread(target=torch.cuda.synchronize) for _ in "ab"],
    )

    def disturbed(*arguments):
        if device.capturing() and intrusions:
            intrusions[-1].start()
            intrusions.pop().join()
        infer(*arguments)

    monkeypatch.setattr(Stages, "infer", disturbed)
    with ThreadPoolExecutor() as pool:
        engines = list(pool.map(lambda _: runtime.Engine(micro_bundle, "cuda", "fp32"), range(2)))
    assert not intrusions
    for engine in engines:
        with engine:
            assert_same_track(*(x.segment(*moving_discs(3))[1] for x in (engine, on_cpu)))

    intrusions += [threading.Thread(target=torch.cuda.synchronize) for _ in range(9)]
    with pytest.raises(runtime.BackendError, match="another thread keeps synchronising"):
        runtime.Engine(micro_bundle, "cuda", "fp32")


def test_a_capture_that_breaks_as_it_ends_is_tried_again(single, micro_bundle, on_cpu, monkeypatch):
    def disturbed(graph):
        graph.broken = next(calls) == 3
        end(graph)

    end, calls = stub_graph.StubGraph.capture_end, count()
    monkeypatch.setattr(stub_graph.StubGraph, "capture_end", disturbed)
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        assert_same_track(*(x.segment(*moving_discs(3))[1] for x in (engine, on_cpu)))


def test_a_later_engine_makes_no_new_streams_and_so_no_new_workspaces(
    single, micro_bundle, monkeypatch
):
    runtime.Engine(micro_bundle, "cuda", "fp32").close()
    gc.collect()
    monkeypatch.setattr(Gpu, "new_stream", lambda *_: pytest.fail("a new stream"))
    runtime.Engine(micro_bundle, "cuda", "fp32").close()


@pytest.mark.parametrize(
    "setting",
    [
        "fp32_precision",
        "cudnn.conv.fp32_precision",
        "cuda.matmul.fp32_precision",
        "cuda.matmul.allow_tf32",
    ],
)
def test_the_hosts_tf32_settings_neither_apply_nor_change(setting):
    script = f"""
import torch
from torch.backends import cuda, cudnn
from runtime.backends.torch_settings import exact_arithmetic

def settings():
    return [x.fp32_precision for x in (cuda.matmul, cudnn.conv, cudnn.rnn)], cudnn.benchmark

torch.backends.{setting} = {True if "allow" in setting else "'tf32'"}
cudnn.benchmark = True
before = settings()
with exact_arithmetic():
    assert (settings()[0][:2], cudnn.benchmark) == (["ieee", "ieee"], False)
assert settings() == before
torch.backends.fp32_precision = "ieee"
assert cuda.matmul.fp32_precision == {"'tf32'" if "matmul" in setting else "'ieee'"}
"""
    python("-c", script)


def test_start_up_names_a_wrong_kernel(single, micro_bundle, monkeypatch):
    wrong = replace(TWIN_LAYERS, rotary=lambda qkv, cos, sin: TWIN_LAYERS.rotary(qkv, cos, -sin))
    monkeypatch.setattr(cuda, "TWIN_LAYERS", wrong)
    before = single.stubLiveObjects()
    with pytest.raises(runtime.BackendError, match="the rotary kernel"):
        runtime.Engine(micro_bundle, "cuda", "fp32")
    assert single.stubLiveObjects() == before


@pytest.mark.parametrize("name", ["resize", "scan", "cut", "paste"])
def test_start_up_checks_the_kernels_outside_the_graphs(single, micro_bundle, monkeypatch, name):
    monkeypatch.setattr(
        cuda, "TWIN_STAGES", replace(TWIN_STAGES, **{name: lambda *x: x[-1].fill_(1)})
    )
    with pytest.raises(runtime.BackendError, match=f"the {name} kernel"):
        runtime.Engine(micro_bundle, "cuda", "fp32")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "fault", ["the kernel drops the mask", "the mask is lost", "a wrong scale"]
)
def test_start_up_refuses_faulty_attention(single, micro_bundle, monkeypatch, fault, precision):
    attend = torch.nn.functional.scaled_dot_product_attention
    name = "torch.nn.functional.scaled_dot_product_attention"
    if fault == "the mask is lost":
        monkeypatch.setattr("runtime.model.encoder.RowGroup", lambda *x: RowGroup(*x[:2]))
    elif fault == "a wrong scale":
        monkeypatch.setattr(name, lambda *x, scale: attend(*x, scale=0.2))
    else:
        monkeypatch.setattr(name, lambda q, k, v, _, scale: attend(q, k, v))
    with pytest.raises(runtime.BackendError, match=r"between the atten(d kernel|tion) and"):
        runtime.Engine(micro_bundle, "cuda", precision)


def test_start_up_names_a_graph_that_froze_its_input(single, micro_bundle, monkeypatch):
    def frozen(stages, space, bucket):
        return infer(stages, replace(space, pixels=stale) if device.capturing() else space, bucket)

    infer, stale = Stages.infer, torch.randn(1, 48, 1536).cuda()
    monkeypatch.setattr(Stages, "infer", frozen)
    with pytest.raises(runtime.BackendError, match="the replayed networks"):
        runtime.Engine(micro_bundle, "cuda", "fp32")


def test_the_stand_in_refuses_mixed_devices_and_waits_inside_a_capture(gpu):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="both the host and the device"):
        x + torch.ones(3)
    graph = stub_graph.StubGraph(keep_graph=True)
    graph.capture_begin()
    for wait in (x.tolist, x.nonzero, lambda: float(x[0]), torch.cuda.synchronize):
        with pytest.raises(RuntimeError, match="inside a capture"):
            wait()
    with pytest.raises(RuntimeError, match="previous error"):
        graph.capture_end()


@pytest.mark.parametrize(
    ("planted", "message"),
    [
        ((device.Stream, "wait_stream", lambda *_: None), "lacks a wait"),
        ((Gpu, "borrowed", lambda _, tensor: tensor), "lacks record_stream"),
        ((Gpu, "new_stream", cache(lambda *_: torch.cuda.Stream())), "cuBLAS workspace"),
    ],
)
def test_the_stand_in_finds_planted_faults(single, micro_bundle, monkeypatch, planted, message):
    monkeypatch.setattr(*planted)
    with runtime.Engine(micro_bundle, "cuda", "fp32") as engine:
        assert engine.segment(*map(uploaded, moving_discs(2)))[1].masks.is_cuda
    gc.collect()
    assert any(message in violation for violation in device.violations)
    device.violations.clear()
