"""The location of regenerable files."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$OCCJEPA_CACHE`, or `occjepa` in the XDG cache directory. It may not exist."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(os.environ.get("OCCJEPA_CACHE") or Path(base) / "occjepa")
