"""The cpu backend."""

import ctypes
import platform

import numpy as np
import torch
from torch import Tensor, nn

from runtime.backends.base import Backend
from runtime.backends.cpu_int8 import use_int8
from runtime.backends.cpu_kernels import cpu_layers
from runtime.backends.cpu_library import instruction_sets
from runtime.backends.cpu_stages import compiled_stages
from runtime.backends.device import Device
from runtime.backends.precision import load_network, resolve_precision
from runtime.kernels.ops import LayerOps
from runtime.model.catalog import Model
from runtime.model.layers import LinearGelu, TubeletwiseModule, bind_kernels, swap_linears

# malloc maps a block of 32 MB or more afresh each time, and its page faults cost a sixth as much
# as the product that fills it.
_REUSED_BYTES = 30 << 20
_CHUNK_TUBELETS = 4  # as fast as a whole window, with 100 MB less of activations for `base`


class PackedLinear(nn.Module):
    """oneDNN's product, on a weight laid out for it once, with any GELU fused in.

    `F.linear` goes through MKL in fp32, which reaches a third of this rate on AMD's AVX-512.
    """

    def __init__(self, layer: nn.Linear, typical_rows: int) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), typical_rows)
        self.bias, self.width = layer.bias, layer.out_features
        self.ending: tuple[str, list[float], str] = (
            ("gelu", [], "none") if isinstance(layer, LinearGelu) else ("none", [], "")
        )

    def forward(self, x: Tensor) -> Tensor:
        count = x.numel() // x.shape[-1] * self.width * x.itemsize
        if count <= _REUSED_BYTES:
            return self._product(x)
        # NumPy asks for huge pages.
        out = torch.from_numpy(np.empty(count, np.uint8)).view(x.dtype).view(-1, self.width)
        parts = 2 * count // _REUSED_BYTES + 1
        for rows, into in zip(x.flatten(0, -2).chunk(parts), out.chunk(parts), strict=True):
            into.copy_(self._product(rows))
        return out.view(*x.shape[:-1], -1)

    def _product(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, *self.ending)
        return out


def can_pack(dtype: torch.dtype) -> bool:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False  # on Arm, `F.linear` itself goes to oneDNN
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def tune_for_cpu(network: nn.Module, dtype: torch.dtype, typical_rows: int) -> LayerOps:
    # With AVX2 alone, `F.linear` is the faster, above all with a GELU.
    if can_pack(dtype) and torch.backends.cpu.get_cpu_capability() == "AVX512":
        swap_linears(network, lambda layer: PackedLinear(layer, typical_rows))
    for parameter in network.parameters():
        parameter.data = parameter.clone()
    for module in network.modules():
        if isinstance(module, TubeletwiseModule):
            module.chunk_size = _CHUNK_TUBELETS
    layers = cpu_layers(dtype)
    bind_kernels(network, layers)
    return layers


def cpu_backend(model: Model, precision: str) -> Backend:
    device, config = Device(), model.config
    precision = resolve_precision(precision, config, device)
    # Packing copies nearly all of the weights, so only the rest need a copy of their own.
    network = load_network(model, precision, device.torch_device, borrow=True)
    if precision == "int8":
        use_int8(network, config.tokens)
    layers = tune_for_cpu(network, network.mask_token.dtype, config.tokens)
    # glibc would keep the freed fp32 weights, 190 MB for a light model, in this thread's arena.
    ctypes.CDLL(None).malloc_trim(0)
    stages = compiled_stages(instruction_sets()[-1])
    return Backend("cpu", precision, config, device, network, layers, stages)
