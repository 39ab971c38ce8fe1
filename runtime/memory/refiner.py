"""The shipped weights of the refiner, which csrc/tracking/refiner.h describes."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from runtime import _native

Refiner = Callable[[_native.Geometry, _native.RefinerInput], "_native.FusedMask"]


@cache
def shipped_refiner() -> Refiner:
    return _native.Refiner(np.load(Path(__file__).parents[1] / "models" / "refiner.npy"))
