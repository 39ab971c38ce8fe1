"""Compiles one network to a serialized TensorRT engine, with torch-tensorrt."""

import inspect
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.backends.network_spec import kept_profile
from runtime.backends.tensorrt import INSTALL
from runtime.errors import BackendError
from runtime.export.programs import export_program, specs_of
from runtime.export.qdq import register_converter
from runtime.model.network import Network

_LOGGERS = ("torch_tensorrt", "torch_tensorrt [TensorRT Conversion Context]")
# Each is passed only to the torch-tensorrt releases that have the parameter.
_VERSION_SPECIFIC_OPTIONS = {
    "use_explicit_typing": True,  # Later releases are always strongly typed.
    "attn_bias_is_causal": False,  # From 2.11. True replaces the padding mask with a causal mask.
}


def import_compiler() -> Any:
    try:
        import torch_tensorrt
    except (ImportError, OSError) as error:
        raise BackendError(f"torch-tensorrt is not usable ({error}): {INSTALL}") from error
    return torch_tensorrt


def compile_network(
    network: Network,
    name: str,
    timing_cache: Path,
    gpu_index: int,
    largest_batch: int,
    workspace_bytes: int,
) -> bytes:
    """The whole network becomes one engine, or this raises: nothing can fall back to PyTorch."""
    compiler = import_compiler()
    register_converter()
    inputs, batches = [], (1, max(1, largest_batch // 2), largest_batch)
    for port in specs_of(network)[name].inputs:
        least, typical, most = map(port.shape_at, kept_profile(network.config), batches)
        shapes = {"min_shape": least, "opt_shape": typical, "max_shape": most}
        if least == most:
            shapes = {"shape": least}
        inputs.append(compiler.Input(**shapes, dtype=port.dtype, name=port.name))

    convert = compiler.dynamo.convert_exported_program_to_serialized_trt_engine
    parameters = inspect.signature(convert).parameters
    options = {key: value for key, value in _VERSION_SPECIFIC_OPTIONS.items() if key in parameters}
    timing_cache.parent.mkdir(parents=True, exist_ok=True)
    # The compiler rewrites its cache in place, so it gets a copy: a kill must not damage ours.
    with tempfile.TemporaryDirectory(dir=timing_cache.parent) as scratch:
        copy = Path(scratch) / timing_cache.name
        if timing_cache.exists():
            shutil.copyfile(timing_cache, copy)
        with _explaining(name):
            plan = convert(
                export_program(network, name, largest_batch),
                arg_inputs=inputs,
                device=compiler.Device(gpu_id=gpu_index),
                require_full_compilation=True,
                min_block_size=1,
                disable_tf32=True,
                truncate_double=True,
                workspace_size=workspace_bytes,
                max_aux_streams=0,  # each would need scratch memory of its own
                timing_cache_path=str(copy),
                **options,
            )
        if copy.exists():
            copy.replace(timing_cache)
    return bytes(plan)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    """torch-tensorrt 2.8 only logs why a build failed, and then trips over an unbound variable."""
    causes: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            raised = record.exc_info and record.exc_info[1]
            causes.append(str(raised or record.getMessage()).partition("\n")[0])  # then, the graph

    listener = Listener(logging.ERROR)
    for logger in _LOGGERS:
        logging.getLogger(logger).addHandler(listener)
    try:
        yield
    except (RuntimeError, AssertionError, UnboundLocalError) as error:
        cause = "; ".join(dict.fromkeys(filter(None, causes))) or error
        raise BackendError(f"TensorRT could not build the {name}: {cause}") from error
    finally:
        for logger in _LOGGERS:
            logging.getLogger(logger).removeHandler(listener)
