"""How sure a result is: of each pixel, and of the whole mask."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime import _native
from runtime.model.config import Calibration
from runtime.pipeline.boxes import BoxedMask
from runtime.pipeline.estimate import Estimate
from runtime.pipeline.paster import Paster

# Fitted on held-out scenes, and the same for every model.
_CARRIED = Calibration(sharpness=1, reliability=0.9)
_DOUBT_COST = 1.5  # for each object size of doubt about a carried shape's place
_AS_IT_SHOWS = 0.9  # a visible mask that the memory takes to be whole


def _calibration(estimate: Estimate, model: Calibration) -> Calibration:
    if not estimate.held:
        return model
    return Calibration(
        _CARRIED.sharpness, _CARRIED.reliability * math.exp(-_DOUBT_COST * estimate.doubt)
    )


def confidences(estimates: Sequence[Estimate], paster: Paster) -> list[float]:
    """The IoU to be expected, if each hidden pixel is right as often as its probability says."""
    completed = [(x.visible, x.prediction) for x in estimates if x.prediction]
    logits = iter(paster.on_host([x.room[x.row] for _, x in completed]))
    pixels = iter(paster.on_host([x.pixels for x, _ in completed if x]))
    found = []
    for estimate in estimates:
        visible, prediction = estimate.visible, estimate.prediction
        if prediction is None:
            found.append(_AS_IT_SHOWS if visible and estimate.age is not None else math.nan)
            continue
        sharpness, reliability = _calibration(estimate, paster.calibration)
        mask = visible and (visible.box, next(pixels))
        given = prediction.crop, prediction.working_box, next(logits)
        seen, hidden, right, missed = _native.compute_confidence_areas(
            paster.geometry, mask, given, sharpness
        )
        right, missed = reliability * right, missed + (1 - reliability) * right
        found.append(
            (seen + right) / max(seen + hidden + missed, 1e-9) if estimate.box else math.nan
        )
    return found


def probability(estimate: Estimate, whole: BoxedMask, paster: Paster) -> Tensor:
    """fp32 [H, W], beside the pasted mask, and above a half exactly where that is set."""
    image, place = paster.image, whole.pixels.device
    out = torch.zeros(image.shape, dtype=torch.float32, device=place)
    if prediction := estimate.prediction:
        y, x, side = prediction.crop
        (logits,) = paster.on_host([prediction.room[prediction.row]])
        square = F.interpolate(torch.from_numpy(logits)[None, None], (side, side), mode="bilinear")
        square = (square[0, 0] * _calibration(estimate, paster.calibration).sharpness).sigmoid()
        rows, columns = (
            torch.from_numpy(shown - start + 1).clamp(0, side + 1).to(place)
            for shown, start in zip(paster.working_pixels(), (y, x), strict=True)
        )
        out = F.pad(square.to(place), (1, 1, 1, 1))[rows][:, columns]
    mask, seen = (torch.zeros(image.shape, dtype=torch.bool, device=place) for _ in range(2))
    whole.draw(mask, image)
    if visible := estimate.visible:
        seen[visible.box.within(image)] = paster.beside(visible, seen)
    # The mask also holds the visible outline as it lies at the working size.
    return out.masked_fill_(~mask & (out > 0.5), 0.5).masked_fill_(seen | mask & (out <= 0.5), 1)
