"""Random changes to a batch on its device, so that a replayed example is never the same twice."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training.light.copy_paste import paste_occluders
from training.light.fast_layers import compile_on_gpu
from training.light.warping import warp_planes
from training.student import Example

_WARP_PROBABILITY, _BLUR_PROBABILITY = 0.75, 0.3
_MASKS = "visible", "complete", "inside", "drawn", "half", "occluders"


@compile_on_gpu
def warp_tubelets(matrices: Tensor, tensors: Example) -> Example:
    """Apply one affine map of `matrices` [tubelets, 2, 3] to all images of each tubelet."""
    colors = tensors["colours"].permute(0, 1, 4, 2, 3).flatten(1, 2)
    colors = warp_planes(colors, matrices, "reflection").unflatten(1, (2, 3)).permute(0, 1, 3, 4, 2)
    masks = {name: warp_planes(tensors[name], matrices) > 0.5 for name in _MASKS}
    return tensors | masks | {"colours": colors, "views": warp_planes(tensors["views"], matrices)}


@compile_on_gpu
def _degrade_colors(colors: Tensor, gain: Tensor, blur: Tensor, noise_std: Tensor) -> Tensor:
    """colors is [tubelets, 2, S, S, 3]. `blur`, from 0 to 2, fades to 1/2 and 1/4 resolution."""
    planes = colors.permute(0, 1, 4, 2, 3).flatten(1, 2)
    result: Tensor = planes
    for level, factor in enumerate((2, 4)):
        blurred = F.interpolate(F.avg_pool2d(planes, factor), planes.shape[-1], mode="bilinear")
        result = result.lerp(blurred, (blur - level).clamp(0, 1).view(-1, 1, 1, 1))
    result = result.unflatten(1, (2, 3)) * gain.view(-1, 1, 3, 1, 1)
    # Both frames get the same noise, since a still's are equal. Black padding stays black.
    noise = noise_std.view(-1, 1, 1, 1, 1) * torch.randn_like(result[:, :1, :1])
    result = result + torch.where(result > 0, noise, 0)
    return result.clamp(0, 255).permute(0, 1, 3, 4, 2)


def augment_batch(
    tensors: Example, example_indices: Tensor, paste_probabilities: Tensor
) -> Example:
    """Occlude, mirror, stretch, rotate, tint and blur each example. `colours` becomes fp32.

    `example_indices` [tubelets] is the example that each tubelet belongs to, and
    `paste_probabilities` [tubelets] is how often that gets a new occluder.
    """
    shape, device = (len(example_indices), 8), example_indices.device
    normal = torch.randn(shape, device=device)[example_indices]
    uniform = torch.rand(shape, device=device)[example_indices]
    stretch, rotation, shear, zoom = (normal[:, :4] * (uniform[:, :1] < _WARP_PROBABILITY)).T
    stretch, rotation, shear = 0.06 * stretch, 0.06 * rotation, 0.03 * shear
    mirror = torch.where(uniform[:, 1] < 0.5, -1, 1)
    entries = [mirror * stretch.exp(), shear - rotation, mirror * rotation, (-stretch).exp()]
    tensors, offset, scale = paste_occluders(tensors, example_indices, paste_probabilities)
    linear = torch.stack(entries, 1) * (scale * (-0.04 * zoom.abs()).exp())[:, None]
    tensors = warp_tubelets(torch.cat([linear.view(-1, 2, 2), offset[..., None]], 2), tensors)
    gain = (0.05 * normal[:, 4:7] + 0.1 * normal[:, 7:]).exp()
    blur = 2 * uniform[:, 2] * (uniform[:, 3] < _BLUR_PROBABILITY)
    noise_std = (10 * uniform[:, 4] - 6).clamp(min=0)
    return tensors | {"colours": _degrade_colors(tensors["colours"], gain, blur, noise_std)}
