"""What a fit minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.student import Example, Logits, stack

COARSE_SHARE = 0.3


def _dice(belief: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
    truth = truth * weight
    area, overlap, believed = (x.sum((1, 2)) for x in (truth, belief * truth, belief * weight))
    # Slack keeps an empty truth learnable. Anywhere else it would excuse missing a thin part.
    pixels = belief[0].numel()
    slack = torch.where(area < pixels / 1024, pixels / 512, 0)
    return (1 - (2 * overlap + slack) / (believed + area + slack)).mean()


def _hidden_dice(belief: Tensor, complete: Tensor, visible: Tensor, known: Tensor) -> Tensor:
    hidden = (complete - visible).clamp(min=0) / (1 - visible).clamp(min=1e-3)
    return _dice(belief, hidden, known * (1 - visible))


def coarse_loss(logits: Tensor, planes: Tensor) -> Tensor:
    complete, visible, known = F.adaptive_avg_pool2d(planes, logits.shape[-1])
    belief = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, complete, known)
    whole = _dice(belief, complete, known)
    return 4 * entropy + whole + _hidden_dice(belief, complete, visible, known)


def outline_of(complete: Tensor, visible: Tensor) -> Tensor:
    """The visible pixels at the object's own edge. All three are bool [frames, S, S]."""
    inner = F.pad(complete, (1, 1, 1, 1), value=True)
    inner = inner[:, 2:] & inner[:, 1:-1] & inner[:, :-2]
    return visible & ~(inner[..., 2:] & inner[..., 1:-1] & inner[..., :-2])


def final_loss(logits: Tensor, planes: Tensor, outline: Tensor) -> Tensor:
    """The result is joined with the visible mask, which knows its own outline better than a crop.

    So the logits are taught to stop just inside that outline, where enlarging leaves no halo.
    """
    complete, visible, known = planes
    # A hidden pixel counts double, or doubt would leave holes.
    weight = known * (1 + complete - 1.7 * visible + 0.2 * outline)
    belief = logits.sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits, complete * (1 - outline), weight)
    whole = _dice(torch.maximum(belief, visible), complete, known)
    return 4 * entropy + whole + _hidden_dice(belief, complete, visible, known)


def loss_of(logits: Logits, batch: list[Example]) -> Tensor:
    names = ("complete", "visible", "known")
    planes = torch.stack([stack(batch, name).flatten(0, 1) for name in names]).float()
    coarse = coarse_loss(logits.base, planes) + coarse_loss(logits.probe, planes)
    outline = outline_of(planes[0] > 0, planes[1] > 0).float()
    return final_loss(logits.final, planes, outline) + COARSE_SHARE * coarse
