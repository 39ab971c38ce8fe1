"""Memory for a recorded video, where both sides of a gap can be used."""

from collections import deque
from collections.abc import Iterable, Iterator

from runtime import _native
from runtime.memory.object_memory import ObjectMemory
from runtime.pipeline.estimate import Estimate
from runtime.pipeline.frame_record import FrameRecord

# The same for every frame, so that no result depends on where windows or chunks fall.
DELAY = _native.MAX_GAP_FRAMES + _native.LOOKAHEAD_FRAMES + 1


def remembered(
    frames: Iterable[FrameRecord], geometry: _native.Geometry
) -> Iterator[dict[int, Estimate]]:
    """Each settled frame's estimates, in order, once `DELAY` more have come."""
    memories: dict[int, ObjectMemory] = {}
    waiting: deque[FrameRecord] = deque()

    def oldest() -> dict[int, Estimate]:
        frame, estimates = waiting.popleft(), {}
        for key, memory in sorted(memories.items()):
            estimates[key] = memory.recall(frame, key, frame.index + DELAY, live=False)
            memory.forget_before(frame.index)
            if frame.index - memory.hidden_since() > _native.MAX_GAP_FRAMES:
                del memories[key]
        return {key: Estimate(mask, age=None) for key, mask in frame.visible.items()} | estimates

    for frame in frames:
        for key in frame.sightings:
            if key not in memories:
                memories[key] = ObjectMemory(geometry)
            memories[key].see(frame, key)
            if key in frame.predictions:
                memories[key].complete(frame.index, frame.predictions[key])
        waiting.append(frame)
        if len(waiting) > DELAY:
            yield oldest()
    while waiting:
        yield oldest()
