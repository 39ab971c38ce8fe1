"""Errors whose message is meant for the user as it stands."""


class OccJepaError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(OccJepaError, ValueError):
    """Frames, masks or options that cannot be used."""


class ModelError(OccJepaError, ValueError):
    """A model that is unknown, damaged or cannot be fetched."""


class BackendError(OccJepaError, RuntimeError):
    """A backend that is unavailable, closed or has failed."""


def is_nvml_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is the RuntimeError that replaces torch.OutOfMemoryError on Tegra.

    After a failed cudaMalloc, PyTorch's allocator asserts on an NVML query that Tegra lacks.
    """
    text = str(error)
    return "NVML_SUCCESS == r INTERNAL ASSERT FAILED" in text and "CUDACachingAllocator" in text


def explain(error: BaseException) -> str | None:
    """One line for a fault of the input or the machine; None for what looks like a bug."""
    text = " ".join(str(error).split())
    exhausted = ("allocate memory", "out of memory", "bad_alloc", "MemoryError", "start new thread")
    is_out_of_memory = isinstance(error, MemoryError) or is_nvml_out_of_memory(error)
    if is_out_of_memory or any(sign in text for sign in exhausted):
        return "there is too little memory: close other programs, or use a smaller model or bf16"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, OccJepaError | OSError) or "No space left on device" in text:
        return text
    return None
