import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from runtime.atomic import create_directory_atomically
from runtime.choices import DEFAULT_MODEL, MaskKind
from runtime.cli import common


def evaluate(
    data: Annotated[
        Path,
        typer.Argument(
            help="A directory of scenes, MOVi or Kubric; or SAIL-VOS or TAO-Amodal JSON."
        ),
    ],
    images: Annotated[Path | None, typer.Option(help="The root of the JSON's image paths.")] = None,
    abs2rel: Annotated[
        Path | None, typer.Option(help="TAO-Amodal's JSON of first track ids.")
    ] = None,
    cropped: Annotated[
        bool, typer.Option("--cropped", help="MOVi, Kubric: mask out all but each object's crop.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A directory for scores and predictions.")
    ] = None,
    model: common.Model = DEFAULT_MODEL,
    backend: common.Backend = "auto",
    precision: common.Precision = "auto",
    recrop: common.RecropOption = None,
    auto_recrop: common.AutoRecrop = False,
    every: common.Every = 1,
    frame_range: common.FrameRange = None,
    mask_kind: common.MaskKindOption = MaskKind.AUTO,
    first_frame: common.FirstFrame = None,
) -> None:
    """Score a model against ground-truth masks or boxes, in percent."""
    recrop_mode = common.parse_recrop(recrop, auto_recrop)
    read_options = common.parse_read_options(every, frame_range, mask_kind, first_frame)

    from runtime.evaluation.benchmarks import open_benchmark

    benchmark = open_benchmark(data, read_options, images, abs2rel, cropped)
    with create_directory_atomically(output) if output else nullcontext() as temp_directory:
        with (
            common.load_engine(model, backend, precision) as engine,
            common.show_progress("Scoring", len(benchmark.items)) as advance,
        ):
            for item in benchmark.items:
                benchmark.evaluate_item(engine, item, recrop_mode)
                advance()
        # A mean over no frames has no value, and JSON has no NaN.
        scores = {name: None if math.isnan(x) else x for name, x in benchmark.summarize().items()}
        if temp_directory:
            (temp_directory / "scores.json").write_text(json.dumps(scores))
            if benchmark.predictions:
                (temp_directory / "predictions.json").write_text(json.dumps(benchmark.predictions))
    common.out.print(json.dumps({name: x and round(x, 2) for name, x in scores.items()}))
