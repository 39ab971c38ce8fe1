"""How fast the commands could go if the model cost nothing: reading, writing, and starting up."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image, ImageDraw

from runtime import Cutout, Engine, FrameResult, ObjectResult, State, open_clip
from runtime.batch.job import Settings, segment_clip
from runtime.choices import OUTPUTS
from runtime.demo_scene import draw_scene
from runtime.io.clip import Clip
from runtime.io.regions import Regions, Shape, extract_regions
from runtime.io.writers.output_directory import OutputDirectory
from runtime.io.writers.overlay import draw_overlay
from runtime.io.writers.records import SourceInfo, build_frame_record
from runtime.io.writers.result_writer import open_result_writer

_ALL_BUT_OVERLAY = tuple(name for name in OUTPUTS if name != "overlay")
_LIFETIME = 4  # frames, of an id under churn


@dataclass(frozen=True)
class _Ready:
    """Stands in for an `ObjectResult`."""

    cutout: Cutout
    box: tuple[int, int, int, int]
    state: State = State.VISIBLE
    held: bool = False
    age: int = 0
    confidence: float = 0.9


@dataclass(frozen=True)
class _Case:
    clip: Clip
    results: list[FrameResult]
    visible: list[Regions]

    def segment_iter(self, pairs: Iterable[Any], _: object) -> Generator[FrameResult, None, None]:
        """A free model."""
        return (result for _, result in zip(pairs, self.results, strict=True))

    def write(self, outputs: tuple[str, ...], folder: Path) -> None:
        source = SourceInfo(self.clip.frames, self.clip.masks.ids)
        with open_result_writer(folder, source, outputs, {}) as write:
            for result, visible in zip(self.results, self.visible, strict=True):
                write(result, visible)

    def read_and_write(self, outputs: tuple[str, ...], folder: Path) -> None:
        settings = Settings("free", outputs=outputs)
        segment_clip(cast(Engine, self), self.clip, settings, OutputDirectory(folder, []), {})


def _case(folder: Path, count: int, objects: int, shape: Shape, churn: bool = False) -> _Case:
    """Ellipses a third of the frame high, which drift behind bars; as JPEGs and id maps."""
    height, width = shape
    outline = Image.new("1", (width // 8, height // 3))
    ImageDraw.Draw(outline).ellipse((0, 0, outline.width - 1, outline.height - 1), 1)
    whole, results, visible = np.asarray(outline.convert("L")) > 0, [], []
    picture = Image.fromarray(draw_scene(1, shape).frames[0])
    for name in ("frames", "masks"):
        (folder / name).mkdir(parents=True)
    for t in range(count):
        ids, found = np.zeros(shape, np.uint16 if churn else np.uint8), {}
        for n in range(objects):
            key = 1 + n + (objects * (t // _LIFETIME) if churn else 0)
            x = (n * width // objects + 3 * t) % (width - outline.width)
            y = n % 3 * (height - outline.height) // 2
            ids[y : y + outline.height, x : x + outline.width][whole] = key
            ready = _Ready(Cutout(x, y, whole), (x, y, x + outline.width, y + outline.height))
            found[key] = cast(ObjectResult, ready)
        ids[:, np.arange(width) * 80 // width % 10 < 2] = 0
        picture.save(folder / f"frames/{t:05d}.jpg")
        Image.fromarray(ids).save(folder / f"masks/{t:05d}.png", compress_level=1)
        results.append(FrameResult(t, found))
        visible.append(extract_regions(ids))
    return _Case(open_clip(folder / "frames", folder / "masks"), results, visible)


def _seconds(job: Callable[[Path], object], repeats: int) -> float:
    """The best of several runs, each in an empty folder."""
    times = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            job(Path(folder))
            times.append(time.perf_counter() - started)
    return min(times)


def output_timings(
    frames: int = 96, objects: int = 8, shape: Shape = (1080, 1920), repeats: int = 3
) -> dict[str, float]:
    """`write_*` times the outputs alone, and `files_*` also decodes the frames and masks.

    `churn_growth` is the time for ten times the frames, with new ids all along: 10 is linear.
    """
    seconds, report = partial(_seconds, repeats=repeats), {}
    with tempfile.TemporaryDirectory() as home:
        case = _case(Path(home, "steady"), frames, objects, shape)
        for name, outputs in {"all_but_overlay": _ALL_BUT_OVERLAY, "coco": ("coco",)}.items():
            report[f"write_{name}_fps"] = frames / seconds(partial(case.write, outputs))
            report[f"files_{name}_fps"] = frames / seconds(partial(case.read_and_write, outputs))
        report["files_all_fps"] = frames / seconds(partial(case.read_and_write, OUTPUTS))

        picture = next(iter(case.clip.frames))
        found = build_frame_record(
            case.results[0], case.visible[0], shape, case.clip.masks.annotations
        )
        drawing = _seconds(lambda _: draw_overlay(picture, found.objects), 10 * repeats)
        report["draw_overlay_ms"] = 1000 * drawing

        small = shape[0] // 3, shape[1] // 3
        short, long = (
            seconds(
                partial(
                    _case(Path(home, str(n)), n, objects, small, True).read_and_write,
                    _ALL_BUT_OVERLAY,
                )
            )
            for n in (frames // 2, frames // 2 * 10)
        )
        report["churn_growth"] = long / short
    command = [sys.executable, "-m", "runtime", "--help"]
    report["help_s"] = seconds(lambda _: subprocess.run(command, check=True, capture_output=True))
    return report
