"""The int8 storage of matrices in bundles of version 4 (docs/formats.md)."""

import torch
from torch import Tensor

SCALE_SUFFIX = ".scale"
_GROUP_SIZE = 64  # consecutive values that share a scale
_MIN_VALUE_COUNT = 16384  # smaller tensors add little to a file
_MIN_SCALE = 2.0**-24  # the smallest positive fp16 value


def quantize_tensor(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return the entries that store `tensor` under `name`.

    A large matrix or convolution kernel becomes int8 values and an fp16 scale for each group.
    Any other tensor, and the position embedding, is stored as it is.
    """
    count = tensor.numel()
    if tensor.ndim < 2 or count < _MIN_VALUE_COUNT or count % _GROUP_SIZE or "places" in name:
        return {name: tensor}
    groups = tensor.float().reshape(-1, _GROUP_SIZE)
    scales = (groups.abs().amax(1) / 127).clamp(min=_MIN_SCALE).half()
    values = (groups / scales.float()[:, None]).round().clamp(-127, 127).to(torch.int8)
    return {name: values.view(tensor.shape), name + SCALE_SUFFIX: scales}


def dequantize_tensor(values: Tensor, scales: Tensor) -> Tensor:
    """Return the fp32 tensor for int8 `values` and the [group_count] `scales` of their groups."""
    return values.view(len(scales), -1).float().mul_(scales[:, None]).view(values.shape)
