"""Train the refiner on the masks of rendered scenes, in minutes on a CPU."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from runtime.errors import OccJepaError
from training.refiner.fit import train_refiner
from training.refiner.samples import collect_samples
from training.render.scene import scene_paths

_SCENES_PER_TASK = 30


def main(
    scenes: Path,
    weights: Annotated[Path, typer.Argument(help="The .npy file to write.")],
    steps: Annotated[int, typer.Option(min=1)] = 10_000,
) -> None:
    """Train the refiner on the rendered scenes in SCENES, and write its weights to WEIGHTS."""
    paths = scene_paths(scenes)
    tasks = [paths[x : x + _SCENES_PER_TASK] for x in range(0, len(paths), _SCENES_PER_TASK)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = list(pool.map(collect_samples, tasks, range(len(tasks))))
    planes, labels = map(np.concatenate, zip(*results, strict=True))
    np.save(weights, train_refiner(planes, labels, steps).export_weights())


if __name__ == "__main__":
    try:
        typer.run(main)
    except OccJepaError as error:
        sys.exit(f"error: {error}")
