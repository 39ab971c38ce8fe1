"""One video's or stream's way through the scheduler, and the memory that it lends to jobs."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from runtime import _native
from runtime.backends.device import Device
from runtime.errors import BackendError
from runtime.pipeline.boxes import Box
from runtime.pipeline.estimate import Prediction
from runtime.pipeline.frame_record import FrameRecord
from runtime.pipeline.ingest import Ingest, Ingested
from runtime.pipeline.inputs import Chunk

_WAKE_SECONDS = 0.05  # Python handles Ctrl-C only between native calls


@contextmanager
def scheduler_errors() -> Iterator[None]:
    try:
        yield
    except _native.SessionError as failure:
        raise BackendError(str(failure)) from None


class Loans:
    """Keeps alive what the scheduler knows only by address."""

    def __init__(self, device: Device, crop_size: int) -> None:
        self._device, self._crop_size = device, crop_size
        self._inputs: deque[tuple[int, Tensor, Tensor]] = deque()  # end frame, frames and masks
        self._rooms: dict[int, Tensor] = {}

    def lend_inputs(self, end: int, chunk: Ingested) -> tuple[int, int]:
        self._inputs.append((end, chunk.frames, chunk.masks))
        return chunk.frames.data_ptr(), chunk.masks.data_ptr()

    def release_inputs(self, end: int) -> None:
        while self._inputs and self._inputs[0][0] <= end:
            self._inputs.popleft()

    def lend_rooms(self, frame_counts: list[int]) -> list[int]:
        with self._device.ingesting():
            rooms = [self._device.room_for_logits(x, self._crop_size) for x in frame_counts]
        self._rooms |= {room.data_ptr(): room for room in rooms}
        return [room.data_ptr() for room in rooms]

    def take_room(self, address: int) -> Tensor:
        return self._rooms.pop(address)

    def clear(self) -> None:
        self._inputs.clear()
        self._rooms.clear()


class Session:
    """For one thread at a time, except `close`."""

    def __init__(
        self, scheduler: _native.Scheduler, number: int, loans: Loans, ingest: Ingest
    ) -> None:
        self._scheduler, self._number, self._loans, self.ingest = scheduler, number, loans, ingest
        self._waiting: deque[FrameRecord] = deque()
        self.pushed = 0
        self.settled = 0

    @scheduler_errors()
    def push(
        self, chunk: Chunk, then: Callable[[FrameRecord, list[int]], None] | None = None
    ) -> None:
        """`then` gets the last frame and the objects that expired with it, as part of the push."""
        new = self.ingest(chunk, self.pushed)
        with self._all_or_nothing():
            self._waiting.extend(new.records)
            self.pushed += len(new.records)
            addresses = self._loans.lend_inputs(self.pushed, new)
            camera = [record.camera for record in new.records]
            expired = self._scheduler.push_frames(self._number, *addresses, camera, new.sightings)
            self._house()
            if then:
                then(new.records[-1], expired)

    def _house(self) -> None:
        if frame_counts := self._scheduler.get_buffer_requests(self._number):
            self._scheduler.assign_buffers(self._number, self._loans.lend_rooms(frame_counts))

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Cut short, the two sides' counts could differ, and a later wait would never end."""
        try:
            yield
        except _native.SessionError:
            raise
        except BaseException:
            self.close()
            raise

    def busy_seconds(self) -> float:
        return self._scheduler.get_busy_seconds(self._number)

    @scheduler_errors()
    def set_priority(self, object_id: int, priority: int) -> None:
        self._scheduler.set_priority(self._number, object_id, priority)

    @scheduler_errors()
    def retire(self, object_id: int, heir: int | None = None) -> None:
        self._scheduler.retire_object(self._number, object_id, heir)

    @scheduler_errors()
    def finish(self) -> None:
        with self._all_or_nothing():
            self._scheduler.finish_input(self._number)
            self._house()

    @scheduler_errors()
    def wait(self, seconds: float = _WAKE_SECONDS, or_for_room: bool = False) -> bool:
        """Whether there are frames to take, or room to push, after a short wait at most."""
        seconds = min(seconds, _WAKE_SECONDS)
        return self._scheduler.wait_for_progress(self._number, self.settled, or_for_room, seconds)

    @scheduler_errors()
    def has_room(self) -> bool:
        return self._scheduler.can_accept_frames(self._number)

    def make_room(self) -> Iterator[FrameRecord]:
        """Yields what settles until the scheduler wants more frames."""
        yield from self.take()
        while not self.has_room():
            if self.wait(or_for_room=True):
                yield from self.take()

    def drain(self) -> Iterator[FrameRecord]:
        """Follows `finish`."""
        while self.settled < self.pushed:
            if self.wait():
                yield from self.take()

    @scheduler_errors()
    def take(self) -> list[FrameRecord]:
        with self._all_or_nothing():
            pieces, settled, released = self._scheduler.pop_results(self._number)
            for piece in pieces:
                self._file(piece)
            self._loans.release_inputs(released)
            frames = [self._waiting.popleft() for _ in range(settled - self.settled)]
            self.settled = settled
        return frames

    def _file(self, piece: _native.WindowResult) -> None:
        frames = [self._waiting[index - self.settled] for index in range(*piece.frames)]
        for frame in frames:
            frame.shed[piece.object_id] = piece.shed_flags
        if not piece.logits:
            return
        room = self._loans.take_room(piece.logits)
        for index, row in enumerate(piece.predictions.tolist()):
            crop, boxes = (row[0], row[1], row[2]), (Box(*row[3:7]), Box(*row[7:]))
            frames[index].predictions[piece.object_id] = Prediction(crop, *boxes, room, index)

    def close(self) -> None:
        self._scheduler.close_session(self._number)
