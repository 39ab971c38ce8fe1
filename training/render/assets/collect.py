"""Builds an asset library: one directory per collection, and a manifest."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from runtime.atomic import create_directory_atomically
from training.render.assets import captures, images, motions, objects, people, zero_ad
from training.render.assets.asset import Asset
from training.render.library import MANIFEST, Entry
from training.render.model import Model

Collection = Callable[[Path], Iterable[Asset]]  # its argument is the download directory

COLLECTIONS: dict[str, Collection] = {
    "people": people.load_people,
    "motions": motions.load_motions,
    "captures": captures.load_captures,
    "panoramas": images.load_panoramas,
    "photos": images.load_photos,
    "footage": images.load_footage,
    "cut-outs": images.load_cutouts,
    "scans": objects.load_scans,
    "0ad": zero_ad.load_art,
    "furniture": objects.load_furniture,
}
_HELD_OUT_FRACTION = 0.12  # of each kind's families
_ENTRIES = "entries.json"


def _assign_splits(entries: list[Entry]) -> list[Entry]:
    held_out: set[str] = set()
    for kind in {entry.kind for entry in entries}:
        families = {entry.family for entry in entries if entry.kind == kind and entry.family}
        ranked = sorted(families, key=lambda family: hashlib.sha256(family.encode()).digest())
        held_out.update(ranked[: min(math.ceil(_HELD_OUT_FRACTION * len(ranked)), len(ranked) - 1)])
    return [
        replace(entry, split="held-out" if entry.family in held_out else "train")
        if entry.family
        else entry
        for entry in entries
    ]


def _store_collection(assets: Iterable[Asset], directory: Path) -> None:
    entries = []
    with create_directory_atomically(directory) as temporary:
        for asset in assets:
            name = re.sub(r"[^\w-]", "_", asset.name)
            if isinstance(asset.content, Model):
                asset.content.save(temporary / (name := f"{name}.npz"))
            else:
                np.save(temporary / (name := f"{name}.npy"), asset.content)
            attribution = asset.origin, asset.licence, asset.author
            entries.append(
                Entry(f"{directory.name}/{name}", asset.kind, *attribution, asset.family, "both")
            )
        (temporary / _ENTRIES).write_text(
            json.dumps([asdict(entry) for entry in _assign_splits(entries)])
        )


def collect_assets(directory: Path, collections: dict[str, Collection]) -> list[Entry]:
    """Convert the `collections` that `directory` lacks, and return the entries of all of them.

    The manifest is rewritten to list only these. Raises `InputError` if a download fails.
    """
    rows = []
    for name, collection in collections.items():
        if not (directory / name).exists():
            print(f"fetching {name}", flush=True)
            _store_collection(collection(directory / "downloads"), directory / name)
        rows += json.loads((directory / name / _ENTRIES).read_text())
    temporary = directory / f".{MANIFEST}"
    temporary.write_text(json.dumps(rows, indent=1))
    temporary.replace(directory / MANIFEST)
    return [Entry(**row) for row in rows]
