"""New occluders for replayed examples, cut from the other examples of their batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from training.light.fast_layers import compile_on_gpu
from training.light.warping import compute_boxes, get_pixel_centers, warp_planes
from training.student import Example

_BARRIER_PROBABILITY, _POLE_PROBABILITY = 0.45, 0.12  # the others are objects
_BEHIND_PROBABILITY = 0.25  # so that a seam beside the target does not prove an occlusion
_MIN_REMAINING_FRACTION, _MIN_VISIBLE_FRACTION = 0.35, 0.25  # of the visible and amodal masks
_MIN_ZOOM = 0.4


@compile_on_gpu
def _draw_occluders(colors: Tensor, masks: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return colors [N, S, S, 3] and alpha [N, S, S], from donors' frames and [N, 8] samples."""
    kind, scale, x, y, side, tilt, width, _ = uniform[..., None, None].unbind(1)
    is_barrier = kind < _BARRIER_PROBABILITY
    scale = torch.where(is_barrier, 0.3, 0.65) + 0.8 * scale
    zero, offset_x, offset_y = (
        torch.zeros_like(x),
        scale * (0.6 - 1.2 * x),
        scale * (0.45 - 1.1 * y),
    )
    entries = [scale, zero, offset_x, zero, scale, offset_y]
    transforms = torch.cat(entries, 1).view(-1, 2, 3)
    colors = warp_planes(colors.permute(0, 3, 1, 2), transforms, "reflection").permute(0, 2, 3, 1)
    steps = get_pixel_centers(masks.shape[-1], masks.device)
    quarter_turns = (side > 0.22).int() + (side > 0.66) + (side > 0.88)  # most often from below
    angle = quarter_turns * math.pi / 2 + 4 * (tilt - 0.5) ** 3
    across = steps * angle.cos() + steps[:, None] * angle.sin() - (0.6 * x - 0.2)
    thickness = torch.where(kind < _POLE_PROBABILITY, 0.05 + 0.3 * width, 10)
    barrier = (across.minimum(thickness - across) * len(steps) / 3 + 0.5).clamp(0, 1)
    return colors, torch.where(is_barrier, barrier, warp_planes(masks[:, None], transforms)[:, 0])


def _find_squares(masks: Tensor) -> tuple[Tensor, Tensor]:
    """bool [N, S, S] -> the center [N, 2] (x, y) and the longer side [N] of each box."""
    low, high = compute_boxes(masks)
    return (low + high) / 2, (high - low).amax(1).clamp(min=0) + 2 / masks.shape[-1]


def paste_occluders(
    tensors: Example, example_indices: Tensor, probabilities: Tensor
) -> tuple[Example, Tensor, Tensor]:
    """Paste one occluder over each example, with its tubelets' `probabilities` [tubelets].

    The occluder is fixed in the crop, so it hides the same part in every frame. Returns the
    tensors, with fp32 `colours`, and the offset [tubelets, 2] and scale [tubelets] of a crop around
    what remains visible: the old crop would reveal where the target ends.
    """
    count, device = len(example_indices), example_indices.device
    visible, amodal, views = tensors["visible"], tensors["complete"], tensors["views"]
    uniform = torch.rand(count, 8, device=device)[example_indices]
    donors = torch.randint(count, (count,), device=device)[example_indices]
    colors, alpha = _draw_occluders(
        tensors["colours"][:, 0][donors], visible[:, 0][donors], uniform
    )

    planes = visible & (alpha <= 0.5)[:, None], visible, amodal
    areas = torch.stack([x.sum((1, 2, 3), dtype=torch.float32) for x in planes], 1)
    totals = torch.zeros_like(areas).index_add_(0, example_indices, areas)[example_indices]
    remaining, visible_area, amodal_area = totals.T
    minimum = (_MIN_REMAINING_FRACTION * visible_area).maximum(_MIN_VISIBLE_FRACTION * amodal_area)
    is_behind = uniform[:, 7] < probabilities * _BEHIND_PROBABILITY
    is_in_front = (uniform[:, 7] < probabilities) & ~is_behind & (remaining > minimum)
    pasted = _composite(colors, alpha, is_in_front, is_behind, tensors)
    (old_center, old_side), (center, side) = (
        _find_squares(x[:, 3] > 0.3) for x in (views, pasted["views"])
    )
    return pasted, (center - old_center).clamp(-0.5, 0.5), (side / old_side).clamp(min=_MIN_ZOOM)


@compile_on_gpu
def _composite(
    colors: Tensor, alpha: Tensor, is_in_front: Tensor, is_behind: Tensor, tensors: Example
) -> Example:
    alpha, is_in_front, is_behind = (
        x.view(len(x), 1, *x.shape[1:] or (1, 1)) for x in (alpha, is_in_front, is_behind)
    )
    occluders = tensors["occluders"].repeat_interleave(4, 2).repeat_interleave(4, 3)
    is_painted = is_in_front | (is_behind & ~tensors["complete"] & ~occluders)
    weight = (alpha * (is_painted & tensors["inside"]))[..., None]
    cover = (alpha > 0.5) & is_in_front
    quarter_cover = F.avg_pool2d(cover.float(), 4)
    hides_target = (cover & tensors["complete"]).flatten(2).any(2)[..., None, None]
    return tensors | {
        "colours": tensors["colours"].float().lerp(colors[:, None], weight),
        "visible": tensors["visible"] & ~cover,
        "half": tensors["half"] & (F.avg_pool2d(cover.float(), 2) < 0.5),
        "views": tensors["views"] * (1 - quarter_cover),
        "occluders": torch.where(quarter_cover > 0.5, hides_target, tensors["occluders"]),
    }
