"""The tensorrt backend. Its weights live only in the engines."""

from dataclasses import replace
from typing import Any

from runtime.backends import cuda
from runtime.backends.base import Backend
from runtime.backends.gpu import Gpu
from runtime.backends.plan_store import NotBuilt, Plans, PlanStore
from runtime.backends.precision import DTYPES, resolve_precision
from runtime.backends.tensorrt_networks import TensorRtNetworks
from runtime.errors import BackendError
from runtime.kernels.ops import TRITON_STAGES, TWIN_STAGES
from runtime.model.catalog import Model
from runtime.model.config import ModelConfig

_ORIN = (8, 7)
INSTALL = (
    "install the extra with pip install '.[tensorrt]' in the checkout, adding the torch-tensorrt "
    "version that `occjepa doctor` prints to keep the installed torch "
    "(on a Jetson, see docs/jetson.md)"
)


def import_tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise BackendError(f"TensorRT is not usable ({error}): {INSTALL}") from error
    if not (10, 3) <= tuple(map(int, tensorrt.__version__.split(".")[:2])) < (12, 0):
        raise BackendError(f"TensorRT {tensorrt.__version__} is not one of 10.3 to 11: {INSTALL}")
    return tensorrt


def plan_store(trt: Any, model: Model, precision: str, gpu: Gpu) -> PlanStore:
    device = f"{gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})"
    config = model.config
    if gpu.capability == _ORIN:  # TensorRT is not known to have bf16 there, so "auto" avoids it
        config = replace(config, precisions=tuple(x for x in config.precisions if x != "bf16"))
    precision = resolve_precision(precision, config, gpu)
    return PlanStore(model, precision, trt.__version__, device)


def built_store(trt: Any, model: Model, precision: str, gpu: Gpu) -> PlanStore:
    """With precision "auto", any that was built will do, except FP8."""
    others = [x for x in ("fp16", "bf16", "fp32") if x in gpu.native_precisions()]
    choices = [precision, *others] if precision == "auto" else [precision]
    stores = [plan_store(trt, model, choice, gpu) for choice in choices]
    if built := next((store for store in stores if store.folder.exists()), None):
        return built
    absences = [store.absence() for store in stores]
    raise next((error for error in absences if not isinstance(error, NotBuilt)), absences[0])


def tensorrt_backend(trt: Any, model: Model, precision: str, gpu: Gpu) -> Backend:
    store = built_store(trt, model, precision, gpu)
    plans = store.load()
    try:
        with gpu.computing():
            backend = unchecked_backend(trt, plans, model.config, store.key.precision, gpu)
            plans.reference.require_match(backend.networks, model.config)
    except BackendError as error:
        raise BackendError(f"{error}. Rebuild {store.folder}: {store.command}") from error
    return backend


def unchecked_backend(
    trt: Any, plans: Plans, config: ModelConfig, precision: str, gpu: Gpu
) -> Backend:
    networks = TensorRtNetworks(trt, plans, config, DTYPES[precision], gpu)
    ops = TRITON_STAGES if cuda.triton_works(gpu) else TWIN_STAGES
    return Backend(
        "tensorrt", precision, config, gpu, networks, ops=ops, largest_batch=plans.largest_batch
    )
