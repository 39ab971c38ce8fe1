"""The measurements that latency.py and gpu_check.py report."""

import json
import resource
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.workload import Workload, job_flops, timed
from runtime import Engine, _native
from runtime.options import Recrop
from runtime.trace import Span, tracing

Report = dict[str, Any]


def whole_job(engine: Engine, work: Workload, recrop: Recrop = None) -> None:
    """From host frames and masks to boxes and pasted masks."""
    for track in engine.segment(work.frames, work.visible, recrop).values():
        _ = track.boxes, track.masks


def latency(engine: Engine, work: Workload, repeats: int, recrop: Recrop = None) -> Report:
    with engine.record_jobs() as jobs:
        whole_job(engine, work, recrop)
    seconds = timed(lambda: whole_job(engine, work, recrop), repeats, warm_up=0)
    median, worst = np.percentile(seconds, [50, 99])
    objects, flops = len(work.visible), job_flops(engine.config, jobs)
    return {
        "runtime_ms": 1000 * median / objects,
        "p99_ms": 1000 * worst / objects,
        "repeats": repeats,
        "objects_per_second": objects / median,
        "kept_tokens": [count for job in jobs for count in job.token_counts],
        "useful_tflop": flops / 1e12,
        "achieved_tflops": flops / median / 1e12,
    }


def from_the_device(engine: Engine, work: Workload, repeats: int) -> float:
    """Milliseconds an object, where frames and masks are on the GPU and the results stay there."""
    frames = torch.from_numpy(work.frames).cuda()
    visible = {key: torch.from_numpy(masks).cuda() for key, masks in work.visible.items()}

    def job() -> object:
        return [(track.boxes, track.masks) for track in engine.segment(frames, visible).values()]

    return 1000 * float(np.median(timed(job, repeats))) / len(visible)


def scaling(engine: Engine, work: Workload, repeats: int) -> Report:
    """Ten copies of the work, end to end or as ten times the objects, against the work itself.

    Each large run stands between runs of the small one, so that the machine's drift cancels.
    """
    again, masks = np.tile(np.arange(len(work.frames)), 10), list(work.visible.values())
    larger = {
        "frames": Workload(work.frames[again], {k: x[again] for k, x in work.visible.items()}),
        "objects": Workload(work.frames, dict(enumerate(10 * masks, start=1))),
    }

    def seconds(job: Workload, count: int) -> list[float]:
        return timed(lambda: whole_job(engine, job), count, warm_up=0)

    report, before = {}, seconds(work, repeats)
    for name, job in larger.items():
        large, after = seconds(job, 1 + repeats // 10), seconds(work, repeats)
        report[f"time_for_10x_{name}"] = float(np.mean(large) / np.mean(before + after))
        before = after
    return report


def stage_times(engine: Engine, work: Workload) -> dict[str, float]:
    """Milliseconds per object. The stages inside a CUDA graph show only with graphs off."""
    with tracing(synchronize=True) as spans:
        whole_job(engine, work)
    total: dict[str, float] = Counter()  # type: ignore[assignment]
    for name, _, start, end in spans:
        total[name] += 1000 * (end - start) / len(work.visible)
    return dict(total)


def write_trace(engine: Engine, work: Workload, path: Path) -> None:
    """Chrome's trace format, which ui.perfetto.dev opens."""
    with engine.record_jobs() as jobs, tracing() as spans:
        whole_job(engine, work)
    for number, job in enumerate(jobs):
        what = ", ".join(
            f"object {t.object_id} pass {t.pass_number} at {t.first_frame}" for t in job.tasks
        )
        lane = f"jobs {number % 2}"
        spans.append(Span(f"prepare {what}", lane, job.start_time, job.prepare_end_time))
        spans.append(Span(f"infer {what}", lane, job.prepare_end_time, job.infer_end_time))
    rows = {name: row for row, name in enumerate(sorted({span.thread for span in spans}), start=1)}
    events: list[Report] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": {"name": name}}
        for name, row in rows.items()
    ]
    origin = min(span.start for span in spans)
    for name, thread, start, end in spans:
        times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": rows[thread], **times})
    path.write_text(json.dumps({"traceEvents": events}))


def peak_memory_mb() -> Report:
    memory = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if torch.cuda.is_initialized():
        memory["gpu_in_torch"] = torch.cuda.max_memory_reserved() / 2**20
    return memory


def scheduler_microseconds(windows: int = 50, objects: int = 16) -> float:
    """Planning, crops and bookkeeping for one job, driven from Python."""
    scheduler = _native.Scheduler(24, 1, 1, 24 * _native.SLOT_BYTES)
    session = scheduler.open_session(_native.Geometry(720, 1280), _native.SessionOptions())
    box = 100, 100, 200, 200
    extents = np.tile(np.array([10, 10, 190, 190], np.int32), (24, 2, 1))
    pairs = [(key, t) for key in range(objects) for t in range(24)]
    tables = [
        np.array(
            [(k, 24 * w + t, *box, (w << 32) + 10**4 * n, 10**4) for n, (k, t) in enumerate(pairs)]
        )
        for w in range(windows)
    ]
    jobs, started = 0, time.perf_counter()
    for window, table in enumerate(tables):
        scheduler.push_frames(
            session, (window << 32) + (1 << 30), window << 32, [(0, 0)] * 24, table
        )
        if window == windows - 1:
            scheduler.finish_input(session)
        scheduler.assign_buffers(session, [1] * len(scheduler.get_buffer_requests(session)))
        while job := scheduler.pop_job(0):
            jobs += 1
            if scheduler.complete_job(job, extents):
                scheduler.commit_job(job)
        scheduler.pop_results(session)
    return 1e6 * (time.perf_counter() - started) / jobs


@contextmanager
def _gil_hog() -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            sum(range(200_000))  # milliseconds in C, with the GIL held

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def under_gil_pressure(engine: Engine, work: Workload, repeats: int) -> Report:
    """Device time: from the first job's start to the last job's end."""

    def device_ms() -> float:
        with engine.record_jobs() as jobs:
            engine.segment(work.frames, work.visible)
        return 1000 * (max(j.infer_end_time for j in jobs) - jobs[0].start_time) / len(work.visible)

    calm = float(np.median([device_ms() for _ in range(repeats)]))
    with _gil_hog():
        worst = float(np.percentile([device_ms() for _ in range(repeats)], 99))
    return {"calm_p50_ms": calm, "hogged_p99_ms": worst, "ratio": worst / calm}


def stream_run(
    engine: Engine, work: Workload, frames: int, stride: int, lookahead: int, rate: float
) -> Report:
    """Loops the clip at `rate` frames a second, which may be infinite, and pastes every mask."""
    delays: list[float] = []

    def consume(results: list[Any]) -> None:
        for done in results:
            _ = [(found.box, found.mask) for found in done.objects.values()]
            delays.append(time.monotonic() - done.timestamp)

    with engine.stream(stride, lookahead) as stream:
        started = time.monotonic()
        for number in range(frames):
            due, t = started + number / rate, number % len(work.frames)
            while (left := due - time.monotonic()) > 0:
                consume(stream.poll(left))
            masks = {key: visible[t] for key, visible in work.visible.items()}
            consume(stream.push(work.frames[t], masks, due if rate < np.inf else time.monotonic()))
        consume(stream.flush())
    median, worst = 1000 * np.percentile(delays, [50, 99])
    per_second = frames / (time.monotonic() - started)
    return {"frames_per_second": per_second, "delay_p50_ms": median, "delay_p99_ms": worst}
