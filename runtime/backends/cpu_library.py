"""Typed calls into csrc/cpu, which is built once for each instruction set.

The C functions trust their arguments, so every tensor reaches them through `get_address`.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from runtime import _native
from runtime.backends.device import processor_flags

DTYPES = torch.float32, torch.bfloat16

# The parameters of each C function: p is a pointer, i a ptrdiff_t and f a float.
_SIGNATURES = {
    "add_norm": "pppppiifii",
    "apply_int8_epilogue": "pppiiiii",
    "apply_rotary": "pppiiiii",
    "compute_attention": "pppppiiiiiii",
    "crop_frames": "pppppiiii",
    "crop_masks": "pppiii",
    "group_norm_gelu": "pppiiiifii",
    "logits_to_boxes": "pppiiii",
    "paste_mask": "ppppppi",
    "quantize_rows": "pppiiiii",
}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_ssize_t, "f": ctypes.c_float}


def instruction_sets() -> list[str]:
    """Those that this processor can run, best last. ATEN_CPU_CAPABILITY limits them too."""
    level = torch.backends.cpu.get_cpu_capability()
    sets = ["default", *{"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}.get(level, [])]
    return sets + ["avx512_bf16"] * (level == "AVX512" and "avx512_bf16" in processor_flags())


@dataclass(frozen=True)
class Library:
    """The kernels that were compiled for `instruction_set`."""

    instruction_set: str

    @property
    def functions(self) -> ctypes.CDLL:
        """The C functions, with their parameter types declared."""
        return _load_library(self.instruction_set)

    @cached_property
    def lane_count(self) -> int:
        """The floats in one SIMD vector. Kernels load and store whole vectors only."""
        return int(self.functions.get_lane_count())


@cache
def _load_library(instruction_set: str) -> ctypes.CDLL:
    # After PyTorch, so that both use its OpenMP threads.
    library = ctypes.CDLL(str(Path(_native.__file__).with_name(f"lib_cpu_{instruction_set}.so")))
    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [_C_TYPES[code] for code in signature], None
    return library


def get_address(name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> int:
    """Return the address of `tensor`, which the caller must keep alive during the C call.

    Raises:
        ValueError: it is not a contiguous CPU tensor of this `dtype` and `shape`.
    """
    check_tensor(name, tensor, dtype, shape)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")
    return tensor.data_ptr()


def check_tensor(name: str, tensor: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    """Raise ValueError unless `tensor` is on the CPU, with this `dtype` and `shape`."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on cpu,"
            f" got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def check_multiple(name: str, value: int, factor: int) -> None:
    """Raise ValueError unless `value` is a positive multiple of `factor`."""
    if value < 1 or factor < 1 or value % factor:
        raise ValueError(f"{name} must be a positive multiple of {factor}, got {value}")


def get_launch_arguments(name: str, tensor: Tensor) -> tuple[bool, int]:
    """Return `is_bf16` and `thread_count`, the last arguments of a kernel for fp32 or bf16.

    Raises:
        ValueError: `tensor` has another dtype.
    """
    if tensor.dtype not in DTYPES:
        raise ValueError(f"{name} must be torch.float32 or torch.bfloat16, got {tensor.dtype}")
    return tensor.dtype == torch.bfloat16, torch.get_num_threads()
