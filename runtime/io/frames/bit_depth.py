"""Converts frames of more than 8 bits to 8 bits, with one mapping for the whole sequence."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_OUTLIER_PERCENT = 0.1  # Ignored at each end of the range, to exclude stuck sensor pixels.


@dataclass(frozen=True)
class IntensityRange:
    """The input values `black` and `white` that map to 0 and 255. Call it to convert a frame."""

    black: float
    white: float

    @classmethod
    def from_frames(cls, frames: Iterable[NDArray[Any]]) -> "IntensityRange":
        """Return the standard range that `frames` fill, if there is one.

        Otherwise, as for thermal images, return their own range, which stretches the contrast.
        """
        percentiles = [
            np.percentile(values, [0, _OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT, 100])
            for frame in frames
            if (values := frame[np.isfinite(frame)]).size
        ] or [np.zeros(4)]
        minimum, low = np.min(percentiles, axis=0)[:2]
        high, maximum = np.max(percentiles, axis=0)[2:]
        if low == high:
            low, high = minimum, maximum
        white = next((white for white in _STANDARD_WHITE_LEVELS if high <= white), None)
        if white and low >= 0 and (high == low or high - low >= white / 4):
            return cls(0, white)
        return cls(float(low), float(high if high > low else low + 1))

    def __call__(self, frame: NDArray[Any]) -> NDArray[np.uint8]:
        scaled = (frame.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return np.asarray(np.nan_to_num(scaled).clip(0, 255).round(), np.uint8)
