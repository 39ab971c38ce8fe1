"""`stream.latest()` with the model a fixed number of frames behind, however fast it really is."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime import Engine
from runtime.evaluation.scores import Mask
from runtime.pipeline.estimate import Prediction
from runtime.pipeline.frame_record import FrameRecord


def latest_behind(
    engine: Engine, frames: NDArray[np.uint8], visible: Mask, lag: int, stride: int | None = None
) -> Mask:
    """Each frame's mask, from completions of frames that are at least `lag` older.

    A window runs every `stride` frames, by default `lag`, and its answers are held back.
    """
    masks, stride = np.array(visible), stride or lag
    with engine.stream(stride) as stream:
        withheld: deque[tuple[FrameRecord, dict[int, Prediction]]] = deque()

        def withhold(records: Iterable[FrameRecord]) -> None:
            for record in records:
                withheld.append((record, record.predictions))
                record.predictions = {}  # or latest() would find the newest frame's own

        settle = stream._settle
        inner: Any = stream
        inner._settle = withhold
        for t, frame in enumerate(frames):
            stream.push(frame, visible[t])
            if (t + 1) % stride == 0 and t + 1 < len(frames):
                stream.flush()
            while withheld and withheld[0][0].index <= t - lag:
                record, answers = withheld.popleft()
                record.predictions = answers
                settle([record])
            if found := stream.latest().objects.get(1):
                masks[t] = found.mask
    return masks
