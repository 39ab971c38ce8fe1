from typing import Annotated

import typer

from runtime.choices import DEFAULT_MODEL
from runtime.cli import common


def export(
    output: common.Output,
    model: common.Model = DEFAULT_MODEL,
    precision: Annotated[str, typer.Option(help="One of fp32, fp16, bf16.")] = "fp32",
    only: Annotated[
        str | None,
        typer.Option(help="Write only the whole 'pass', or only the 'networks' that make it up."),
    ] = None,
    fixed_shapes: Annotated[
        bool,
        typer.Option(
            "--fixed-shapes", help="No size in the pass depends on its input. It is slower."
        ),
    ] = False,
) -> None:
    """Write ONNX files: a whole pass with a test vector, each network, and a manifest."""
    from runtime.export.onnx_files import GRAPHS, export_onnx
    from runtime.model.catalog import find_model

    graphs = GRAPHS if only is None else [only]
    source = find_model(model)
    common.print_model_line(model, source.licence)
    export_onnx(source, output, precision, common.out.print, graphs, fixed_shapes)
    common.out.print(f"Wrote {output}")
