"""The modules that have kernels. `forward` is the only way in, so any of them can be swapped."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from runtime.kernels.ops import TWIN_LAYERS, LayerOps


class KernelUser(nn.Module):
    ops: LayerOps = TWIN_LAYERS


class TubeletwiseModule(nn.Module):
    """A module that treats each tubelet by itself, so that it can run on a few at a time."""

    chunk_size: int | None = None  # tubelets; None runs all at once

    def map_chunks(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Return `function(*tensors)`. The first axis of each, and of the result, is tubelets."""
        if self.chunk_size is None:
            return function(*tensors)
        chunks = zip(*(x.split(self.chunk_size) for x in tensors), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks])


class LinearGelu(nn.Linear, KernelUser):
    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear_gelu(x, self.weight, self.bias)


class AddNorm(nn.LayerNorm, KernelUser):
    def forward(self, stream: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The fp32 sum, which may overwrite `stream`, and its norm in the update's dtype."""
        return self.ops.add_norm(stream, update, self.weight, self.bias)


class GroupNormGelu(nn.GroupNorm, KernelUser):
    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        return self.ops.group_norm_gelu(x, self.num_groups, self.weight, self.bias, shift)


def bind_kernels(network: nn.Module, ops: LayerOps) -> None:
    for module in network.modules():
        if isinstance(module, KernelUser):
            module.ops = ops


def swap_linears(network: nn.Module, make: Callable[[nn.Linear], nn.Module]) -> None:
    """What replaces a `LinearGelu` must apply the GELU too."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Linear):
            network.set_submodule(name, make(module))
