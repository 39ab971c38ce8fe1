"""Atomic creation of output directories."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.errors import InputError


@contextmanager
def create_directory_atomically(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary directory, and rename it to `path` if the block succeeds.

    Raises `InputError` if `path` is a file, or is a non-empty directory and `replace` is false.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, not a directory")
    if path.exists() and any(path.iterdir()) and not replace:
        raise InputError(f"{path} already exists and is not empty: choose another directory")
    temp_directory = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    previous_directory = temp_directory.with_suffix(".previous")
    temp_directory.mkdir(parents=True)
    try:
        yield temp_directory
        if replace and path.exists():
            path.rename(previous_directory)
        temp_directory.replace(path)
        shutil.rmtree(previous_directory, ignore_errors=True)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
