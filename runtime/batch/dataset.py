"""Finds and runs the sequences of a dataset in the DAVIS or YouTube-VOS layout."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runtime.batch.job import Settings, segment_clip
from runtime.engine import Engine
from runtime.errors import InputError, explain
from runtime.io.listing import (
    IMAGE_SUFFIXES,
    MASK_SUFFIXES,
    list_files_by_stem,
    list_subdirectories,
)
from runtime.io.stored_run import TRACKS_FILE, StoredRun, compute_file_digest
from runtime.io.writers.output_directory import OutputDirectory
from runtime.io.writers.result_writer import get_output_names


@dataclass(frozen=True)
class Sequence:
    """One video's `name` and directories. Paths are absolute, so that any worker can use them."""

    name: str
    frames: Path
    masks: Path
    output: Path


def find_sequences(root: Path, output: Path, resolution: str | None = None) -> list[Sequence]:
    """Return the sequences under `root`, each with an output directory under `output`.

    `resolution` selects a DAVIS resolution, such as "480p". Raises `InputError` if the layout is
    unknown, the resolution is ambiguous, or `output` is inside the inputs.
    """
    images = root.resolve() / "JPEGImages"
    if not images.is_dir():
        raise InputError(f"{root} has no JPEGImages directory, as DAVIS and YouTube-VOS have")
    # DAVIS has a level of resolution directories, which contain only sequence directories.
    resolutions = [
        x.name
        for x in list_subdirectories(images)
        if list_subdirectories(x) and not list_files_by_stem(x, IMAGE_SUFFIXES)
    ]
    if resolution not in resolutions and (resolution is not None or len(resolutions) > 1):
        choices = ", ".join(resolutions) or "none"
        raise InputError(f"choose with --resolution: the resolutions in {images} are {choices}")
    resolution_directory = resolution or (resolutions[0] if resolutions else "")
    directories = list_subdirectories(images / resolution_directory)
    if not directories:
        raise InputError(f"{images} has no sequences")
    annotations = images.with_name("Annotations") / resolution_directory
    if any(output.resolve().is_relative_to(x) for x in (images, images.with_name("Annotations"))):
        raise InputError(f"{output} is inside the dataset's input directories: choose another")
    return [
        Sequence(x.name, x, annotations / x.name, output.resolve() / x.name) for x in directories
    ]


class Outcome(NamedTuple):
    """Whether a sequence was `already_done`, and its `failure` message if it failed."""

    already_done: bool = False
    failure: str | None = None


def run_sequence(
    engine: Engine, sequence: Sequence, settings: Settings, overwrite: bool
) -> Outcome:
    """Segment `sequence` on `engine` with `settings`, unless matching results exist.

    `overwrite` reruns it regardless. Errors are returned in the outcome, not raised.
    """
    directory = OutputDirectory(sequence.output, [sequence.frames, sequence.masks], overwrite)
    try:
        stored_settings = settings.to_dict(engine) | {
            "inputs_digest": _compute_input_digest(directory.inputs)
        }
        if not overwrite and (previous := StoredRun.read(sequence.output / TRACKS_FILE)):
            _require_same_settings(previous, stored_settings, sequence.output)
            return Outcome(already_done=True)
        directory.check(get_output_names(settings.outputs))
        clip = settings.read_options.read_clip(sequence.frames, sequence.masks)
        segment_clip(engine, clip, settings, directory, stored_settings)
    except Exception as error:  # One failed sequence must not stop the others.
        return Outcome(failure=explain(error) or f"{type(error).__name__}: {error}")
    return Outcome()


def _compute_input_digest(directories: Iterable[Path]) -> str:
    """Hash the relative names and contents of all inputs, so that a copy has the same digest."""
    digest = hashlib.sha256()
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory} does not exist")
        for subdirectory in (directory, *list_subdirectories(directory)):
            for path in list_files_by_stem(subdirectory, MASK_SUFFIXES).values():
                digest.update(
                    os.fsencode(f"{path.relative_to(directory)}\0{compute_file_digest(path)}")
                )
    return digest.hexdigest()


def _require_same_settings(previous: StoredRun, requested: dict[str, Any], directory: Path) -> None:
    # A model is identified by its digest, not by its path.
    changed = [
        name.removesuffix("_digest")
        for name, value in requested.items()
        if name not in ("model", "overlay") and previous.settings.get(name) != value
    ]
    if previous.settings.get("inputs_digest") is None:
        cause = "that do not record which model and inputs made them"
    elif changed:
        cause = f"that differ in {', '.join(changed)}"
    elif missing := [name for name in previous.files if not (directory / name).exists()]:
        cause = f"that lack {min(missing)}"
    else:
        return
    raise InputError(
        f"{directory} holds earlier results {cause}: delete that directory, or pass --overwrite "
        "to rerun every sequence"
    )
