"""The clip that is timed, the work that it takes, and the machine that it runs on."""

import os
import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

from runtime._native import JobRecord, Task, get_subwindow_length
from runtime.backends.network_spec import network_specs
from runtime.kernels.layout import TUBELET_VALUES
from runtime.model.config import ModelConfig, StackConfig
from runtime.model.network import empty_network


@dataclass(frozen=True)
class Workload:
    frames: NDArray[np.uint8]
    visible: dict[int, NDArray[np.bool_]]


def draw_workload(count: int, objects: int, shape: tuple[int, int]) -> Workload:
    """Ovals that sway behind posts. About 15% of each first crop is kept, as in the paper."""
    height, width = shape
    rng, side = np.random.default_rng(0), int(np.ceil(objects**0.5))
    y, x = np.ogrid[:height, :width]
    ground = np.broadcast_arrays(
        70 + 90 * y / height, 110 + 25 * np.sin(x / 31), 150 - 70 * x / width
    )
    frames = np.repeat(
        (np.stack(ground, -1) + rng.normal(0, 5, (*shape, 3))).astype(np.uint8)[None], 24, 0
    )
    visible = {}
    for index in range(objects):
        down, across = (np.array(divmod(index, side)) + 0.5) * shape / side
        radius, colour = min(shape) / (2.6 * side + 2.4), rng.integers(150, 256, 3)
        rows = slice(max(0, int(down - 1.3 * radius)), int(down + 1.3 * radius) + 1)
        columns = slice(max(0, int(across - 1.5 * radius)), int(across + 1.5 * radius) + 1)
        near, ys, xs = frames[:, rows, columns], y[rows], x[:, columns]
        post = (np.abs(xs - across - 0.8 * radius) < 0.3 * radius) & (
            np.abs(ys - down) < 1.3 * radius
        )
        sway = across + 0.25 * radius * np.sin(np.arange(24) * np.pi / 12)[:, None, None]
        oval = ((xs - sway) / 1.2) ** 2 + (ys - down) ** 2 < radius**2
        near[oval], near[:, post] = colour, (70, 50, 40)
        # Written all over: pages that were never touched would be read from the cache.
        visible[index + 1] = np.full((count, *shape), False)
        visible[index + 1][:, rows, columns] = (oval & ~post)[np.arange(count) % 24]
    return Workload(frames[np.arange(count) % 24], visible)


def _stack_flops(stack: StackConfig, rows: int) -> int:
    products = 2 * rows * stack.width * (4 * stack.width + 2 * stack.mlp_width)
    return stack.depth * (products + 4 * rows * rows * stack.width)


@cache
def _network_flops(config: ModelConfig, name: str) -> int:
    ports = network_specs(config, torch.float32)[name].inputs
    network = empty_network(config).get_submodule(name).requires_grad_(False).to("meta")
    with FlopCounterMode(display=False) as counter:
        network(*(torch.empty(port.shape, device="meta") for port in ports))
    return int(counter.get_total_flops())


def _light_pass_flops(config: ModelConfig, kept: int, tubelets: int) -> int:
    width = config.encoder.width
    return (
        (_network_flops(config, "observer") + _network_flops(config, "head"))
        * tubelets
        // config.tubelets
        + 2 * kept * width * (TUBELET_VALUES + config.predictor.width)
        + _stack_flops(config.encoder, kept)
        + _stack_flops(config.predictor, tubelets * config.grid_side**2)
    )


def pass_flops(config: ModelConfig, kept: int, tubelets: int) -> int:
    """Useful work only: no padding, each row embedded once, and no prediction at kept places."""
    tokens, width, narrow = config.tokens, config.encoder.width, config.predictor.width
    features = config.feature_width
    bridge = features * narrow if config.bridge == "linear" else width * (features + narrow)
    return (
        2 * (tokens * TUBELET_VALUES * width + kept * bridge + (tokens - kept) * narrow * features)
        + _stack_flops(config.encoder, tokens)
        + _stack_flops(config.encoder, kept)
        + _stack_flops(config.predictor, tokens)
        + _network_flops(config, "head") * tubelets // config.tubelets
    )


def job_flops(config: ModelConfig, jobs: Iterable[JobRecord]) -> int:
    def flops(task: Task, kept: int) -> int:
        if config.observer:
            frames = (
                task.length if task.subwindow_start < 0 else get_subwindow_length(config.window)
            )
            return _light_pass_flops(config, kept, (frames + 1) // 2)
        read = sum(task.output_slot_mask >> 2 * t & 3 > 0 for t in range(config.tubelets))
        return pass_flops(config, kept, read)

    return sum(
        flops(*pair) for job in jobs for pair in zip(job.tasks, job.token_counts, strict=True)
    )


def timed(work: Callable[[], object], repeats: int, warm_up: int = 1) -> list[float]:
    """Seconds for each repeat, including whatever it left running on a GPU."""
    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return times[warm_up:]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (x.split(": ")[-1] for x in lines if x.startswith("model name")), platform.machine()
    )
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads "
        f"on {os.cpu_count()} cores, torch {torch.__version__}"
    )
