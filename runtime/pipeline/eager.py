"""Drives the scheduler from a Python thread, one job at a time."""

import threading
import time
from contextlib import ExitStack

import torch
from torch import nn

from runtime._native import Job, JobRecord, Scheduler, Task
from runtime.backends.base import Backend
from runtime.pipeline.parts import excerpts_for
from runtime.pipeline.stages import Stages
from runtime.pipeline.workspace import Workspace, new_staging


class _Abandoned(Exception):
    pass


class EagerExecutor:
    def __init__(self, scheduler: Scheduler, backend: Backend) -> None:
        self._scheduler, self._device, self._config = scheduler, backend.device, backend.config
        self._stages = Stages(backend.networks, backend.ops)
        with self._device.computing():
            self._space = Workspace.allocate(backend, new_staging(backend), backend.largest_batch)
            self._excerpts = excerpts_for(backend, self._stages, self._space)
        self._job: Job | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="occjepa-executor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Follows `Scheduler.stop`, and blocks until the running layer ends."""
        if self._thread is threading.current_thread():  # garbage collection runs anywhere
            return
        interrupt = None
        # Even through Ctrl-C: Python aborts if it exits while a thread is inside PyTorch.
        while not self._ended.is_set():
            try:
                self._ended.wait()
            except (KeyboardInterrupt, SystemExit) as error:
                interrupt = error
        self._thread.join()
        if interrupt:
            raise interrupt

    def _run(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._ended.set)
            if isinstance(networks := self._stages.networks, nn.Module):
                for layer in networks.modules():
                    if next(layer.children(), None) is None:
                        stack.enter_context(layer.register_forward_pre_hook(self._stop_if_unwanted))
            while not self._scheduler.is_stopped():
                if job := self._scheduler.pop_job(60):
                    self._attempt(job)

    def _stop_if_unwanted(self, *_: object) -> None:
        """A pass can take a minute on a CPU, and a cancelled one must not be waited for."""
        if self._job and not self._scheduler.is_job_active(self._job):
            raise _Abandoned

    def _attempt(self, job: Job) -> None:
        self._job = job
        try:
            with self._device.computing():
                self._execute(job)
        except Exception as error:  # it reaches whoever waits for the job's sessions
            self._scheduler.fail_job(job, f"a stage failed: {type(error).__name__}: {error}")
        finally:
            self._job = None

    def _tubelets_to_decode(self, tasks: list[Task]) -> slice:
        """The paper's head can skip what nobody reads, unless it is steadied."""
        if self._config.steadying != "none" or self._config.observer:
            return slice(None)
        read = sum(
            task.output_slot_mask << (self._config.window * i) for i, task in enumerate(tasks)
        )
        first, last = (read & -read).bit_length() - 1, read.bit_length() - 1
        return slice(first // 2, last // 2 + 1)

    def _execute(self, job: Job) -> None:
        started, tasks, device = time.monotonic(), job.tasks, self._device
        space = self._space.first(len(tasks))
        for source, offset, count in job.copies:
            device.copy(space.staged.data_ptr() + offset, source, count)
        space.slots.copy_(torch.from_numpy(job.slots).view(space.slots.shape))
        used, length = space, tasks[0].length
        excerpts = self._excerpts if tasks[0].subwindow_start >= 0 else None
        if self._config.observer and len(tasks) == 1 and length < self._config.window:
            used = space.opening(length + length % 2)  # it needs no padding, so a still is cheap
        (excerpts or self._stages).prepare(used)
        kept, selected = space.selection.counts.tolist(), time.monotonic()

        if excerpts:
            excerpts.infer(used, max(kept))
        else:
            self._stages.infer(used, max(kept), self._tubelets_to_decode(tasks))
        if used is not space:  # the last frame is read from the last slot
            for results in (space.logits, space.extents):
                results[0, -1] = results[0, length - 1]
        extents = space.extents.cpu().numpy()
        self._scheduler.log_job(JobRecord(tasks, kept, started, selected, time.monotonic()))
        if deliveries := self._scheduler.complete_job(job, extents):
            for destination, offset, count in deliveries:
                device.copy(destination, space.logits.data_ptr() + offset, count)
            device.wait()
            self._scheduler.commit_job(job)
