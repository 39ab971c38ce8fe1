"""Options and console output that the subcommands share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from runtime.choices import BACKENDS, DEFAULT_OUTPUTS, OUTPUTS, PRECISIONS, MaskKind
from runtime.errors import InputError

if TYPE_CHECKING:
    from runtime.engine import Engine
    from runtime.io.clip import ReadOptions
    from runtime.io.masks.reader import Masks
    from runtime.options import Recrop

_MAX_LISTED_OBJECTS = 20
_FRAME_RANGE = re.compile(r"([0-9]{0,18}):([0-9]{0,18})(?::([1-9][0-9]{0,17}))?")

# Markup is disabled because file names may contain brackets.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

Model = Annotated[str, typer.Option(help="A shipped model's name, or a bundle directory.")]
Backend = Annotated[str, typer.Option(help=f"One of {', '.join(BACKENDS)}.")]
Precision = Annotated[str, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The output directory.")]
Overlay = Annotated[bool, typer.Option("--overlay", help="Also write overlay.mp4.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]
RecropOption = Annotated[
    bool | None,
    typer.Option(
        "--recrop/--no-recrop",
        help="Always, or never, run the second pass.",
        show_default="the model's choice",
    ),
]
AutoRecrop = Annotated[
    bool, typer.Option("--auto-recrop", help="Skip a second pass whose crops barely move.")
]
Every = Annotated[int, typer.Option(min=1, help="Use one frame in this many.")]
MaskKindOption = Annotated[MaskKind, typer.Option(help="How to decode mask images, if ambiguous.")]
FrameRange = Annotated[
    str | None,
    typer.Option(
        "--frames",
        metavar="START:STOP[:EVERY]",
        help="Use only these frames, counted from 0; STOP is excluded.",
    ),
]
FirstFrame = Annotated[
    int | None,
    typer.Option(help="The number that the masks or boxes give the video's first frame."),
]
Outputs = Annotated[
    str, typer.Option(help=f"Formats to write besides tracks.json: {', '.join(OUTPUTS)}; or none.")
]
DEFAULT_OUTPUTS_TEXT = ",".join(DEFAULT_OUTPUTS)


def parse_recrop(recrop: bool | None, auto_recrop: bool) -> "Recrop":
    """Combine the flags `recrop` and `auto_recrop`. Raises `InputError` if both are given."""
    if auto_recrop and recrop is not None:
        raise InputError("pass only one of --recrop, --no-recrop and --auto-recrop")
    return "auto" if auto_recrop else recrop


def parse_outputs(text: str, overlay: bool) -> tuple[str, ...]:
    """Return the formats listed in `text`, plus "overlay" if `overlay`, in canonical order.

    Raises `InputError` for an unknown format.
    """
    names = {*text.replace(",", " ").split(), *["overlay"] * overlay} - {"none"}
    if unknown := names - set(OUTPUTS):
        raise InputError(f"--outputs takes {', '.join(OUTPUTS)} or none, not {min(unknown)!r}")
    return tuple(name for name in OUTPUTS if name in names)


def parse_read_options(
    every: int, frame_range: str | None, mask_kind: MaskKind, first_frame: int | None
) -> "ReadOptions":
    """Build `ReadOptions` from the flags. A step in `frame_range` overrides `every`.

    Raises `InputError` unless `frame_range` is None or a non-empty START:STOP[:EVERY].
    """
    parts = _FRAME_RANGE.fullmatch(":" if frame_range is None else frame_range)
    if not parts or (parts[2] and int(parts[2]) <= int(parts[1] or 0)):
        raise InputError(
            f"--frames takes START:STOP, such as 100:250, 100: or :250, not {frame_range!r}"
        )
    from runtime.io.clip import ReadOptions

    start, stop = int(parts[1] or 0), int(parts[2]) if parts[2] else None
    return ReadOptions(int(parts[3] or every), start, stop, mask_kind, first_frame)


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that file names cannot control the terminal."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def format_objects(masks: "Masks") -> str:
    """Return the first object ids of `masks`, with any names, as one printable line."""
    names, ids = masks.annotations.object_names, masks.ids
    labels = [
        f"{object_id} ({names[object_id]})" if object_id in names else str(object_id)
        for object_id in ids[:_MAX_LISTED_OBJECTS]
    ]
    return escape_unprintable(", ".join(labels)) + (
        f", ... ({len(ids)} in all)" if len(ids) > len(labels) else ""
    )


def load_engine(model: str, backend: str, precision: str) -> "Engine":
    """Return `Engine(model, backend, precision)`, and print its backend and license."""
    from runtime.engine import Engine

    engine = Engine(model, backend, precision)
    print_model_line(f"{model} on {engine.backend}, in {engine.precision}", engine.license)
    return engine


def print_model_line(description: str, weights_license: str | None) -> None:
    """Print a model's `description` and its `weights_license`."""
    out.print(f"Model {escape_unprintable(description)}; {format_license(weights_license)}")


def format_license(weights_license: str | None) -> str:
    """Return the printable label of `weights_license`; "not stated" for None."""
    return escape_unprintable(f"license: {weights_license or 'not stated'}")


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar of `total` steps labeled `description`. Yield its step function."""
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=out) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
