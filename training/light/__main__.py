"""Trains a light model on rendered scenes, or on your own clips with complete masks."""

import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from runtime.errors import InputError, ModelError, OccJepaError
from runtime.model.catalog import find_bundle
from runtime.model.config import PUBLISHED_SIZES
from training.light.batch_source import DataConfig
from training.light.fit import TrainConfig, fit, select_device
from training.light.sources import find_sources
from training.light.track_samples import list_scene_paths
from training.run_folder import claim

_SIZES = [name for name, config in PUBLISHED_SIZES.items() if config.observer]
Count = Annotated[int, typer.Option(min=1)]


def main(
    run: Annotated[Path, typer.Argument(help="Gets the bundle, in model/. Run again to resume.")],
    directories: Annotated[list[Path], typer.Argument(help="Of assets, rendered scenes or clips.")],
    share: Annotated[
        list[float] | None,
        typer.Option(min=0, help="The sampling weight, once for each directory."),
    ] = None,
    held_out: Annotated[
        list[Path] | None, typer.Option(help="Scenes to score on as it goes.")
    ] = None,
    model: Annotated[str, typer.Option(help=f"The size: {' or '.join(_SIZES)}.")] = "edge",
    start_from: Annotated[str | None, typer.Option(help="A light model of either size.")] = None,
    keep: Annotated[
        float, typer.Option(min=0, max=1, help="The share of the start to mix into the result.")
    ] = 0,
    lean: Annotated[
        float,
        typer.Option(min=-5, max=5, help="Added to the result's logits: below 0, it adds less."),
    ] = 0,
    licence: Annotated[str | None, typer.Option(help="For the bundle to state.")] = None,
    steps: Count = 6000,
    minutes: Annotated[float, typer.Option(min=0.1, help="Fit the run into this time.")] = math.inf,
    tubelets_a_step: Count = 24,
    longest_example: Annotated[int, typer.Option(min=1, help="In tubelets.")] = 12,
    walls: Annotated[
        float, typer.Option(min=0, max=1, help="How often a wall is pasted over an example.")
    ] = 0.3,
    glimpses: Annotated[
        float, typer.Option(min=0, max=1, help="The share of rendered scenes with only two frames.")
    ] = 0,
    uses: Annotated[
        int | None,
        typer.Option(
            min=1, help="Mean uses of an example. Default: 1; no limit on a GPU with workers."
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=0, help="Processes that make examples.")] = 0,
    rate: float = 1e-3,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    report_every: Count = 250,
) -> None:
    if model not in _SIZES:
        raise ModelError(f"the sizes are {' and '.join(_SIZES)}, not {model}")
    if keep and not start_from:
        raise InputError("--keep needs --start-from")
    shares = share or [1.0] * len(directories)
    if len(shares) != len(directories) or not sum(shares):
        raise InputError(
            f"give --share once for each of the {len(directories)} directories, not all as 0"
        )
    sources = list(zip(find_sources(directories, glimpses), shares, strict=True))
    for directory in held_out or ():
        list_scene_paths(directory)
    start = find_bundle(start_from) if start_from else None
    # The rest may change, so that a run can grow, or be written with another --keep or --lean.
    claim(run, {"model": model, "start_from": start and start.digest, "rate": rate, "seed": seed})
    never_waits = workers and select_device()[0].type == "cuda"
    reuse_count = uses or (None if never_waits else 1)
    config = TrainConfig(
        model=PUBLISHED_SIZES[model],
        data=DataConfig(sources, tubelets_a_step, longest_example, walls, reuse_count, workers),
        license=licence,
        held_out=held_out or [],
        start_from=start,
        interpolation_weight=keep,
        logit_bias=lean,
        steps=steps,
        minutes=minutes,
        learning_rate=rate,
        seed=seed,
        report_every=report_every,
    )
    fit(config, run)


if __name__ == "__main__":
    try:
        typer.run(main)
    except OccJepaError as error:
        sys.exit(f"error: {error}")
