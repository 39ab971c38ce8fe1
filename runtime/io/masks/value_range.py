"""Infers, once per sequence, whether float or signed masks are probabilities, logits or ids."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.runs import IntArray

_MAX_OVERSHOOT = 0.5  # Cubic and Lanczos filters overshoot [0, 1] by less than this.


def is_nonnegative_integer(array: NDArray[Any]) -> bool:
    """Return whether `array` is bool or non-negative integers, and so needs no conversion."""
    return array.dtype.kind in "bu" or (array.dtype.kind == "i" and array.min() >= 0)


@dataclass(frozen=True)
class ValueConverter:
    """A callable that converts a mask array to non-negative integers with `convert`.

    `is_unit_range` is whether it scales [0, 1] to [0, 255].
    """

    convert: Callable[[NDArray[Any]], NDArray[Any]]
    is_unit_range: bool = False

    def __call__(self, array: NDArray[Any]) -> IntArray:
        return self.convert(array)

    @classmethod
    def from_arrays(cls, arrays: Iterable[NDArray[Any]], source: Path) -> "ValueConverter":
        """Choose the conversion from all the `arrays` of a sequence.

        Raises an `InputError` that names `source` if values are non-finite, too large or ambiguous.
        """
        stats = _ValueStatistics()
        for array in arrays:
            if not np.isfinite(array).all():
                raise InputError(f"{source} has NaN or infinite values: masks must be finite")
            stats.add(array)
        if stats.maximum >= 2**63:
            raise InputError(f"{source} holds {stats.maximum:g}, but ids must be below 2**63")
        if (
            not stats.is_integral
            and stats.minimum > -_MAX_OVERSHOOT
            and stats.maximum < 1 + _MAX_OVERSHOOT
        ):
            return cls(_quantize_probabilities, is_unit_range=True)
        if _are_logits(stats, source):
            return cls(lambda x: (x > 0).view(np.uint8))
        dtype = np.uint8 if stats.maximum < 255.5 else np.int64
        if stats.is_integral:
            return cls(lambda x: x.clip(min=0).astype(dtype))
        gain = max(1, 255 // stats.maximum)  # Preserves interpolated edges through rounding.
        return cls(lambda x: np.rint(x.clip(min=0) * gain).astype(dtype))


def _are_logits(stats: "_ValueStatistics", source: Path) -> bool:
    """Logits are mostly negative. Ids are mostly 0, or use one negative background value."""
    if not stats.is_integral:
        return (
            stats.negative_count > stats.zero_count
            or stats.minimum < -_MAX_OVERSHOOT * stats.maximum
        )
    if stats.negative_count <= stats.zero_count:
        return False
    has_several_positives = stats.min_positive < stats.maximum
    if (stats.zero_count and stats.minimum == stats.max_negative) or (
        has_several_positives and stats.minimum < stats.max_negative
    ):
        raise InputError(
            f"{source} is mostly negative integers, down to {stats.minimum:g}, so the "
            "object values are ambiguous: use 0 for the background, and ids from 1"
        )
    return not has_several_positives and stats.minimum != -1


def _quantize_probabilities(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale [0, 1] to uint8, so that a result exceeds 127 exactly where `array` exceeds 0.5."""
    return np.asarray(np.ceil(array.astype(np.float32).clip(0, 1) * 255 - 0.5), np.uint8)


@dataclass
class _ValueStatistics:
    minimum: float = np.inf
    max_negative: float = -np.inf
    min_positive: float = np.inf
    maximum: float = -np.inf
    negative_count: int = 0
    zero_count: int = 0
    is_integral: bool = True

    def add(self, array: NDArray[Any]) -> None:
        self.minimum = min(self.minimum, float(array.min()))
        self.maximum = max(self.maximum, float(array.max()))
        self.negative_count += int(np.count_nonzero(array < 0))
        self.zero_count += int(np.count_nonzero(array == 0))
        self.is_integral = self.is_integral and (
            array.dtype.kind != "f" or (array == np.rint(array)).all()
        )
        if self.is_integral:
            negative, positive = array[array < 0], array[array > 0]
            self.max_negative = max(self.max_negative, negative.max() if negative.size else -np.inf)
            self.min_positive = min(self.min_positive, positive.min() if positive.size else np.inf)
