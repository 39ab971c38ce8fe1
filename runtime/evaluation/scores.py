"""Metrics of amodal masks, in percent."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.io.regions import MIN_OCCLUDED_FRACTION

Mask = NDArray[np.bool_]


def iou(a: Mask, b: Mask) -> float:
    """Return the intersection over union of the bool masks `a` and `b`; 0 if both are empty."""
    return int(np.count_nonzero(a & b)) / max(int(np.count_nonzero(a | b)), 1)


def mean_percent(values: list[float]) -> float:
    """Return 100 times the mean of `values`, or NaN if there are none."""
    return 100 * float(np.mean(values)) if values else float("nan")


def _compute_centroid(mask: Mask) -> NDArray[np.float64]:
    return np.asarray(np.mean(np.divmod(np.flatnonzero(mask), mask.shape[1]), axis=1))


def _compute_flicker(previous: tuple[Mask, Mask], current: tuple[Mask, Mask]) -> float:
    """Return the pixels where the mask changes but the truth does not, over the truth's area.

    Each argument is a (mask, truth) pair. The frames are aligned by the truth's centroid, so that
    translation does not count as flicker.
    """
    first, second = (_compute_centroid(truth) for _, truth in (previous, current))
    row_shift, column_shift = np.rint(first - second).astype(int)
    mask, truth = (np.roll(x, (row_shift, column_shift), (0, 1)) for x in current)
    changed = (mask != previous[0]) & (truth == previous[1])
    return int(np.count_nonzero(changed)) / int(np.count_nonzero(truth))


@dataclass
class Scores:
    """Accumulates per-frame metrics, and reports their means in percent, or NaN without frames."""

    amodal_ious: list[float] = field(default_factory=list)
    hidden_ious: list[tuple[float, float]] = field(default_factory=list)  # hidden fraction, IoU
    flicker_ratios: list[float] = field(default_factory=list)

    def add(self, predicted: Iterable[Any], visible: Iterable[Mask], truth: Iterable[Mask]) -> None:
        """Add one clip's `predicted`, `visible` and `truth` masks, each bool [T, H, W].

        Frames with an empty ground truth are skipped.
        """
        previous = None
        for mask, visible_mask, true_mask in zip(predicted, visible, truth, strict=True):
            if not true_mask.any():
                previous = None
                continue
            current = mask | visible_mask, true_mask
            self.amodal_ious.append(iou(*current))
            if previous:
                self.flicker_ratios.append(_compute_flicker(previous, current))
            previous = current
            hidden = true_mask & ~visible_mask
            fraction = int(np.count_nonzero(hidden)) / int(np.count_nonzero(true_mask))
            if fraction >= MIN_OCCLUDED_FRACTION:
                self.hidden_ious.append((fraction, iou(mask & ~visible_mask, hidden)))

    @property
    def miou(self) -> float:
        """The mean IoU of the amodal masks."""
        return mean_percent(self.amodal_ious)

    @property
    def hidden_iou(self) -> float:
        """The mean IoU of the hidden parts, over frames at least 5% hidden. A miss counts as 0."""
        return self.hidden_iou_between(0, 1)

    @property
    def flicker(self) -> float:
        """The mean area that changes while the truth does not, relative to the true area."""
        return mean_percent(self.flicker_ratios)

    def hidden_iou_between(self, min_fraction: float, max_fraction: float) -> float:
        """Return `hidden_iou` for hidden fractions in (`min_fraction`, `max_fraction`]."""
        scores = [x for fraction, x in self.hidden_ious if min_fraction < fraction <= max_fraction]
        return mean_percent(scores)
