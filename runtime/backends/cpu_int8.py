"""int8 on a CPU, as a transformation of a loaded network: its blocks' products are swapped.

A few of a transformer's channels are far larger than the rest, and would take all of the eight
bits. So inputs and weights are both mixed by a Hadamard matrix, which spreads those channels and
leaves the product as it was (as in QuaRot, Ashkboos et al., 2024). Each row then gets a scale of
its own, and nothing needs calibrating.
"""

from functools import partial

import torch
from torch import Tensor, nn

from runtime.backends.cpu_kernels import HADAMARD_SIZE, Kernels, best_kernels
from runtime.model.block import Block
from runtime.model.layers import LinearGelu, swap_linears

_ZERO = 128


class Int8Linear(nn.Module):
    """oneDNN's product. Without VNNI that adds neighbouring products in 16 bits, so the weights
    are scaled for even the sum of two to fit a byte."""

    def __init__(self, layer: nn.Linear, typical_rows: int, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.bias, self.dtype = kernels, layer.bias.float(), layer.weight.dtype
        self.with_gelu = isinstance(layer, LinearGelu)
        weight, scales = kernels.quantize_rows(layer.weight, are_weights=True)
        self.packed = torch.ops.onednn.qlinear_prepack(weight, [typical_rows, layer.in_features])
        self.scales, self.zeros = (
            scales / HADAMARD_SIZE,
            torch.zeros_like(scales, dtype=torch.int64),
        )

    def forward(self, x: Tensor) -> Tensor:
        rows, scales = self.kernels.quantize_rows(x.flatten(0, -2), are_weights=False)
        out = self.product(rows)
        self.kernels.apply_int8_epilogue(out, scales, self.bias, self.with_gelu)
        return out.view(*x.shape[:-1], -1)

    def product(self, rows: Tensor) -> Tensor:
        weight, ending = (self.packed, self.scales, self.zeros), (self.dtype, "none", (), "")
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            rows, 1.0, _ZERO, *weight, None, 1.0, 0, *ending
        )
        return out


def _swapped(layer: nn.Linear, typical_rows: int) -> nn.Module:
    if layer.in_features % HADAMARD_SIZE or layer.out_features % 16:
        return layer
    return Int8Linear(layer, typical_rows, best_kernels())


def use_int8(network: nn.Module, typical_rows: int) -> None:
    for block in [module for module in network.modules() if isinstance(module, Block)]:
        swap_linears(block, partial(_swapped, typical_rows=typical_rows))
