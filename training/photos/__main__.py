"""Turn photographs of unoccluded objects into training or evaluation data."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image

from runtime.atomic import create_directory_atomically
from runtime.errors import InputError, OccJepaError
from runtime.io.frames import Frames
from runtime.io.listing import IMAGE_SUFFIXES, list_files_by_stem
from training.light.collage import CollageGenerator
from training.light.photographs import list_photograph_paths, load_canvases
from training.photos.datasets import DATASETS, read_objects
from training.render.export import write_scene

_MAX_IMAGE_SIDE = 512  # pixels
_EXPORT_SIZE = 320  # pixels
_MIN_HIDDEN_FRACTION = 0.05

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


def _list_photos(directory: Path) -> list[Path]:
    if not (directory.is_dir() and (files := list_files_by_stem(directory, IMAGE_SUFFIXES))):
        raise InputError(f"{directory} is not a directory of photographs")
    return list(files.values())


@app.command()
def label(
    out: Annotated[Path, typer.Argument(help="Gets one directory per kind. Rerun to resume.")],
    kinds: Annotated[list[Path], typer.Argument(help="Directories of photographs, one per kind.")],
    most: Annotated[int | None, typer.Option(min=1, help="Maximum photographs per kind.")] = None,
) -> None:
    """Mask each photograph's main object, and skip those where the models are not confident."""
    paths_by_kind = {
        directory.resolve().name: _list_photos(directory)[:most] for directory in kinds
    }
    if len(paths_by_kind) < len(kinds):
        raise InputError(
            f"two of KINDS have the same name: rename one of {', '.join(map(str, kinds))}"
        )
    from training.photos.labeler import Labeler  # the import takes seconds

    labeler = Labeler()
    for kind, paths in paths_by_kind.items():
        if (out / kind).exists():
            continue
        with create_directory_atomically(out / kind) as temporary:
            for path in paths:
                photo = Image.fromarray(next(iter(Frames(path))))
                photo.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
                if (mask := labeler(np.asarray(photo))) is not None:
                    photo.putalpha(Image.fromarray(mask))
                    photo.save(temporary / f"{path.stem}.png", compress_level=1)
        print(f"{kind}: kept {len([*(out / kind).iterdir()])} of {len(paths)}", flush=True)


@app.command("import")
def import_dataset(
    out: Annotated[Path, typer.Argument(help="Gets a directory named after the dataset.")],
    dataset: Annotated[str, typer.Argument(help=f"One of {', '.join(DATASETS)}.")],
    root: Annotated[Path, typer.Argument(help="The dataset, as its authors distribute it.")],
) -> None:
    """Import the unoccluded objects of a public dataset, with the dataset's own masks."""
    with create_directory_atomically(out / dataset) as temporary:
        for name, photo in read_objects(dataset, root):
            Image.fromarray(photo).save(temporary / f"{name}.png", compress_level=1)
    print(f"{dataset}: kept {len([*(out / dataset).iterdir()])} objects")


@app.command()
def export(photos: Path, out: Path, each: Annotated[int, typer.Option(min=1)] = 3) -> None:
    """Write collages of PHOTOS with a partly occluded target to OUT, for bench/accuracy.py."""
    if not (paths := list_photograph_paths(photos)):
        raise InputError(f"{photos} has no masked photographs: create them with `label`")
    torch.manual_seed(0)
    canvases = load_canvases(paths, torch.device("cpu"))
    generator = CollageGenerator(canvases, [1.0] * len(paths), [1] * each, _EXPORT_SIZE)
    with create_directory_atomically(out) as temporary:
        for batch_index in range(len(paths)):
            batch = {
                name: x[:, :1].numpy()
                for name, x in generator.generate_batch().items()
                if x.ndim > 3
            }
            amodal = batch["complete"] & batch["inside"]
            for index, arrays in enumerate(
                zip(batch["colours"], batch["visible"], amodal, strict=True)
            ):
                if 0 < arrays[1].sum() <= (1 - _MIN_HIDDEN_FRACTION) * arrays[2].sum():
                    write_scene(temporary / f"{batch_index * each + index:06}", *arrays)


if __name__ == "__main__":
    try:
        app()
    except OccJepaError as error:
        sys.exit(f"error: {error}")
