"""Sources of training samples: scenes on disk, scenes rendered on demand, and photographs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from runtime.errors import InputError
from training.light.photographs import list_photograph_paths
from training.light.track_samples import (
    WINDOW,
    TrackSample,
    list_scene_paths,
    read_track_samples,
    sample_tracks,
)
from training.render.library import MANIFEST, Library

# Each scene's name, and samples of its objects.
SceneIterator = Iterator[tuple[str, list[TrackSample]]]


def _iter_least_visited(
    list_paths: Callable[[], list[Path]], visit_counts: Counter[str], shard: slice, rng: Generator
) -> Iterator[Path]:
    """Yield the least visited paths.

    They are listed again every 100, so that scenes can be added during training.
    """
    visit_counts = visit_counts.copy()
    while True:
        paths = list_paths()
        paths = paths[shard] or paths
        counts = [visit_counts[str(path)] for path in paths] + rng.random(len(paths))
        for index in np.argsort(counts)[:100]:
            visit_counts[str(paths[index])] += 1
            yield paths[index]


@dataclass(frozen=True)
class StoredScenes:
    """The rendered scenes or annotated clips in `directory`."""

    directory: Path

    def iter_scenes(
        self, visit_counts: Counter[str], shard: slice, rng: Generator
    ) -> SceneIterator:
        """Yield scenes endlessly, those with the lowest `visit_counts` first.

        `shard` selects this worker's paths; if it selects none, all are used.
        """
        for path in _iter_least_visited(
            partial(list_scene_paths, self.directory), visit_counts, shard, rng
        ):
            yield str(path), read_track_samples(path, rng)


@dataclass(frozen=True)
class Photographs:
    """Masked photographs. They are composited on the training device, and not by a worker."""

    paths: list[Path]


@dataclass(frozen=True)
class RenderedScenes:
    """Scenes that are rendered on demand, used once and not stored."""

    asset_directory: Path
    clip_directory: Path | None = None  # clips for pasted scenes, which replace all other layouts
    two_frame_fraction: float = 0  # of the scenes

    def iter_scenes(
        self, visit_counts: Counter[str], shard: slice, rng: Generator
    ) -> SceneIterator:
        """Yield new scenes endlessly, named by their seeds.

        `visit_counts` and `shard` are unused.
        """
        # Imported here, since training on stored scenes needs no OpenGL.
        from training.material import load_material
        from training.render.rasterizer import Rasterizer
        from training.render.scene_generator import LAYOUTS, render_scene

        library, rasterizer = Library(self.asset_directory), Rasterizer()
        clips = load_material(self.clip_directory).clips if self.clip_directory else []
        layouts = {"pasted": 1.0} if clips else LAYOUTS
        # Rendering is the bottleneck with a GPU, and training is with a CPU.
        sample_rounds = 3 if torch.cuda.is_available() else 1
        while True:
            seed = int(rng.integers(1 << 62))
            render = partial(render_scene, rasterizer, library, seed, 0, layouts, clips)
            if rng.random() < self.two_frame_fraction:
                first = int(rng.integers(2, WINDOW - 3))  # occlusion peaks near the middle
                scene = render(np.s_[first : first + 2])
                yield str(seed), sample_tracks(scene, rng, max_count=sample_rounds)
            else:
                scene = render()
                samples = [x for _ in range(sample_rounds) for x in sample_tracks(scene, rng)]
                yield str(seed), samples


SceneSource = StoredScenes | RenderedScenes
Source = SceneSource | Photographs


def find_sources(directories: list[Path], two_frame_fraction: float = 0) -> list[Source]:
    """Return one source for each of `directories`.

    A directory holds assets, rendered scenes, masked photographs, or clips with or without
    occlusion. `two_frame_fraction` of the scenes rendered on demand have only two frames. Raises
    `InputError` for any other directory, or for unoccluded clips without an asset directory.
    """
    asset_directories = [
        x for x in directories if (x / MANIFEST).exists() and not (x / "settings.json").exists()
    ]
    sources: list[Source] = []
    for directory in directories:
        if directory in asset_directories:
            sources.append(RenderedScenes(directory, two_frame_fraction=two_frame_fraction))
        elif any(directory.glob("*/masks.npz")):
            if not asset_directories:
                raise InputError(
                    f"to paste over the clips in {directory}, give the asset directory too"
                )
            sources.append(RenderedScenes(asset_directories[0], directory, two_frame_fraction))
        elif (photographs := list_photograph_paths(directory)) and not any(
            directory.glob("*/amodal")
        ):
            sources.append(Photographs(photographs))
        else:
            list_scene_paths(directory)
            sources.append(StoredScenes(directory.resolve()))
    return sources
