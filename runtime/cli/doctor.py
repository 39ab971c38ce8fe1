import platform
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import torch

from runtime.backends import cuda, tensorrt
from runtime.backends.choose import require_choice
from runtime.backends.device import Device
from runtime.backends.gpu import Gpu
from runtime.backends.precision import resolve_precision
from runtime.choices import PRECISIONS
from runtime.cli import common
from runtime.errors import BackendError
from runtime.model.catalog import DEFAULT_MODEL, Model, find_model

_PACKAGES = ("occjepa-runtime", "torch", "numpy", "triton", "cuda-bindings")
_JETSON_RELEASE = Path("/etc/nv_tegra_release")


def doctor(model: common.Model = DEFAULT_MODEL, precision: common.Precision = "auto") -> None:
    """Show the GPU, versions, usable backends, the engines' state and the next step."""
    source = find_model(model)
    require_choice("precision", precision, PRECISIONS)
    _print_row("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    if _JETSON_RELEASE.exists():
        _print_row("Jetson", _JETSON_RELEASE.read_text().splitlines()[0].lstrip("# "))
    for package in _PACKAGES:
        _print_row(package, _get_version(package))
    _print_row("tensorrt", get_tensorrt_version())
    requirement = _get_unmet_compiler_requirement()
    advice = f"; torch {_get_torch_release()} needs {requirement}" if requirement else ""
    _print_row("torch-tensorrt", _get_version("torch-tensorrt") + advice)
    _print_row("model", f"{source.name}; {common.format_license(source.licence)}")
    _print_row("backend cpu", f"usable, in {resolve_precision('auto', source.config, Device())}")
    try:
        next_step = _print_gpu_status(cuda.open_gpu(None), source, precision)
    except BackendError as error:
        _print_row("GPU", "none is usable")
        _print_row("backend cuda", f"unusable: {error}")
        _print_row("backend tensorrt", "unusable: it needs what cuda needs")
        _print_row("engines", "none, since they are built for a GPU")
        next_step = "run `occjepa demo` on the CPU. For a GPU, fix the error on the cuda line"
    _print_row("Next step", next_step)


def _print_gpu_status(gpu: Gpu, model: Model, precision: str) -> str:
    """Print the rows of the GPU backends, and return the next step."""
    _print_row("GPU", f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}")
    kernels = (
        "Triton kernels" if cuda.triton_works(gpu) else "PyTorch reference kernels, not Triton"
    )
    _print_row(
        "backend cuda",
        f"usable, in {resolve_precision(precision, model.config, gpu)}, with {kernels}",
    )
    try:
        trt = tensorrt.import_tensorrt()
    except BackendError as error:
        _print_row("backend tensorrt", f"unusable: {error}")
        _print_row("engines", "none without TensorRT")
        return "run `occjepa demo`. TensorRT is optional"
    try:
        store = tensorrt.built_store(trt, model, precision, gpu)
        store.load()
    except BackendError as error:
        _print_row("backend tensorrt", "usable once its engines are built")
        _print_row("engines", str(error))
        command = tensorrt.plan_store(trt, model, precision, gpu).command
        if requirement := _get_unmet_compiler_requirement():
            return f"install '{requirement}', then run `{command}`"
        return f"run `{command}`"
    _print_row("backend tensorrt", "usable")
    _print_row("engines", f"checked, in {store.key.precision}: {store.folder}")
    if store.faster_backend() == "cuda":
        return "nothing: runtime.Engine() uses cuda, which was faster than the engines"
    return "nothing: runtime.Engine() uses TensorRT"


def get_tensorrt_version() -> str:
    """Read the module's version: its distribution is named tensorrt or tensorrt-cu13, or absent."""
    try:
        return str(import_module("tensorrt").__version__)
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "tensorrt":
            return "not installed"
        return f"cannot be imported: {error}"


def _get_torch_release() -> str:
    return ".".join(torch.__version__.split(".")[:2])


def _get_unmet_compiler_requirement() -> str | None:
    """Return the torch-tensorrt requirement with torch's major and minor version, unless met."""
    release = _get_torch_release()
    if _get_version("torch-tensorrt").startswith(f"{release}."):
        return None
    return f"torch-tensorrt=={release}.*"


def _get_version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return "not installed"


def _print_row(name: str, value: str) -> None:
    common.out.print(f"{name:<18}{value}")
