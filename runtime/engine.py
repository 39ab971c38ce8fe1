"""The public entry point."""

import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from types import TracebackType
from typing import Any

from runtime._native import CropRule, JobRecord, SessionOptions
from runtime.backends.base import Backend
from runtime.backends.choose import load_backend
from runtime.errors import BackendError, InputError
from runtime.memory.recorded import remembered
from runtime.model.catalog import DEFAULT_MODEL, Model, find_model
from runtime.options import Color, Recrop, is_bgr, recrop_setting
from runtime.pipeline.core import Pipeline
from runtime.pipeline.estimate import Estimate
from runtime.pipeline.frame_record import FrameRecord
from runtime.pipeline.inputs import Array, Chunk, Video, Visible
from runtime.pipeline.paster import Paster
from runtime.pipeline.session import Session
from runtime.results import FrameResult, Track, frame_result
from runtime.stream import Overload, Stream, live_settings

Result = dict[int, Track]


class Engine:
    """A loaded model and the scheduler in front of it. Threads may share one.

    Args:
        model: a shipped model's name, or a bundle's folder.
        backend: "auto", "cpu", "cuda" or "tensorrt".
        precision: "auto", "fp32", "bf16", "fp16", "fp8" or "int8".
        gpu: the index of the GPU, by default PyTorch's current one.

    Attributes:
        license: the weights' license as an SPDX expression, or None if the bundle states none.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
        backend: str = "auto",
        precision: str = "auto",
        *,
        gpu: int | None = None,
    ) -> None:
        model = find_model(model)
        self.license = model.licence
        loaded = load_backend(model, backend, precision, gpu)
        self._start(loaded, Pipeline(loaded))

    def _start(self, loaded: Backend, pipeline: Pipeline) -> None:
        self.backend, self.precision, self.config = loaded.name, loaded.precision, loaded.config
        self._pipeline = pipeline
        self._shut_down = weakref.finalize(self, self._pipeline.close)
        self._idle = threading.Condition()
        self._calls = 0
        self._closing = False

    def segment(
        self, frames: Array, visible: Visible, recrop: Recrop = None, color: Color = "rgb"
    ) -> Result:
        """The complete masks of a clip, as a track for each object id.

        Args:
            frames: uint8 [T, H, W, 3].
            visible: bool [T, H, W] for object 1, an integer id map, or {id: masks}.
            recrop: whether to look again, around the first pass's masks. "auto" does so only where
                that moves the crops. None is the model's own choice.
            color: the order of the frames' channels.
        """
        video = Video.of_frames(frames, visible)
        with self._call():
            session, paster = self._open(video, recrop, color, len(video.frames))
            try:
                settled = _settled(session, video.chunks(self.config.window))
                return _tracks(self._estimates(settled, paster), video.named_ids, paster)
            finally:
                self._pipeline.release(session)

    def submit(
        self, frames: Array, visible: Visible, recrop: Recrop = None, color: Color = "rgb"
    ) -> Future[Result]:
        """`segment`, without waiting. The arrays are read before it returns, and may be reused."""
        video = Video.of_frames(frames, visible)
        future: Future[Result] = Future()
        with self._call():
            session, paster = self._open(video, recrop, color, len(video.frames))
            try:
                for chunk in video.chunks(self.config.window):
                    session.push(chunk)
                session.finish()
            except BaseException:
                self._pipeline.release(session)
                raise
            future.add_done_callback(lambda _: session.close())  # cancelling stops the work
            work = future, session, paster, video.named_ids
            with self._idle:
                threading.Thread(target=self._resolve, args=work, name="occjepa-result").start()
                self._calls += 1
            # Before the caller's own callbacks, which may close the engine.
            future.add_done_callback(lambda _: self._end_call())
        return future

    def segment_iter(
        self, pairs: Iterable[tuple[Array, Visible]], recrop: Recrop = None, color: Color = "rgb"
    ) -> Generator[FrameResult, None, None]:
        """`segment`'s results for a video of any length, in order and in bounded memory.

        `pairs` gives each frame, uint8 [H, W, 3], with its visible masks. An object is in a
        result's `objects` unless it is absent from that frame.
        """
        videos = (Video.of_frame(*pair) for pair in pairs)
        if (first := next(videos, None)) is None:
            raise InputError("there are no frames to segment")
        self._check_usable()
        session, paster = self._open(first, recrop, color)

        def chunks() -> Iterator[Chunk]:
            for index, video in enumerate(chain([first], videos)):
                self._check_usable()
                video.require_shape(paster.image.shape, index)
                paster.follow(video.first_masks)
                yield next(video.chunks())

        try:
            for index, found in enumerate(self._estimates(_settled(session, chunks()), paster)):
                yield frame_result(index, found, paster)
        finally:
            self._pipeline.release(session)

    def stream(
        self,
        stride: int = 8,
        lookahead: int = 0,
        color: Color = "rgb",
        *,
        overload: Overload = "block",
        expire_after: int = 24,
        recrop: Recrop = None,
    ) -> Stream:
        """Opens a live stream. A frame waits at most stride - 1 + lookahead frames, plus compute.

        Args:
            stride: the frames between windows, which sets the cost.
            lookahead: the later frames that every result has seen.
            overload: "block" slows the caller and loses nothing; "drop" sheds work, and labels it.
            expire_after: the frames that an object may stay hidden before it is forgotten.
        """
        self._check_usable()
        live = live_settings(stride, lookahead, overload, expire_after, self.config.window)
        return Stream(self._pipeline, self._check_usable, self._options(recrop, **live), color)

    @contextmanager
    def record_jobs(self) -> Iterator[list[JobRecord]]:
        """For profiling: once the block ends, the list holds each job that ran during it."""
        jobs: list[JobRecord] = []
        self._pipeline.scheduler.start_log()
        try:
            yield jobs
        finally:
            jobs += self._pipeline.scheduler.stop_log()

    def close(self, wait: bool = True) -> None:
        """Refuses new work and frees the model. Results stay usable.

        Calls of `segment` and `submit` that have begun finish first or, without `wait`, fail.
        """
        self._closing = True
        try:
            if wait and not self._pipeline.forked:
                with self._idle:
                    self._idle.wait_for(lambda: not self._calls)
        finally:
            self._shut_down()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(wait=error is None)

    def _check_usable(self) -> None:
        if self._pipeline.forked:
            raise BackendError("an Engine does not survive a fork: create it in the child process")
        if self._closing:
            raise BackendError("the engine is closed")

    @contextmanager
    def _call(self) -> Iterator[None]:
        self._check_usable()  # before the lock, which a fork may have copied while it was held
        with self._idle:
            self._calls += 1
        try:
            yield
        finally:
            self._end_call()

    def _end_call(self) -> None:
        with self._idle:
            self._calls -= 1
            self._idle.notify_all()

    def _options(self, recrop: Recrop, **others: Any) -> SessionOptions:
        rule = CropRule.__members__[self.config.crop_rule]
        return SessionOptions(*recrop_setting(recrop, self.config), crop_rule=rule, **others)

    def _open(
        self, video: Video, recrop: Recrop, color: Color, length: int = 0
    ) -> tuple[Session, Paster]:
        options = self._options(recrop, length=length)
        session, paster = self._pipeline.open(video.frame_shape, options, is_bgr(color))
        paster.follow(video.first_masks)
        return session, paster

    def _estimates(
        self, frames: Iterable[FrameRecord], paster: Paster
    ) -> Iterator[dict[int, Estimate]]:
        if self.config.remembers:
            return remembered(frames, paster.geometry)
        return (frame.estimates() for frame in frames)

    def _resolve(
        self, future: Future[Result], session: Session, paster: Paster, ids: list[int]
    ) -> None:
        outcome: Result | Exception
        try:
            outcome = _tracks(self._estimates(session.drain(), paster), ids, paster)
        except Exception as error:
            outcome = error
        self._pipeline.release(session)
        if future.set_running_or_notify_cancel():
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


def _settled(session: Session, chunks: Iterable[Chunk]) -> Iterator[FrameRecord]:
    for chunk in chunks:
        session.push(chunk)
        yield from session.make_room()
    session.finish()
    yield from session.drain()


def _tracks(frames: Iterable[dict[int, Estimate]], named_ids: list[int], paster: Paster) -> Result:
    estimates = list(frames)
    ids, nothing = sorted(set(named_ids).union(*estimates)), Estimate(age=None)
    return {key: Track([frame.get(key, nothing) for frame in estimates], paster) for key in ids}
