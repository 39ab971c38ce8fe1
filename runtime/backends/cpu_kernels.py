"""The layers' kernels for a CPU (csrc/cpu). Like Triton's, they work in place where they can."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from runtime.backends.cpu_library import (
    DTYPES,
    Library,
    check_multiple,
    check_tensor,
    get_address,
    get_launch_arguments,
    instruction_sets,
)
from runtime.backends.device import processor_flags
from runtime.kernels import add_norm, group_norm_gelu
from runtime.kernels.ops import TWIN_LAYERS, LayerOps

HADAMARD_SIZE = 128  # channels, as in csrc/cpu/int8.cpp
_MAX_HEAD_SIZE = 64  # as in csrc/cpu/attention.cpp


def cpu_layers(dtype: torch.dtype) -> LayerOps:
    if dtype not in DTYPES:
        return TWIN_LAYERS
    best = instruction_sets()[-1]
    layers = compiled_layers(best)
    # PyTorch's attention can use AMX and Arm's matrix instructions, which ours cannot.
    if best == "default" or (dtype == torch.bfloat16 and "amx_bf16" in processor_flags()):
        return replace(layers, attend=TWIN_LAYERS.attend)
    return layers


@cache
def best_kernels() -> "Kernels":
    return Kernels(instruction_sets()[-1])


@cache
def compiled_layers(instruction_set: str) -> LayerOps:
    kernels = Kernels(instruction_set)
    return replace(
        TWIN_LAYERS,
        rotary=kernels.rotary,
        attend=kernels.attend,
        add_norm=kernels.add_norm,
        group_norm_gelu=kernels.group_norm_gelu,
    )


class Kernels(Library):
    """Layer kernels for fp32 and bf16. Their PyTorch references describe the tensors.

    A channel count that does not fill whole SIMD vectors runs through the reference instead. A
    tensor of the wrong dtype, shape or device raises ValueError.
    """

    def rotary(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, rows, _, heads, size = qkv.shape
        if size % self.lane_count:
            return TWIN_LAYERS.rotary(qkv, cos, sin)
        qkv, cos, sin = qkv.contiguous(), cos.contiguous(), sin.contiguous()
        self.functions.apply_rotary(
            get_address("qkv", qkv, qkv.dtype, (batch, rows, 3, heads, size)),
            get_address("cos", cos, torch.float32, (batch, rows, size)),
            get_address("sin", sin, torch.float32, (batch, rows, size)),
            *(batch * rows, heads, size),
            *get_launch_arguments("qkv", qkv),
        )
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None) -> Tensor:
        windows, rows, heads, size = q.shape
        if size % self.lane_count or size > _MAX_HEAD_SIZE:
            return TWIN_LAYERS.attend(q, k, v, real_keys)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor, q.dtype, q.shape)
        # Views of one qkv tensor stay as they are.
        q, k, v = (x.reshape(windows * rows, heads * size) for x in (q, k, v))
        if not q.stride() == k.stride() == v.stride() == (q.stride(0), 1):
            q, k, v = (x.contiguous() for x in (q, k, v))
        key_mask = None
        if real_keys is not None:
            real_keys = real_keys.contiguous()
            key_mask = get_address("real_keys", real_keys, torch.bool, (windows, rows))
        out = q.new_empty(windows, rows, heads * size)
        self.functions.compute_attention(
            *(q.data_ptr(), k.data_ptr(), v.data_ptr(), key_mask, out.data_ptr()),
            *(windows, rows, heads, size, q.stride(0)),
            *get_launch_arguments("q", q),
        )
        return out

    def add_norm(
        self, stream: Tensor, update: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape = stream.shape
        if (width := shape[-1]) % self.lane_count:
            return TWIN_LAYERS.add_norm(stream, update, weight, bias)
        stream, update = stream.contiguous(), update.contiguous()
        normed = torch.empty_like(update)
        self.functions.add_norm(
            get_address("stream", stream, torch.float32, shape),
            get_address("update", update, update.dtype, shape),
            get_address("weight", weight, torch.float32, (width,)),
            get_address("bias", bias, torch.float32, (width,)),
            *(normed.data_ptr(), shape[:-1].numel(), width, add_norm.EPSILON),
            *get_launch_arguments("update", update),
        )
        return stream, normed

    def group_norm_gelu(
        self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, shift: Tensor | None
    ) -> Tensor:
        if x.shape[1] % self.lane_count:
            return TWIN_LAYERS.group_norm_gelu(x, groups, weight, bias, shift)
        x = x if shift is None else x + shift[:, None, None]
        x = x.contiguous(memory_format=torch.channels_last)
        images, channels, height, width = x.shape
        check_tensor("x", x, x.dtype, x.shape)
        check_multiple("the channel count of x", channels, groups)
        self.functions.group_norm_gelu(
            x.data_ptr(),
            get_address("weight", weight, torch.float32, (channels,)),
            get_address("bias", bias, torch.float32, (channels,)),
            *(images, height * width, channels, groups, group_norm_gelu.EPSILON),
            *get_launch_arguments("x", x),
        )
        return x

    def quantize_rows(self, x: Tensor, are_weights: bool) -> tuple[Tensor, Tensor]:
        """[rows, width] -> the Hadamard-transformed rows in bytes, and their fp32 scales [rows]."""
        x, (rows, width) = x.contiguous(), x.shape
        check_multiple("the width of x", width, HADAMARD_SIZE)
        out = torch.empty_like(x, dtype=torch.int8 if are_weights else torch.uint8)
        scales = x.new_empty(rows, dtype=torch.float32)
        self.functions.quantize_rows(
            get_address("x", x, x.dtype, x.shape),
            *(out.data_ptr(), scales.data_ptr(), rows, width, are_weights),
            *get_launch_arguments("x", x),
        )
        return out, scales

    def apply_int8_epilogue(self, x: Tensor, scales: Tensor, bias: Tensor, with_gelu: bool) -> None:
        """In place: x [rows, width] * scales [rows] + bias [width], then GELU if `with_gelu`."""
        rows, width = x.shape
        check_multiple("the width of x", width, self.lane_count)
        self.functions.apply_int8_epilogue(
            get_address("x", x, x.dtype, x.shape),
            get_address("scales", scales, torch.float32, (rows,)),
            get_address("bias", bias, torch.float32, (width,)),
            *(rows, width, with_gelu),
            *get_launch_arguments("x", x),
        )
