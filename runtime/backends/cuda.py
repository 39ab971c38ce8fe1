"""The cuda backend."""

import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch.nn.attention import SDPBackend

from runtime.backends.base import Backend
from runtime.backends.gpu import Gpu
from runtime.backends.network_spec import BATCHES
from runtime.backends.precision import load_network, resolve_precision
from runtime.errors import BackendError
from runtime.kernels.attention import attend, attend_with
from runtime.kernels.gelu import linear_tanh_gelu
from runtime.kernels.language import HAS_TRITON
from runtime.kernels.ops import TRITON_LAYERS, TRITON_STAGES, TWIN_LAYERS, TWIN_STAGES, LayerOps
from runtime.model.catalog import Model
from runtime.model.config import ModelConfig
from runtime.model.head import move_biases_into_norms
from runtime.model.layers import bind_kernels

# Rows that keep a multiprocessor's matrix units busy. An H100 has 132 of them, an Orin Nano 8.
_ROWS_A_MULTIPROCESSOR = 54


def cuda_obstacle() -> str | None:
    """Why no GPU can be used, with the remedy."""
    if not torch.cuda.is_available():
        cause = "it finds no usable driver or device" if torch.version.cuda else "it is a CPU build"
        return f"PyTorch {torch.__version__} sees no GPU: {cause}"
    if not (find_spec("cuda") and find_spec("cuda.bindings")):
        major = str(torch.version.cuda).split(".")[0]
        return f"cuda-bindings is missing: pip install 'cuda-bindings=={major}.*'"
    return None


def open_gpu(index: int | None) -> Gpu:
    if obstacle := cuda_obstacle():
        raise BackendError(obstacle)
    return Gpu(index)


def triton_works(gpu: Gpu) -> bool:
    """Installed is not enough: it also needs a C compiler, and an assembler that knows the GPU."""
    if not HAS_TRITON or gpu.capability < (8, 0):
        return False
    with gpu.computing():
        frames = torch.zeros(2, 1, 2, 2, 3, dtype=torch.uint8, device=gpu.torch_device)
        try:
            TRITON_STAGES.resize(frames[0], False, frames[1])
        except Exception as error:  # its errors share no base class
            cause = " ".join(str(error).split())[:200]
            warnings.warn(f"Running without Triton, which cannot compile: {cause}", stacklevel=2)
            return False
    return True


def gpu_layers(config: ModelConfig, precision: str, generation: int, triton: bool) -> LayerOps:
    # PyTorch's flash kernel predates Hopper and Blackwell.
    first = SDPBackend.CUDNN_ATTENTION if generation in (9, 10, 11) else SDPBackend.FLASH_ATTENTION
    layers = replace(TWIN_LAYERS, attend=partial(attend_with, first))
    if triton:
        registers = 255 if generation == 11 else None  # left to choose, Thor's assembler spills
        layers = replace(TRITON_LAYERS, attend=partial(attend, first, registers=registers))
    # The tanh form moves a light model's masks by 0.15%, but those of V-JEPA on all tokens by 1%.
    if config.observer and precision != "fp32":
        layers = replace(layers, linear_gelu=linear_tanh_gelu)
    return layers


def cuda_backend(model: Model, precision: str, gpu: Gpu) -> Backend:
    precision, triton = resolve_precision(precision, model.config, gpu), triton_works(gpu)
    layers = gpu_layers(model.config, precision, gpu.capability[0], triton)
    with gpu.computing():
        network = load_network(model, precision, gpu.torch_device)
    bind_kernels(network, layers)
    move_biases_into_norms(network)
    ops, batch = TRITON_STAGES if triton else TWIN_STAGES, largest_batch(model.config, gpu)
    return Backend("cuda", precision, model.config, gpu, network, layers, ops, batch)


def largest_batch(config: ModelConfig, gpu: Gpu) -> int:
    rows = _ROWS_A_MULTIPROCESSOR * gpu.multiprocessors * 1024 // max(config.encoder.width, 1024)
    return max(size for size in BATCHES if size == 1 or size * config.tokens <= rows)
