"""Render scenes with exact visible and amodal masks."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import cv2
import typer

from runtime.errors import InputError, OccJepaError
from training.material import load_material
from training.render.assets.collect import COLLECTIONS, collect_assets
from training.render.contact_sheet import draw_contact_sheet
from training.render.export import export_scenes
from training.render.library import Library
from training.render.packing import pack_assets, unpack_assets
from training.render.scene import Scene, scene_paths
from training.render.scene_generator import LAYOUTS
from training.render.scene_writer import render_scenes
from training.render.summary import summarize_scenes

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)

Count = Annotated[int, typer.Option(min=1)]


@app.command()
def fetch(
    assets: Path,
    without: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(COLLECTIONS)}.")
    ] = None,
) -> None:
    """Download and convert the assets into ASSETS, and write manifest.json. Run again to resume."""
    if unknown := sorted(set(without or ()) - set(COLLECTIONS)):
        raise InputError(f"--without must be one of {', '.join(COLLECTIONS)}, got {unknown[0]!r}")
    (assets / "downloads").mkdir(parents=True, exist_ok=True)
    requested = {name: COLLECTIONS[name] for name in COLLECTIONS if name not in (without or ())}
    for license_name, count in Counter(
        entry.licence for entry in collect_assets(assets, requested)
    ).most_common():
        print(f"{count:5} {license_name}")


@app.command()
def pack(assets: Path, archive: Path) -> None:
    """Write a lossy copy of the training split of ASSETS to ARCHIVE, for an offline machine."""
    pack_assets(Library(assets), archive)


@app.command()
def unpack(archive: Path, assets: Path) -> None:
    """Extract an ARCHIVE from `pack` into the new directory ASSETS."""
    unpack_assets(archive, assets)


@app.command()
def render(
    assets: Path,
    scenes: Path,
    count: Count = 50_000,
    split: Annotated[str, typer.Option(help="The asset split: train or held-out.")] = "train",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    layout: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(LAYOUTS)}.")] = None,
    permissive: Annotated[bool, typer.Option(help="Exclude copyleft assets.")] = False,
    clips: Annotated[
        Path | None, typer.Option(help="Your own subjects for pasted scenes: see docs/scenes.md.")
    ] = None,
) -> None:
    """Render the scenes that are missing from SCENES.

    Start one for each core; any may be killed.
    """
    cv2.setNumThreads(1)
    library = Library(assets, split, permissive)
    user_clips = load_material(clips).clips if clips else []
    layouts = {name: LAYOUTS.get(name, 0) for name in layout or LAYOUTS}
    start = time.process_time()
    for rendered_count, path in enumerate(
        render_scenes(scenes, library, count, seed, layouts, user_clips), 1
    ):
        if rendered_count % 100 == 0:
            print(
                f"{path}: {(time.process_time() - start) / rendered_count:.2f} CPU s a scene",
                flush=True,
            )


@app.command()
def export(
    scenes: Path,
    out: Path,
    count: Count = 48,
    hidden: Annotated[
        tuple[float, float], typer.Option(help="The minimum and maximum occluded fraction.")
    ] = (0.1, 0.7),
    rough: Annotated[bool, typer.Option(help="Add tracker noise to the visible masks.")] = False,
) -> None:
    """Write one target per scene of SCENES to OUT, as frames, visible and amodal directories."""
    print(f"wrote {export_scenes(scenes, out, count, hidden, rough)} scenes to {out}")


@app.command()
def sheet(
    scenes: Path, picture: Path, first: Annotated[int, typer.Option(min=0)] = 0, count: Count = 12
) -> None:
    """Draw scenes from SCENES and their masks into the image file PICTURE."""
    if not (paths := scene_paths(scenes)[first : first + count]):
        raise InputError(f"--first must be less than the scene count of {scenes}, got {first}")
    draw_contact_sheet(map(Scene.load, paths), columns=2).save(picture)


@app.command()
def summary(scenes: Path, count: Count = 1000) -> None:
    """Print sizes and occlusion statistics of the first scenes in SCENES."""
    print(json.dumps(summarize_scenes(scene_paths(scenes)[:count]), indent=1))


if __name__ == "__main__":
    try:
        app()
    except OccJepaError as error:
        sys.exit(f"error: {error}")
