"""Publishes a run's files only when all are complete, and deletes only files that a run wrote."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from runtime.errors import InputError
from runtime.io.stored_run import MASKS_DIRECTORY, TRACKS_FILE, StoredRun, compute_file_digest

_TEMP_DIRECTORY = ".occjepa-draft"
# The name of tracks.json while files are moved: the run is unfinished, but its files are listed.
_PENDING_TRACKS_FILE = ".occjepa-moving.json"


@dataclass(frozen=True)
class OutputDirectory:
    """The output directory `path` of a run that reads `inputs`.

    With `overwrite`, an earlier run's results may be replaced.
    """

    path: Path
    inputs: Sequence[Path]
    overwrite: bool = False

    def check(self, entries: Collection[str], stems: Collection[str] = ()) -> None:
        """Raise `InputError` if writing `entries`, and masks for `stems`, would lose data.

        Inputs and files that no run wrote are always protected; earlier results unless `overwrite`.
        """
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a directory")
        finished = StoredRun.read(self.path / TRACKS_FILE)
        owned = self._list_owned_files(finished or StoredRun.read(self.path / _PENDING_TRACKS_FILE))
        touched = {
            *entries,
            TRACKS_FILE,
            _TEMP_DIRECTORY,
            *(name.partition("/")[0] for name in owned),
        }
        for source in self.inputs:
            if any(source.resolve().is_relative_to((self.path / x).resolve()) for x in touched):
                raise InputError(
                    f"results in {self.path} would replace the input {source}: choose another "
                    "directory"
                )
        conflicts = [name for name in (*entries, TRACKS_FILE) if os.path.lexists(self.path / name)]
        if finished:
            conflicts.remove(TRACKS_FILE)
        if MASKS_DIRECTORY in conflicts and (
            finished or (self.path / _PENDING_TRACKS_FILE).exists()
        ):
            conflicts.remove(MASKS_DIRECTORY)
            conflicts += [
                x for x in _walk_files(self.path, MASKS_DIRECTORY) if _may_be_written(x, stems)
            ]
        if foreign := [name for name in conflicts if name not in owned]:
            raise InputError(
                f"{self.path / foreign[0]} exists and is not a finished result: move it, or "
                "choose another directory"
            )
        if finished and not self.overwrite:
            raise InputError(
                f"{self.path} holds earlier results: pass --overwrite, or choose another directory"
            )

    @contextmanager
    def open_transaction(self, entries: Collection[str], stems: Collection[str]) -> Iterator[Path]:
        """Yield a temporary directory whose files are moved to `path` if the block succeeds.

        Raises `InputError` if `check(entries, stems)` fails, or another run holds the lock.
        """
        self.check(entries, stems)
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with _lock_directory(self.path):
            temp_directory = self.path / _TEMP_DIRECTORY
            shutil.rmtree(temp_directory, ignore_errors=True)
            temp_directory.mkdir()
            try:
                yield temp_directory
                self.check(entries, stems)  # The directory may have changed during the run.
                self._publish(temp_directory)
            finally:
                shutil.rmtree(temp_directory, ignore_errors=True)
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    def _list_owned_files(self, run: StoredRun | None) -> set[str]:
        """List the directory for `run`'s files, so that no stored name can escape it."""
        if run is None:
            return set()
        present = [x.name for x in self.path.iterdir() if x.is_file()]
        return {
            name
            for name in (*present, *_walk_files(self.path, MASKS_DIRECTORY))
            if name in run.files
        }

    def _publish(self, temp_directory: Path) -> None:
        pending_tracks = self.path / _PENDING_TRACKS_FILE
        if (self.path / TRACKS_FILE).exists():
            (self.path / TRACKS_FILE).rename(pending_tracks)
        run = StoredRun.read(pending_tracks)
        previous_files = self._list_owned_files(run)
        for name in previous_files:
            # Keep a file that the user has modified, unless this run replaces it.
            digest, path = run and run.files[name], self.path / name
            if (
                not digest
                or (temp_directory / name).exists()
                or compute_file_digest(path) == digest
            ):
                path.unlink()
        emptied = {parent for name in previous_files for parent in PurePosixPath(name).parents[:-1]}
        for directory in sorted(emptied, reverse=True):
            with suppress(OSError):  # It contains files that no run wrote.
                (self.path / directory).rmdir()
        (temp_directory / TRACKS_FILE).rename(pending_tracks)
        _move_tree(temp_directory, self.path)
        pending_tracks.rename(self.path / TRACKS_FILE)


def _walk_files(root: Path, name: str) -> Iterator[str]:
    """Yield the non-directories at or under `root / name`. Symlinks are listed, not followed."""
    if (root / name).is_symlink() or not (root / name).is_dir():
        yield from [name] * os.path.lexists(root / name)
        return
    with os.scandir(root / name) as entries:
        for entry in entries:
            child = f"{name}/{entry.name}"
            yield from (
                _walk_files(root, child) if entry.is_dir(follow_symlinks=False) else [child]
            )


def _may_be_written(name: str, stems: Collection[str]) -> bool:
    match name.split("/"):
        case [_]:
            return True
        case [_, object_id]:
            return object_id.lstrip("-").isdecimal()
        case [_, object_id, file] if file.endswith(".png"):
            return object_id.lstrip("-").isdecimal() and file.removesuffix(".png") in stems
    return False


def _move_tree(source: Path, target: Path) -> None:
    for path in sorted(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _move_tree(path, target / path.name)
        else:
            path.rename(target / path.name)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {directory}") from None
        except OSError:
            pass  # Some network file systems cannot lock a directory.
        yield
    finally:
        os.close(descriptor)
