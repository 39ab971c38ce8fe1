"""A GPU made of the CPU. The product's own CUDA code and cuda-bindings use a stub libcuda."""

import ctypes
import gc
import subprocess
import threading
from collections import defaultdict, deque
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from runtime.backends import cuda, gpu, gpu_capture
from runtime.kernels import ops
from tests.support import ROOT, stub_graph
from tests.support import strict_device as device

CopyHook = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_interpreter = threading.Lock()  # its state is global


def build_driver(folder):
    library = folder / "libcuda.so.1"
    source = ROOT / "tests" / "native" / "stub_driver.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["c++", *flags, source, "-o", library, "-ldl"], check=True)
    driver = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    driver.stubCreateStream.restype = ctypes.c_void_p
    return driver


def coarse(kernels, **settings):
    """The interpreter's time goes by the number of programs, so these use few, large ones."""
    return replace(
        kernels, **{name: partial(getattr(kernels, name), **x) for name, x in settings.items()}
    )


def coarse_stages(patches=256):
    """For crops of about this many patches."""
    return coarse(
        ops.TRITON_STAGES,
        **{
            name: {"block": patches}
            for name in ("select", "crop", "gather", "gather_halved", "scatter")
        },
        **{name: {"block": 1 << 14} for name in ("resize", "paste")},
        scan={"lines": 64, "block": 1024},
        cut={"block": 1 << 14, "programs": 1},
        fill={"elements": 512 * patches},
        extent={"lines": min(128, 8 * patches), "block": min(128, 8 * patches), "programs": 1},
    )


def coarse_layers(patches=256):
    large = {"elements": 1024 * patches}
    layers = coarse(
        ops.TRITON_LAYERS, rotary={"block": 16 * patches}, add_norm=large, group_norm_gelu=large
    )
    return replace(
        layers,
        linear_gelu=lambda x, w, b: ops.gelu.bias_gelu(x @ w.T, b, block=1024 * patches),
    )


def use_triton(monkeypatch):
    """Its kernels are interpreted, inside the graphs too."""
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        def work(*on_the_cpu):
            with _interpreter:
                interpret(kernel, *on_the_cpu, **options)

        device.launch(work, *arguments)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(cuda, "HAS_TRITON", True)
    monkeypatch.setattr(cuda, "TRITON_STAGES", coarse_stages(8))
    monkeypatch.setattr(cuda, "TRITON_LAYERS", coarse_layers(8))


@contextmanager
def installed(monkeypatch, driver, largest_batch=2):
    """Fails on leaving, if anything broke CUDA's rules."""
    streams = {}

    def external_stream(handle, _=None):
        streams[handle] = device.Stream(handle, partial(driver.stubDrain, ctypes.c_void_p(handle)))
        return streams[handle]

    @contextmanager
    def use(stream):
        previous, device.local.stream = device.current_stream(), stream
        try:
            yield
        finally:
            device.local.stream = previous

    def synchronize(_=None):
        for graph in stub_graph.being_captured:
            graph.broken = True
        for stream in [device.default_stream, *streams.values()]:
            stream.synchronize()

    @CopyHook
    def check_copy(destination, source, stream):
        device.check_native_copy(streams[stream], source, writes=False)
        device.check_native_copy(streams[stream], destination, writes=True)

    replacements = {
        "_lazy_init": lambda: None,
        "_sleep": lambda _: None,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "device": lambda _: nullcontext(),
        "Stream": lambda: external_stream(driver.stubCreateStream()),
        "ExternalStream": external_stream,
        "stream": use,
        "current_stream": device.current_stream,
        "synchronize": synchronize,
        "graph_pool_handle": object,
        "memory_snapshot": list,
        "CUDAGraph": stub_graph.StubGraph,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    for name, replacement in stub_graph.DRIVER_CALLS.items():
        monkeypatch.setattr(f"cuda.bindings.driver.{name}", replacement)
    monkeypatch.setattr(gpu_capture, "_spare", defaultdict(deque))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.to(device.DEVICE))
    monkeypatch.setattr(gpu.Gpu, "staging", staticmethod(device.pinned))
    monkeypatch.setattr(gpu, "_spare_streams", defaultdict(deque))
    monkeypatch.setattr(cuda, "cuda_obstacle", lambda: None)
    monkeypatch.setattr(cuda, "HAS_TRITON", False)
    monkeypatch.setattr(cuda, "largest_batch", lambda *_: largest_batch)
    driver.stubSetMemory(1 << 30)
    driver.stubSetDelay(200)
    driver.stubFaultAfter(-1)
    driver.stubSetCopyHook(check_copy)
    device.violations.clear()
    device.blocking.clear()
    factories = device.register_factories()
    try:
        yield
        gc.collect()
    finally:
        driver.stubSetCopyHook(None)
        factories._destroy()
    assert not device.violations, sorted(set(device.violations))
