"""Trains `edge`, and then `base` from it. run.sh calls this in the unpacked directory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from training.photos.packing import unpack_photographs
from training.render.packing import unpack_assets

_OVERHEAD_SECONDS = 40  # for each model, outside `--minutes`: imports, loading and the last save
_MIN_MINUTES = 0.1


class Recipe(NamedTuple):
    weights: dict[str, float]  # by data directory; one that was not packed is left out
    license: str
    time_fraction: float  # of the time that remains
    start_from: str


RECIPES = {
    "edge": Recipe({"assets": 0.84, "free-photos": 0.16}, "MIT", 0.38, "edge"),
    "base": Recipe(
        {"assets": 0.46, "clips": 0.06, "photos": 0.45, "free-photos": 0.03},
        "CC-BY-NC-4.0",
        1.0,
        "runs/edge/model",
    ),
}


def build_arguments(model: str, remaining_seconds: float) -> list[str]:
    """Return the arguments of `training.light` for `model`, given the data that is present."""
    recipe = RECIPES[model]
    weights = {name: weight for name, weight in recipe.weights.items() if Path(name).is_dir()}
    minutes = (recipe.time_fraction * remaining_seconds - _OVERHEAD_SECONDS) / 60
    options = {
        "model": model,
        "start-from": recipe.start_from,
        "licence": recipe.license,
        "minutes": max(_MIN_MINUTES, round(minutes, 2)),
        "steps": 10**9,
        "tubelets-a-step": 256,
        "walls": 0.25,
        "glimpses": 0.3,
        "workers": max(1, len(os.sched_getaffinity(0)) - 1),
        "seed": int(time.time()),  # a further run must not render the same scenes
    }
    arguments = [f"runs/{model}", *weights, *(f"--share={x}" for x in weights.values())]
    return arguments + [f"--{name}={value}" for name, value in options.items()]


def main(
    start_time: float,
    minutes: float,
    options: Annotated[list[str] | None, typer.Argument(help="Passed to training.light.")] = None,
) -> None:
    """Finish within `minutes` of the Unix time `start_time`."""
    if not Path("assets").exists():
        unpack_assets(Path("assets.tar.xz"), Path("assets"))
    for archive in Path().glob("*photos.zip"):
        unpack_photographs(archive, Path(archive.stem))
    for model in RECIPES:
        arguments = build_arguments(model, start_time + 60 * minutes - time.time())
        command = [sys.executable, "-m", "training.light", *arguments, *(options or ())]
        if status := subprocess.run(command).returncode:
            sys.exit(status)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"ignore_unknown_options": True})(main)
    app()
