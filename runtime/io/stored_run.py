"""Reads the record of a finished run from tracks.json, in any supported version."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.model.checksums import file_sha256

TRACKS_FILE = "tracks.json"
TRACKS_FORMAT = "occjepa-tracks"
TRACKS_VERSION = 2
MASKS_DIRECTORY = "masks"


@dataclass(frozen=True)
class StoredRun:
    """A run's `settings`, its frames' `stems`, and the `files` it wrote besides tracks.json.

    `files` maps each relative path to its SHA-256 digest, or to None if none is stored.
    """

    settings: dict[str, Any]
    stems: list[str]
    files: dict[str, str | None]

    @classmethod
    def read(cls, path: Path) -> "StoredRun | None":
        """Parse `path`. Return None unless it is a complete tracks.json of a known version."""
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            document = json.loads(path.read_bytes())
            if document["format"] != TRACKS_FORMAT or document["version"] > TRACKS_VERSION:
                return None
            settings = dict(document["settings"])
            if document["version"] == 1:
                overlay = ["overlay.mp4"] if settings["overlay"] else []
                files = dict.fromkeys([MASKS_DIRECTORY, "coco.json", "mot.txt", *overlay])
            else:
                files = dict(document["files"])
            if MASKS_DIRECTORY in files:
                del files[MASKS_DIRECTORY]
                for frame in document["frames"]:
                    files |= {get_mask_path(key, frame["name"]): None for key in frame["objects"]}
            return cls(settings, [str(frame["name"]) for frame in document["frames"]], files)
        return None


def compute_file_digest(path: Path) -> str | None:
    """Return the hexadecimal SHA-256 of `path`, or None for a directory."""
    return None if path.is_dir() else file_sha256(path)


def get_mask_path(object_id: int | str, stem: str) -> str:
    """Return the path of the mask of `object_id` in frame `stem`, relative to the output."""
    return f"{MASKS_DIRECTORY}/{object_id}/{stem}.png"


def find_run_for_masks(directory: Path) -> StoredRun | None:
    """Return the run whose masks directory is `directory`, or None."""
    directory = directory.resolve()
    prefix, tracks_path = f"{MASKS_DIRECTORY}/", directory.parent / TRACKS_FILE
    run = StoredRun.read(tracks_path) if directory.name == MASKS_DIRECTORY else None
    return run if run and any(name.startswith(prefix) for name in run.files) else None
