"""Live, multi-object streams."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import TracebackType
from typing import Literal, NamedTuple, TypeAlias

from runtime._native import SessionOptions, ShedFlag
from runtime.errors import BackendError, InputError
from runtime.memory.live import LiveFrame, LiveMemory
from runtime.options import Color, is_bgr
from runtime.pipeline.core import Pipeline
from runtime.pipeline.frame_record import FrameRecord
from runtime.pipeline.inputs import Array, Video, Visible, object_id, single_mask
from runtime.pipeline.paster import Paster
from runtime.pipeline.session import Session
from runtime.results import FrameResult, frame_result

Overload: TypeAlias = Literal["block", "drop"]

_SHED_LABELS = {int(bit): label for label, bit in ShedFlag.__members__.items()}
_RECENT_FRAMES = 120


@dataclass(frozen=True)
class StreamStats:
    """Delay and load are over the last 120 frames. The counts are since the start."""

    pushed: int
    returned: int
    objects: int
    delay_seconds: float  # the mean time from a frame's push until it was returned
    worst_delay_seconds: float
    delay_frames: float  # the mean number of frames pushed in that time
    load: float  # the share of the time that the device worked for this stream
    shed: dict[str, int]  # object results with each `degraded` label


def live_settings(
    stride: int, lookahead: int, overload: Overload, expire_after: int, window: int
) -> dict[str, int]:
    if not all(isinstance(value, int) for value in (stride, lookahead, expire_after)):
        raise InputError("stride, lookahead and expire_after are whole numbers of frames")
    if stride < 1 or lookahead < 0 or stride + lookahead > window:
        raise InputError(
            f"the stride must be at least 1, the lookahead at least 0, and their sum at most "
            f"{window}, not {stride} and {lookahead}"
        )
    if overload not in ("block", "drop"):
        raise InputError(f"overload must be 'block' or 'drop', not {overload!r}")
    if expire_after < 0:
        raise InputError(f"expire_after cannot be negative, as {expire_after} is")
    return {
        "stride": stride,
        "lookahead": lookahead,
        "expire_after": min(expire_after, 2**62),
        "shed_load": overload == "drop",
    }


class _Camera(NamedTuple):
    """What a stream has once it knows its frames' size."""

    session: Session
    paster: Paster
    memory: LiveMemory


class Stream:
    """One camera; see `Engine.stream`. For one thread at a time, except `close` and `stats`."""

    def __init__(
        self,
        pipeline: Pipeline,
        check_engine: Callable[[], None],
        options: SessionOptions,
        color: Color,
    ) -> None:
        self._pipeline, self._check_engine, self._options = pipeline, check_engine, options
        self._swap_colours = is_bgr(color)
        self._opened: _Camera | None = None
        self._closed = False
        self._priorities: dict[int, int] = {}
        self._unsettled: deque[LiveFrame] = deque()  # those that the model may still answer for
        self._unanswered: deque[LiveFrame] = deque()  # those that have no result yet
        self._stamps: dict[int, tuple[object, float]] = {}  # the caller's, and the time of the push
        self._newest_stamp: object = None
        self._ready: list[FrameResult] = []  # kept here, so that Ctrl-C in a wait loses nothing
        self._pushed = self._returned = 0
        self._shed = Counter(dict.fromkeys(_SHED_LABELS.values(), 0))
        self._delays: deque[tuple[float, int]] = deque(maxlen=_RECENT_FRAMES)
        self._busy: deque[tuple[float, float]] = deque(maxlen=_RECENT_FRAMES)

    def push(self, frame: Array, visible: Visible, timestamp: object = None) -> list[FrameResult]:
        """Adds a frame, and returns the earlier frames that have finished, in order.

        `frame` is uint8 [H, W, 3], and `visible` is {id: mask [H, W]} or an id map. Both may be
        reused at once. A refused frame leaves the stream as it was.
        """
        self._check_usable()
        arrived, video = time.monotonic(), Video.of_frame(frame, visible)
        session, paster, memory = (
            self._opened if self._opened and self._pushed else self._open(video)
        )
        video.require_shape(paster.image.shape, self._pushed)
        paster.follow(video.first_masks)

        def note(record: FrameRecord, expired: list[int]) -> None:
            self._stamps[record.index], self._newest_stamp = (timestamp, arrived), timestamp
            self._unsettled.append(memory.see(record, expired))
            self._unanswered.append(self._unsettled[-1])
            self._pushed += 1

        session.push(next(video.chunks()), note)
        self._settle(session.make_room())
        while self._options.shed_load and len(self._unanswered) > 2 * self._pipeline.config.window:
            self._answer(overdue=True)
        return self._hand_over()

    def latest(self) -> FrameResult:
        """The frame just pushed, at once: the newest completed shapes, moved onto it."""
        session, paster, memory = self._started()
        self._settle(session.take())
        return frame_result(self._pushed - 1, memory.latest(), paster, self._newest_stamp)

    def poll(self, timeout: float = 0.0) -> list[FrameResult]:
        """The frames that have finished, waiting up to `timeout` seconds for the first."""
        self._check_usable()
        deadline = time.monotonic() + timeout
        while self._opened and not self._ready:
            self._opened.session.wait(left := max(0, deadline - time.monotonic()))
            self._settle(self._opened.session.take())
            if not left:
                break
        return self._hand_over()

    def flush(self) -> list[FrameResult]:
        """Finishes every frame pushed so far, and returns the rest. The stream can go on."""
        self._check_usable()
        if self._opened:
            self._opened.session.finish()
            self._settle(self._opened.session.drain())
        return self._hand_over()

    def match(self, mask: Array) -> int | None:
        """The hidden id that this newly seen mask [H, W] most likely continues, or None."""
        self._check_usable()
        if not (self._opened and self._pushed):
            return None
        session, paster, memory = self._opened
        sighting = session.ingest.sight(single_mask(mask, paster.image.shape))
        return memory.match(sighting) if sighting else None

    def merge(self, old: int, new: int) -> None:
        """The object that was `old` goes on as `new`, with its memory."""
        (session, _, memory), old, new = self._started(), object_id(old), object_id(new)
        if old not in memory.known:
            raise InputError(f"the stream knows no object {old}: it was never seen, or has expired")
        if old != new:
            session.retire(old, new)
            memory.merge(old, new)

    def remove(self, key: int) -> None:
        """Forgets an object at once. If its id is pushed again, that is a new object."""
        self._check_usable()
        self._priorities.pop(key := object_id(key), None)
        if self._opened:
            self._opened.session.retire(key)
            self._opened.memory.remove(key)

    def set_priority(self, key: int, priority: int) -> None:
        """Of this stream's objects, higher ones run first and are shed last. The default is 0."""
        self._check_usable()
        if not isinstance(priority, int) or abs(priority) >= 2**31:
            raise InputError(f"a priority is a 32-bit integer, not {priority!r}")
        if self._opened:
            self._opened.session.set_priority(object_id(key), priority)
        if not self._pushed:
            self._priorities[object_id(key)] = priority

    @property
    def stats(self) -> StreamStats:
        delays, busy = list(self._delays) or [(0.0, 0)], list(self._busy) or [(0.0, 0.0)]
        elapsed = busy[-1][0] - busy[0][0]
        return StreamStats(
            pushed=self._pushed,
            returned=self._returned,
            objects=len(self._opened.memory.known) if self._opened else 0,
            delay_seconds=sum(seconds for seconds, _ in delays) / len(delays),
            worst_delay_seconds=max(delays)[0],
            delay_frames=sum(frames for _, frames in delays) / len(delays),
            load=min(1.0, max(0.0, busy[-1][1] - busy[0][1]) / elapsed) if elapsed else 0.0,
            shed=dict(self._shed),
        )

    def close(self) -> None:
        """Abandons the frames that have not been returned: `flush` first to keep them."""
        self._closed = True
        if self._opened:
            self._pipeline.release(self._opened.session)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_opened"):
            self.close()

    def _check_usable(self) -> None:
        self._check_engine()
        if self._closed:
            raise BackendError("the stream is closed")

    def _started(self) -> _Camera:
        self._check_usable()
        if not (self._opened and self._pushed):
            raise InputError("no frame has been pushed yet")
        return self._opened

    def _open(self, video: Video) -> _Camera:
        if self._opened:  # by a first frame that was then refused
            self._pipeline.release(self._opened.session)
        session, paster = self._pipeline.open(video.frame_shape, self._options, self._swap_colours)
        memory = LiveMemory(
            paster.geometry, self._pipeline.config.remembers, self._options.lookahead
        )
        self._opened = _Camera(session, paster, memory)
        for key, priority in self._priorities.items():
            session.set_priority(key, priority)
        self._busy.append((time.monotonic(), 0.0))
        return self._opened

    def _settle(self, records: Iterable[FrameRecord]) -> None:
        assert self._opened is not None
        for _ in records:
            self._opened.memory.settle(frame := self._unsettled.popleft())
            if self._unanswered and self._unanswered[0] is frame:
                self._answer(overdue=False)
            self._opened.memory.forget_before(frame)

    def _answer(self, overdue: bool) -> None:
        """An overdue frame goes without whatever answers the model has not given yet."""
        assert self._opened is not None
        frame = self._unanswered[0]
        record, estimates = frame.record, self._opened.memory.in_order(frame)
        result = frame_result(
            record.index, estimates, self._opened.paster, self._stamps[record.index][0]
        )
        for key, found in result.objects.items():
            shed = record.shed.get(key, int(ShedFlag.skipped) if overdue else 0)
            found.degraded = tuple(label for bit, label in _SHED_LABELS.items() if shed & bit)
            self._shed.update(found.degraded)
        self._ready.append(result)
        self._unanswered.popleft()

    def _hand_over(self) -> list[FrameResult]:
        now = time.monotonic()
        if self._opened:
            self._busy.append((now, self._opened.session.busy_seconds()))
        results, self._ready = self._ready, []
        for result in results:
            _, arrived = self._stamps.pop(result.index)
            self._delays.append((now - arrived, self._pushed - 1 - result.index))
        self._returned += len(results)
        return results
