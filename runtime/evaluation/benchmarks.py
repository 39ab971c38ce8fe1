"""Detects which benchmark a file or directory contains."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from runtime.engine import Engine
from runtime.errors import BackendError, InputError
from runtime.evaluation.movi import open_kubric, open_movi
from runtime.evaluation.scenes import SceneBenchmark, find_scenes
from runtime.io.clip import ReadOptions
from runtime.options import Recrop


class Benchmark(Protocol):
    """A dataset with its evaluation protocol."""

    @property
    def items(self) -> Sequence[Any]:
        """The videos or tracks to pass to `evaluate_item`."""

    @property
    def predictions(self) -> Mapping[str, Any]:
        """The predictions in the benchmark's own format; empty if it has none."""

    def evaluate_item(self, engine: Engine, item: Any, recrop: Recrop) -> None:
        """Run `engine` with `recrop` on one `item`, and accumulate its scores."""

    def summarize(self) -> dict[str, float]:
        """Return each metric in percent; NaN if it covers no frames."""


def open_benchmark(
    data: Path, read_options: ReadOptions, images: Path | None, abs2rel: Path | None, cropped: bool
) -> Benchmark:
    """Open the benchmark at `data`.

    `read_options` apply to scenes, and `cropped` to MOVi and Kubric. `images` is the image root of
    SAIL-VOS and TAO-Amodal, and `abs2rel` is TAO-Amodal's JSON of first track ids. Raises
    `InputError` for invalid data or an inapplicable option, and `BackendError` if OpenCV is needed
    but missing.
    """
    if not data.exists():
        raise InputError(f"{data} does not exist")
    rendered = (open_movi(data, cropped) or open_kubric(data, cropped)) if data.is_dir() else None
    if cropped and not rendered:
        raise InputError(f"--cropped requires a MOVi or Kubric directory, got {data}")
    if data.is_dir() and not rendered:
        return SceneBenchmark(find_scenes(data), read_options)
    if read_options != ReadOptions():
        raise InputError(
            "--every, --frames, --mask-kind and --first-frame apply only to scenes, "
            f"but {data} is a published benchmark"
        )
    if rendered:
        return rendered
    if not find_spec("cv2"):
        raise BackendError("SAIL-VOS and TAO-Amodal evaluation needs OpenCV: pip install '.[eval]'")
    from runtime.evaluation.diffusion_vas import open_diffusion_vas

    return open_diffusion_vas(data, images or data.parent, abs2rel)
