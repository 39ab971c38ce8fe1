"""Directory listing and natural sorting."""

import re
from collections.abc import Collection
from pathlib import Path

from runtime.errors import InputError

IMAGE_SUFFIXES = frozenset(
    ".bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
MASK_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key for `name` that compares digit groups numerically: 1, 2, 10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_files_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Return the files in `directory` that have one of the lowercase `suffixes`, by stem.

    Hidden and unrelated files, such as .DS_Store and Thumbs.db, are skipped. Raises `InputError` if
    two files have the same stem.
    """
    files: dict[str, Path] = {}
    for path in sorted(directory.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.suffix.lower() not in suffixes or path.is_dir():
            continue
        if path.stem in files:
            raise InputError(f"{files[path.stem]} and {path.name} have the same stem: remove one")
        files[path.stem] = path
    return files


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` in natural order, except hidden and __MACOSX."""
    paths = [
        p for p in directory.iterdir() if p.is_dir() and not p.name.startswith((".", "__MACOSX"))
    ]
    return sorted(paths, key=lambda path: natural_sort_key(path.name))
