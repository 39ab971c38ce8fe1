"""Memory for a live stream: the objects that are known now, and those that each frame knew."""

from typing import NamedTuple

from runtime import _native
from runtime.memory.object_memory import ObjectMemory
from runtime.pipeline.estimate import Estimate
from runtime.pipeline.frame_record import FrameRecord, Sighting

_MOST_SURPRISE = 3  # standard deviations, beyond which a mask is another object's


class LiveFrame(NamedTuple):
    record: FrameRecord
    memories: dict[int, ObjectMemory]  # as they were named when it was pushed


class LiveMemory:
    def __init__(self, geometry: _native.Geometry, overrules_model: bool, lookahead: int) -> None:
        self._geometry, self._overrules, self._lookahead = geometry, overrules_model, lookahead
        self.known: dict[int, ObjectMemory] = {}
        self._newest: FrameRecord | None = None
        self._renamed: dict[int, int] = {}  # the newest frame's ids, for those merged since

    def see(self, record: FrameRecord, expired: list[int]) -> LiveFrame:
        for key in expired:
            self.known.pop(key, None)
        for key in record.visible:
            if key not in self.known:
                self.known[key] = ObjectMemory(self._geometry)
            self.known[key].see(record, key)
        self._newest, self._renamed = record, {}
        return LiveFrame(record, dict(self.known))

    def settle(self, frame: LiveFrame) -> None:
        """Takes in the model's answers, which come in order."""
        for key, prediction in frame.record.predictions.items():
            if key in frame.memories:
                frame.memories[key].complete(frame.record.index, prediction)

    def forget_before(self, frame: LiveFrame) -> None:
        for memory in frame.memories.values():
            memory.forget_before(frame.record.index)

    def in_order(self, frame: LiveFrame) -> dict[int, Estimate]:
        horizon = frame.record.index + 1 + self._lookahead
        pairs = sorted(frame.memories.items())
        return {key: self._estimate(frame.record, key, memory, horizon) for key, memory in pairs}

    def latest(self) -> dict[int, Estimate]:
        assert self._newest is not None
        record, horizon = self._newest, self._newest.index + 1
        return {
            key: self._estimate(record, self._renamed.get(key, key), memory, horizon)
            for key, memory in sorted(self.known.items())
        }

    def _estimate(
        self, record: FrameRecord, key: int, memory: ObjectMemory, horizon: int
    ) -> Estimate:
        own = Estimate(record.visible.get(key), record.predictions.get(key))
        if not self._overrules and own.prediction and own.box:
            return own
        return memory.recall(record, key, horizon, live=True)

    def remove(self, key: int) -> None:
        self.known.pop(key, None)

    def merge(self, old: int, new: int) -> None:
        assert self._newest is not None
        memory = self.known.pop(old)
        if new in self.known:
            memory.absorb(self.known[new])
        self.known[new] = memory
        if new not in self._newest.visible:
            self._renamed[new] = self._renamed.pop(old, old)

    def match(self, sighting: Sighting) -> int | None:
        """The mask may be of the newest frame or of the next."""
        assert self._newest is not None
        record = self._newest
        surprises = {
            key: memory.trajectory.compute_gating_distance(
                record.index + 1, *sighting, record.camera
            )
            for key, memory in self.known.items()
            if memory.hidden_since() <= record.index
        }
        best = min(surprises, key=surprises.__getitem__, default=None)
        return best if best is not None and surprises[best] <= _MOST_SURPRISE else None
