"""Memory and copies on the CPU. A GPU overrides them."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime._native import concat_bytes
from runtime.backends.host_rooms import HostRooms


@cache
def processor_flags() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.exists() else ())


def _nothing() -> None:
    pass


class Device:
    name = "this processor"
    torch_device = torch.device("cpu")
    emulated_precisions: tuple[str, ...] = ("bf16", "fp16", "fp8")
    masks_a_paste = 1  # how many of its neighbours are pasted with a mask that is asked for
    _host_rooms = HostRooms()  # one budget for the process

    def native_precisions(self) -> tuple[str, ...]:
        """Emulated, the others are far slower than fp32."""
        in_hardware = processor_flags() & {"avx512_bf16", "amx_bf16", "bf16"}
        usable = (
            torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        has_bytes = "avx2" in processor_flags() and torch.backends.mkldnn.is_available()
        found = {"fp32": True, "bf16": in_hardware and usable, "int8": has_bytes}
        return tuple(name for name, has in found.items() if has)

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory to fill, and then to `send`."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def staged(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values)
        return self.staging(values.shape, tensor.dtype).copy_(tensor)

    def staged_together(self, parts: Sequence[Tensor]) -> Tensor:
        """Host tensors of one type, flat and one after another."""
        parts = [part.contiguous() for part in parts]
        out = self.staging((sum(part.numel() for part in parts),), parts[0].dtype)
        spans = [(part.data_ptr(), part.nbytes) for part in parts]
        concat_bytes(spans, out.data_ptr(), torch.get_num_threads())
        return out

    def send(self, staged: Tensor) -> Tensor:
        return staged

    def upload(self, tensor: Tensor) -> Tensor:
        """The caller may overwrite `tensor` once the result has been used."""
        return tensor.to(self.torch_device)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def fetch(self, tensor: Tensor) -> NDArray[Any]:
        """A stored tensor's values, on the host."""
        if tensor.is_cpu:
            return tensor.numpy()
        with self.pasting(False):
            return tensor.cpu().numpy()

    def room_for_logits(self, frames: int, size: int) -> Tensor:
        return self._host_rooms(frames, size, size)

    def copy(self, destination: int, source: int, count: int) -> None:
        ctypes.memmove(destination, source, count)

    def wait(self) -> None:
        """Blocks until what this thread has asked for is done."""

    def borrowed(self, tensor: Tensor) -> Tensor:
        """Keeps the memory of a tensor from another stream until this one has read it."""
        return tensor

    def handover(self, tensor: Tensor) -> Callable[[], None]:
        """For a tensor just made: what to call before each later use, on whatever stream."""
        return _nothing

    def ingesting(self, *inputs: Tensor) -> AbstractContextManager[object]:
        """Work on these inputs inside the block is ordered before every later job."""
        return nullcontext()

    def pasting(self, for_device: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def computing(self) -> AbstractContextManager[object]:
        return nullcontext()
