"""Checks files against their SHA-256, and remembers the large ones that passed."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from runtime.cache import get_cache_directory
from runtime.errors import ModelError

_WORTH_REMEMBERING = 64 << 20  # bytes
_CLOCK_TICK = 2.0  # seconds: on some file systems, a change this soon leaves the times as they were


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def verify(path: Path, sha256: str, remedy: str) -> None:
    try:
        stat = path.stat()
        # No program can write to a file without moving its ctime.
        state = sha256, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        stamp = get_cache_directory() / "verified" / "-".join(map(str, state))
        with suppress(OSError):
            if stamp.exists():
                return
        intact = file_sha256(path) == sha256
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. {remedy}.") from error
    if not intact:
        raise ModelError(f"{path} is damaged: its checksum differs. {remedy}.")
    if stat.st_size >= _WORTH_REMEMBERING and time.time() - stat.st_ctime > _CLOCK_TICK:
        with suppress(OSError):  # a read-only cache only costs time
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
