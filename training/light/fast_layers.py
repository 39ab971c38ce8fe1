"""A trainable model's layers, in forms whose backward passes are fast."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.backends.cpu_kernels import cpu_layers
from runtime.kernels.group_norm_gelu import EPSILON
from runtime.kernels.ops import TWIN_LAYERS, LayerOps
from runtime.model.layers import bind_kernels

_MAX_COMPILED_VARIANTS = 32  # of one function: one for each shape and set of required gradients

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def compile_on_gpu(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `function` through `torch.compile` whenever its first argument is a CUDA tensor.

    Only elementwise code and reductions are compiled, which takes seconds where a whole model
    takes minutes. `TORCH_COMPILE_DISABLE=1` turns it off.
    """
    get_compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if not (isinstance(arguments[0], Tensor) and arguments[0].is_cuda):
            return function(*arguments, **options)
        with torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS):
            result: Result = get_compiled()(*arguments, **options)
        return result

    return run


def _attend(q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None) -> Tensor:
    """For sequences this short, the fused kernel's backward pass is five times slower."""
    if real_keys is not None or not q.requires_grad:
        return TWIN_LAYERS.attend(q, k, v, real_keys)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.matmul(q * q.shape[-1] ** -0.5, k.mT)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class _Rotary(torch.autograd.Function):
    """It is linear, and its transpose is itself with each pair's sines exchanged."""

    @staticmethod
    def forward(ctx: Any, layers: LayerOps, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.layers, ctx.cos, ctx.sin = layers, cos, sin
        layers.rotary(turned := qkv.clone(), cos, sin)
        return turned

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        exchanged = ctx.sin.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        ctx.layers.rotary(
            turned := gradient.clone(memory_format=torch.contiguous_format), ctx.cos, exchanged
        )
        return None, turned, None, None


def _group_norm_gelu(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, shift: Tensor | None
) -> Tensor:
    x = x if shift is None else x + shift[:, None, None].to(x.dtype)
    return F.gelu(F.group_norm(x, groups, weight, bias, EPSILON))  # without a copy in fp32


def _channels_last_group_norm_gelu(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, shift: Tensor | None
) -> Tensor:
    """PyTorch's CUDA kernel would transpose x [N, C, H, W] to channels-first and back."""
    values = x.permute(0, 2, 3, 1).float()
    values = values if shift is None else values + shift

    def average_groups(planes: Tensor) -> Tensor:
        means = planes.mean((1, 2)).view(len(x), groups, -1)
        return means.mean(2, keepdim=True).expand_as(means).reshape(len(x), 1, 1, -1)

    mean = average_groups(values)
    variance = (average_groups(values.square()) - mean.square()).clamp(min=0)
    gain = weight * (variance + EPSILON).rsqrt()
    return F.gelu(values * gain + (bias - mean * gain)).to(x.dtype).permute(0, 3, 1, 2)


GPU_LAYERS = replace(
    TWIN_LAYERS,
    rotary=compile_on_gpu(TWIN_LAYERS.rotary),
    add_norm=compile_on_gpu(TWIN_LAYERS.add_norm),
    group_norm_gelu=compile_on_gpu(_channels_last_group_norm_gelu),
)


def speed_up(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Bind the fastest differentiable layers for `device`, with matmuls in `dtype`."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles for every new batch size
        torch.backends.cudnn.benchmark = True  # shapes never change
        bind_kernels(model, GPU_LAYERS)
        return
    layers = cpu_layers(dtype)

    def rotary(qkv: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return _Rotary.apply(layers, qkv, cos, sin).unbind(2)  # type: ignore[no-untyped-call]

    bind_kernels(
        model, replace(TWIN_LAYERS, attend=_attend, rotary=rotary, group_norm_gelu=_group_norm_gelu)
    )
