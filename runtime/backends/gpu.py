"""A GPU's streams, memory and copies. Torch owns the memory."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.backends.budget import Budget
from runtime.backends.device import Device
from runtime.backends.torch_settings import exact_arithmetic
from runtime.errors import BackendError, is_nvml_out_of_memory

_SHARE_FOR_LOGITS = 8  # results may hold one part in this many of the device's memory
_PINNED_DOWNLOAD_BYTES = 32 << 20


class _Streams(NamedTuple):
    io: torch.cuda.Stream
    compute: torch.cuda.Stream
    transfer: torch.cuda.Stream


# Torch's allocator remembers a stream for ever, so ours are used again instead of being destroyed.
_spare_streams: dict[int, deque[_Streams]] = defaultdict(deque)
# The settings that `computing` changes are the whole process's.
_computing = threading.RLock()


class Gpu(Device):
    library = "libcuda.so.1"
    emulated_precisions = ()
    masks_a_paste = 32

    def __init__(self, index: int | None = None) -> None:
        from cuda.bindings import driver

        self.driver = driver
        index = torch.cuda.current_device() if index is None else index
        if not 0 <= index < torch.cuda.device_count():
            raise BackendError(f"there is no GPU {index}: PyTorch sees {torch.cuda.device_count()}")
        torch.cuda.init()
        self.torch_device = torch.device("cuda", index)
        self.call("cuInit", 0)
        self._device = self.call("cuDeviceGet", index)
        # Torch's own. It stays retained, as torch's is, for results that are pasted later.
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self.context = int(self._context)
        self.name = self.call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.capability = major, minor
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")

        try:
            streams = _spare_streams[index].pop()
        except IndexError:
            # A high priority lets the next job's short staging work cut in on this one's graph.
            streams = _Streams(self.new_stream(-1), self.new_stream(), self.new_stream())
        weakref.finalize(self, _spare_streams[index].append, streams)
        self.io, self.compute, self._transfer = streams

        self.memory: int = self.call("cuDeviceTotalMem", self._device)
        self._for_logits = Budget(self.memory // _SHARE_FOR_LOGITS)
        self._for_downloads = Budget(_PINNED_DOWNLOAD_BYTES)

    def call(self, name: str, *arguments: object) -> Any:
        status, *values = getattr(self.driver, name)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"{name} failed with {status.name}")
        return values[0] if values else None

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._device))

    def native_precisions(self) -> tuple[str, ...]:
        since = {"fp32": (0, 0), "fp16": (0, 0), "bf16": (8, 0), "fp8": (8, 9)}
        return tuple(name for name, capability in since.items() if self.capability >= capability)

    def new_stream(self, priority: int = 0) -> torch.cuda.Stream:
        """Not from torch's pool of 32, which it also hands to everyone else."""
        flags = self.driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        with self._in_context():
            handle = self.call("cuStreamCreateWithPriority", flags, priority)
        return torch.cuda.ExternalStream(int(handle), self.torch_device)

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        # A thread that has made no CUDA call yet has no context for Triton or the driver.
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    @contextmanager
    def on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with torch.cuda.device(self.torch_device), torch.cuda.stream(stream), self._in_context():
            yield

    def _current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.torch_device)

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def send(self, staged: Tensor) -> Tensor:
        return staged.to(self.torch_device, non_blocking=True)

    def upload(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor.to(self.torch_device)
        # Always through our own pinned copy: the caller's buffer may be reused at once.
        if tensor.is_contiguous():
            return self.send(self.staged_together([tensor]).view(tensor.shape))
        return self.send(self.staging(tensor.shape, tensor.dtype).copy_(tensor))

    def download(self, tensor: Tensor) -> Tensor:
        """Pinned memory is used again, where fresh pages can cost ten times the copy."""
        make = partial(self.staging, tensor.shape, tensor.dtype)
        pinned = self._for_downloads.spend(tensor.nbytes, make)
        return tensor.cpu() if pinned is None else pinned.copy_(tensor)

    def room_for_logits(self, frames: int, size: int) -> Tensor:
        """On the device while its budget lasts, so that a long video cannot exhaust it."""
        room = None
        make = partial(
            torch.empty, frames, size, size, dtype=torch.float32, device=self.torch_device
        )
        try:
            room = self._for_logits.spend(4 * frames * size * size, make)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or is_nvml_out_of_memory(error)):
                raise
        return super().room_for_logits(frames, size) if room is None else room

    def copy(self, destination: int, source: int, count: int) -> None:
        self.call("cuMemcpyAsync", destination, source, count, self._current().cuda_stream)

    def wait(self) -> None:
        # Never the whole device, which would break a capture on any other thread.
        self._current().synchronize()

    def borrowed(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            tensor.record_stream(self._current())
        return tensor

    def handover(self, tensor: Tensor) -> Callable[[], None]:
        if tensor.is_cpu:
            return super().handover(tensor)
        made = torch.cuda.current_stream(tensor.device).record_event()

        def adopt() -> None:
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(made)
            tensor.record_stream(stream)

        return adopt

    @contextmanager
    def ingesting(self, *inputs: Tensor) -> Iterator[None]:
        # Device inputs are read on the caller's stream: after it wrote them, before it reuses them.
        stream = self._transfer if all(tensor.is_cpu for tensor in inputs) else self._current()
        with self.on(stream):
            yield
            self.io.wait_stream(stream)

    @contextmanager
    def pasting(self, for_device: bool) -> Iterator[None]:
        stream = self._current() if for_device else self._transfer
        with self.on(stream):
            stream.wait_stream(self.io)  # which waits on every ingest
            yield

    @contextmanager
    def computing(self) -> Iterator[None]:
        with _computing, self.on(self.compute), exact_arithmetic():
            self.compute.wait_stream(self.io)
            yield
