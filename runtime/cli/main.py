"""Registers the subcommands, and reports expected errors as one line."""

import signal
import sys

import typer

from runtime.choices import DEFAULT_MODEL
from runtime.cli import common
from runtime.cli.batch import BatchCommand, batch
from runtime.cli.build import build
from runtime.cli.convert import convert
from runtime.cli.demo import demo
from runtime.cli.evaluate import evaluate
from runtime.cli.export import export
from runtime.cli.segment import segment
from runtime.cli.track import track
from runtime.errors import explain


def doctor(model: common.Model = DEFAULT_MODEL, precision: common.Precision = "auto") -> None:
    """Show the GPU, versions, usable backends, the engines' state and the next step."""
    from runtime.cli.doctor import doctor as report

    report(model, precision)


app = typer.Typer(
    help="Amodal video segmentation: the full masks of partly occluded objects.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its Markdown and syntax modules take longer to load than all else
    context_settings={"max_content_width": 100},
)
for command in (segment, track, batch, demo, convert, build, export, doctor):
    app.command(cls=BatchCommand if command is batch else None)(command)
app.command("eval")(evaluate)


def main() -> None:
    """Run the command line. On an expected error, print it and exit with status 1."""
    # Exit through an exception, so that temporary directories are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        common.err.print(common.escape_unprintable(f"error: {message}"))
        sys.exit(1)
