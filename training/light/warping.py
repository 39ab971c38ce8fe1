"""Boxes and affine resampling of square images, in coordinates that run from -1 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor


def get_pixel_centers(size: int, device: torch.device) -> Tensor:
    """Return the [size] coordinates of the pixels along one side."""
    return (2 * torch.arange(size, device=device) + 1) / size - 1


def compute_boxes(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest (x, y) pixel center [..., 2] of bool masks [..., S, S].

    An empty mask gives 1 and -1, which leave a union of boxes unchanged.
    """
    steps = get_pixel_centers(masks.shape[-1], masks.device)
    occupied = torch.stack([masks.any(-2), masks.any(-1)], -2)
    return torch.where(occupied, steps, 1).amin(-1), torch.where(occupied, steps, -1).amax(-1)


def warp_planes(planes: Tensor, transforms: Tensor, padding: str = "zeros") -> Tensor:
    """Resample planes [N, C, S, S] in fp32 at `transforms` [N, 2, 3] times (x, y, 1)."""
    steps = get_pixel_centers(planes.shape[-1], planes.device)
    along_x, along_y, offset = transforms[:, None, None].unbind(-1)
    grid = along_x * steps[:, None] + along_y * steps[:, None, None] + offset
    return F.grid_sample(planes.float(), grid, padding_mode=padding, align_corners=False)
