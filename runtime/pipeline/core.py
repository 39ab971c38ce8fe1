"""The scheduler and its executor, from start-up to shut-down."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Protocol

from runtime import _native
from runtime.backends.base import Backend
from runtime.backends.gpu import Gpu
from runtime.pipeline.eager import EagerExecutor
from runtime.pipeline.graphs import GraphExecutor
from runtime.pipeline.ingest import Ingest
from runtime.pipeline.paster import Paster
from runtime.pipeline.session import Loans, Session, scheduler_errors
from runtime.pipeline.workspace import staging_bytes


class Executor(Protocol):
    def close(self) -> None:
        """Follows `Scheduler.stop`, and blocks until no job uses a session's memory."""


StartExecutor = Callable[[_native.Scheduler, Backend], Executor]


def start_executor(scheduler: _native.Scheduler, backend: Backend) -> Executor:
    return (GraphExecutor if isinstance(backend.device, Gpu) else EagerExecutor)(scheduler, backend)


class Pipeline:
    def __init__(self, backend: Backend, start: StartExecutor = start_executor) -> None:
        self._process = os.getpid()
        self._device, self._ops, self.config = backend.device, backend.ops, backend.config
        self.scheduler = _native.Scheduler(
            self.config.window, self.config.crop_size, backend.largest_batch, staging_bytes(backend)
        )
        self._lock = threading.RLock()  # garbage collection may close a session while it is held
        self._loans: dict[int, Loans] = {}
        self.executor = start(self.scheduler, backend)

    @property
    def forked(self) -> bool:
        """A forked child has the threads' objects and locks, but not the threads."""
        return os.getpid() != self._process

    def open(
        self, shape: tuple[int, int], options: _native.SessionOptions, swap_colours: bool
    ) -> tuple[Session, Paster]:
        geometry, loans = _native.Geometry(*shape), Loans(self._device, self.config.crop_size)
        with self._lock, scheduler_errors():
            number = self.scheduler.open_session(geometry, options)
            self._loans[number] = loans
        ingest = Ingest(self._device, self._ops, geometry, swap_colours)
        paster = Paster(self._device, self._ops, geometry, self.config.calibration)
        return Session(self.scheduler, number, loans, ingest), paster

    def release(self, session: Session) -> None:
        """Cancels what is left. Memory that a job still uses is freed by a later call."""
        if self.forked:
            return
        session.close()
        with self._lock:
            for number in list(self._loans):
                if not self.scheduler.is_in_use(number) and (
                    loans := self._loans.pop(number, None)
                ):
                    loans.clear()

    def close(self) -> None:
        if self.forked:
            # Leaked on purpose: destroying them would wait for threads that do not exist here.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self.scheduler.stop("the engine is closed")
        self.executor.close()
        del self.executor
        self._loans.clear()
