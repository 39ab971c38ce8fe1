"""The assets of one split, as listed in an asset directory's manifest."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from runtime.errors import InputError
from training.render.model import Array, Model

MANIFEST = "manifest.json"
SPLITS = ("train", "held-out")


@dataclass(frozen=True)
class Entry:
    """One row of the manifest. The class and field names are part of `Library.digest`."""

    file: str
    kind: str
    origin: str
    licence: str
    author: str
    family: str | None
    split: str  # one of SPLITS, or "both"

    @property
    def permissive(self) -> bool:
        """Whether the license requires nothing but attribution of derived works."""
        return bool(re.fullmatch(r"CC0.*|CC-BY-\d.*|CMU-mocap|MIT|public-domain", self.licence))


_load_model = lru_cache(maxsize=600)(Model.load)


class Library:
    """The assets of `split` in `directory`, without copyleft ones if `permissive` is set.

    Raises `InputError` if the manifest is unreadable or `split` is not in `SPLITS`.
    """

    def __init__(self, directory: Path, split: str = "train", permissive: bool = False) -> None:
        try:
            entries = [Entry(**row) for row in json.loads((directory / MANIFEST).read_text())]
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{directory} has no readable {MANIFEST}: fetch the assets") from error
        if split not in SPLITS:
            raise InputError(f"split must be one of {', '.join(SPLITS)}, got {split!r}")
        self.directory, self.split = directory, split
        self.entries = [
            entry
            for entry in entries
            if entry.split in (split, "both") and (entry.permissive or not permissive)
        ]
        self._families: dict[str, dict[str, list[Entry]]] = {}
        for entry in self.entries:
            families = self._families.setdefault(entry.kind, {})
            families.setdefault(entry.family or entry.file, []).append(entry)

    @property
    def digest(self) -> str:
        """A hash of the entries, which a resumed run must match."""
        return hashlib.sha256(repr(self.entries).encode()).hexdigest()[:16]

    def sample_entry(self, kind: str, rng: Generator, name_pattern: str = "") -> Entry | None:
        """Return a random entry of `kind` whose family matches the regex `name_pattern`, or None.

        Families are equally likely, so thirty textures of one horse count once.
        """
        families = list(self._families.get(kind, {}).values())
        if name_pattern:
            families = [family for family in families if re.search(name_pattern, family[0].file)]
        if not families:
            return None
        family = families[rng.integers(len(families))]
        return family[int(rng.integers(len(family)))]

    def load_model(self, entry: Entry) -> Model:
        """Return the mesh of `entry`, from a cache if it was loaded recently."""
        return _load_model(self.directory / entry.file)

    def load_array(self, entry: Entry) -> Array:
        """Return the image, video or motion of `entry`, memory-mapped and read-only."""
        return np.asarray(np.load(self.directory / entry.file, mmap_mode="r"))
