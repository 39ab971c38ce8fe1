"""Where plans (built TensorRT engines) are kept, and whether they fit the model and the machine."""

import hashlib
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runtime.atomic import create_directory_atomically
from runtime.backends.network_spec import GRAPH_VERSION, network_names
from runtime.backends.plan_reference import Reference
from runtime.cache import get_cache_directory
from runtime.errors import BackendError
from runtime.model.catalog import Model

_MANIFEST = "manifest.json"
_FIELD_NAMES = {
    "weights": "weights",
    "graph_version": "graph version",
    "tensorrt": "TensorRT",
    "gpu": "GPU",
}


class NotBuilt(BackendError):
    """No engines were ever built for this model and precision."""


@dataclass(frozen=True)
class PlanKey:
    weights: str
    precision: str
    tensorrt: str
    gpu: str
    graph_version: int


@dataclass(frozen=True)
class Plans:
    serialized: dict[str, bytes]
    mask_token: list[float]  # the only weight outside the engines
    largest_batch: int
    reference: Reference


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class PlanStore:
    def __init__(self, model: Model, precision: str, tensorrt: str, gpu: str) -> None:
        self.key = PlanKey(model.digest, precision, tensorrt, gpu, GRAPH_VERSION)
        self.folder = get_cache_directory() / "engines" / _short_hash(self.key)
        self.timing_cache = get_cache_directory() / "timing" / f"{_short_hash(tensorrt, gpu)}.bin"
        self._model, self._networks = model.name, network_names(model.config)
        options = ["--model", model.name, "--precision", precision]
        self.command = shlex.join(["occjepa", "build", *options])

    def install(self, plans: Plans, errors: dict[str, float], seconds: dict[str, float]) -> None:
        """`errors` are from the check that they passed, and `seconds` each backend's a window."""
        manifest = {
            "model": self._model,
            "key": asdict(self.key),
            "checked": errors,
            "seconds": seconds,
            "largest_batch": plans.largest_batch,
            "sha256": {name: _checksum(plans, name) for name in plans.serialized},
            "mask_token": plans.mask_token,
            "reference": asdict(plans.reference),
        }
        with create_directory_atomically(self.folder, replace=True) as draft:
            for name, plan in plans.serialized.items():
                (draft / f"{name}.engine").write_bytes(plan)
            (draft / _MANIFEST).write_text(json.dumps(manifest))

    def faster_backend(self) -> str:
        with self._damage(self.folder / _MANIFEST):
            return faster_backend(self.folder)

    def load(self) -> Plans:
        if not self.folder.exists():
            raise self.absence()
        with self._damage(self.folder / _MANIFEST):
            manifest = json.loads((self.folder / _MANIFEST).read_bytes())
            if manifest["key"] != asdict(self.key) or not manifest["checked"]:
                raise ValueError("it does not describe checked engines for this model")
            reference = Reference(**manifest["reference"])
            plans = Plans({}, manifest["mask_token"], manifest["largest_batch"], reference)
        for name in self._networks:
            with self._damage(path := self.folder / f"{name}.engine"):
                plans.serialized[name] = path.read_bytes()
                if _checksum(plans, name) != manifest["sha256"][name]:
                    raise ValueError("its checksum differs")
        return plans

    @contextmanager
    def _damage(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BackendError(
                f"{path} is damaged ({error}). Rebuild it: {self.command}"
            ) from error

    def absence(self) -> BackendError:
        ours = asdict(self.key)
        for folder, manifest in self._manifests():
            theirs = manifest["key"]
            same_model = manifest["model"] == self._model or theirs["weights"] == ours["weights"]
            if same_model and theirs["precision"] == self.key.precision:
                changes = ", ".join(
                    f"{label} {str(theirs.get(field))[:40]} (now {str(ours[field])[:40]})"
                    for field, label in _FIELD_NAMES.items()
                    if theirs.get(field) != ours[field]
                )
                return BackendError(
                    f"the engines in {folder} are stale: they were built for {changes}. "
                    f"Rebuild them: {self.command}"
                )
        return NotBuilt(f"no TensorRT engines are built for this model. Build them: {self.command}")

    def _manifests(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        for path in sorted(self.folder.parent.glob(f"[!.]*/{_MANIFEST}")):
            with suppress(OSError, ValueError, KeyError, TypeError):
                manifest = json.loads(path.read_bytes())
                if (
                    manifest["model"]
                    and manifest["key"]["weights"]
                    and manifest["key"]["precision"]
                ):
                    yield path.parent, manifest


def timings(folder: Path) -> dict[str, float]:
    """Each GPU backend's seconds a window, when the engines in this folder were built."""
    return dict(json.loads((folder / _MANIFEST).read_bytes())["seconds"])


def faster_backend(folder: Path) -> str:
    seconds = timings(folder)
    return "cuda" if seconds["cuda"] < seconds["tensorrt"] else "tensorrt"


def _checksum(plans: Plans, name: str) -> str:
    digest = hashlib.sha256(plans.serialized[name])
    digest.update(json.dumps([plans.mask_token, asdict(plans.reference)]).encode())
    return digest.hexdigest()
