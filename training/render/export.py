"""Writes scenes as frames, visible and amodal directories, which bench/accuracy.py scores."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from runtime.atomic import create_directory_atomically
from training.render.model import Array
from training.render.scene import Scene, Target, scene_paths
from training.render.tracker import tracked


def _select_targets(
    scene_directory: Path, min_fraction: float, max_fraction: float
) -> Iterator[tuple[Path, Scene, Target]]:
    """Yield each scene's largest target whose `covered` fraction is within the bounds."""
    for path in scene_paths(scene_directory):
        scene = Scene.load(path)
        for target in sorted(scene.targets, key=lambda target: -sum(target.visible_area)):
            if min_fraction <= target.covered <= max_fraction:
                yield path, scene, target
                break


def write_scene(directory: Path, frames: Array, visible: Array, amodal: Array) -> None:
    """Write `frames` uint8 [T, H, W, 3] and the masks, bool [T, H, W], as PNGs in `directory`."""
    for name, stack in {"frames": frames, "visible": visible, "amodal": amodal}.items():
        (directory / name).mkdir(parents=True)
        for index, pixels in enumerate(stack):
            image = Image.fromarray(pixels * np.uint8(255) if stack.ndim == 3 else pixels)
            image.save(directory / name / f"{index:05}.png", compress_level=1)


def export_scenes(
    scene_directory: Path,
    output_directory: Path,
    count: int,
    occlusion_range: tuple[float, float],
    add_noise: bool = False,
) -> int:
    """Export one target from each of up to `count` scenes, and return the number written.

    `occlusion_range` bounds `Target.covered`, and `add_noise` adds tracker noise to the visible
    masks. Amodal masks are cropped to the image. Raises `InputError` if `scene_directory` has no
    scenes.
    """
    written_count = 0
    with create_directory_atomically(output_directory) as temporary:
        for path, scene, target in islice(
            _select_targets(scene_directory, *occlusion_range), count
        ):
            visible, amodal = scene.visible(target), scene.complete(target)
            if add_noise:
                visible, amodal = tracked(scene, target, np.random.default_rng(int(path.stem)))
            name = f"{scene.layout}-{path.stem}-{scene.kinds[target.id - 1]}"
            write_scene(temporary / name, scene.frames, visible, amodal[scene.window])
            written_count += 1
    return written_count
