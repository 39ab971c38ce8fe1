from typing import Annotated

import typer

from runtime.choices import DEFAULT_MODEL
from runtime.cli import common


def build(
    model: common.Model = DEFAULT_MODEL,
    precision: common.Precision = "auto",
    batch: Annotated[
        int | None,
        typer.Option(
            help="Maximum windows per batch: 1, 2, 4 or 8. The default depends on the GPU."
        ),
    ] = None,
) -> None:
    """Build TensorRT engines for this GPU, and install them if they agree with PyTorch."""
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    from runtime.backends.plan_store import faster_backend, timings
    from runtime.export.build import build_plans, step_count
    from runtime.model.catalog import find_model

    source = find_model(model)
    common.print_model_line(model, source.licence)
    columns = SpinnerColumn(), *Progress.get_default_columns()[:3], TimeElapsedColumn()
    with Progress(*columns, console=common.out) as bar:
        task = bar.add_task("Starting", total=step_count(source) + 1)

        def report(step: str) -> None:
            common.out.print(step)
            bar.update(task, description=step, advance=1)

        directory = build_plans(source, precision, report=report, largest_batch=batch)
        bar.advance(task)
    common.out.print(f"Installed checked engines in {directory}")
    times = ", ".join(f"{1000 * x:.1f} ms on {name}" for name, x in timings(directory).items())
    common.out.print(f"A window takes {times}, so auto uses {faster_backend(directory)}")
