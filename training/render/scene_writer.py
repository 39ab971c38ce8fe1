"""Renders scenes into a directory. It can be killed at any time, resumed, and run in parallel."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from runtime.errors import InputError
from training.material import Clip
from training.render.library import MANIFEST, Library
from training.render.rasterizer import Rasterizer
from training.render.scene import get_scene_path
from training.render.scene_generator import LAYOUTS, render_scene

_SETTINGS = "settings.json"


def _init_directory(directory: Path, library: Library, settings: dict[str, object]) -> None:
    """Record `settings` in a new `directory`, or check that a resumed one has the same."""
    path, expected = directory / _SETTINGS, json.dumps(settings, indent=1)
    directory.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        if any(
            x.name not in (MANIFEST, _SETTINGS) and x.name[0] != "." for x in directory.iterdir()
        ):
            raise InputError(f"{directory} contains other files: use a new or empty directory")
        temporary = directory / f".{_SETTINGS}.{os.getpid()}"
        shutil.copyfile(library.directory / MANIFEST, directory / MANIFEST)  # keeps the attribution
        temporary.write_text(expected)
        temporary.replace(path)
    if path.read_text() != expected:
        raise InputError(
            f"{directory} was started with other settings (see {path}): use a new directory"
        )


@contextmanager
def _try_lock_scene(lock_file: int, scene_index: int) -> Iterator[bool]:
    """Yield whether this process got the scene's lock, which is released if the process dies."""
    try:
        fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, scene_index)
    except (BlockingIOError, PermissionError):
        yield False
        return
    try:
        yield True
    finally:
        fcntl.lockf(lock_file, fcntl.LOCK_UN, 1, scene_index)


def render_scenes(
    directory: Path,
    library: Library,
    count: int,
    seed: int = 0,
    layouts: dict[str, float] = LAYOUTS,
    clips: Sequence[Clip] = (),
) -> Iterator[Path]:
    """Render those of the first `count` scenes that `directory` lacks, and yield their paths.

    The other arguments are those of `render_scene`. Raises `InputError` for an unknown layout, or
    if `directory` contains other files or was started with other settings.
    """
    if unknown := sorted(set(layouts) - set(LAYOUTS)):
        raise InputError(f"layout must be one of {', '.join(LAYOUTS)}, got {unknown[0]!r}")
    settings: dict[str, object] = {
        "seed": seed,
        "split": library.split,
        "layouts": layouts,
        "assets": library.digest,
        "licences": sorted({entry.licence for entry in library.entries}),
        "clips": [clip.name for clip in clips],
    }
    _init_directory(directory, library, settings)
    rasterizer = Rasterizer()
    with (directory / ".locks").open("a") as lock_file:
        for scene_index in range(count):
            path = get_scene_path(directory, scene_index)
            with _try_lock_scene(lock_file.fileno(), scene_index) as is_locked:
                if not is_locked or path.exists():
                    continue
                path.parent.mkdir(exist_ok=True)
                render_scene(rasterizer, library, seed, scene_index, layouts, clips).save(path)
            yield path
