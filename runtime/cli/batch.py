from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from runtime.choices import DEFAULT_MODEL, MaskKind
from runtime.cli import common
from runtime.errors import InputError


class BatchCommand(TyperCommand):
    """Makes the address of --ray optional, which Typer cannot express."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args` in `ctx`, after replacing a bare --ray with --ray=local."""

        def is_address(argument: str) -> bool:
            return not argument.startswith("-") and not Path(argument).is_dir()

        arguments = [
            "--ray=local" if argument == "--ray" and not is_address(following) else argument
            for argument, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, arguments)


def batch(
    root: Annotated[Path, typer.Argument(help="A dataset, with JPEGImages and Annotations.")],
    output: common.Output,
    model: common.Model = DEFAULT_MODEL,
    backend: common.Backend = "auto",
    precision: common.Precision = "auto",
    recrop: common.RecropOption = None,
    auto_recrop: common.AutoRecrop = False,
    outputs: common.Outputs = common.DEFAULT_OUTPUTS_TEXT,
    overlay: common.Overlay = False,
    overwrite: common.Overwrite = False,
    every: common.Every = 1,
    frame_range: common.FrameRange = None,
    mask_kind: common.MaskKindOption = MaskKind.AUTO,
    first_frame: common.FirstFrame = None,
    resolution: Annotated[
        str | None, typer.Option(help="A DAVIS resolution, such as 480p.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: a cluster, or locally.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Ray workers; by default one per GPU or machine.")
    ] = None,
) -> None:
    """Segment every sequence of a DAVIS or YouTube-VOS dataset. Run it again to resume."""
    if workers and not ray:
        raise InputError("--workers needs --ray")
    recrop_mode = common.parse_recrop(recrop, auto_recrop)
    output_formats = common.parse_outputs(outputs, overlay)
    read_options = common.parse_read_options(every, frame_range, mask_kind, first_frame)

    from runtime.adapters.ray import run_on_ray
    from runtime.batch.dataset import Outcome, Sequence, find_sequences, run_sequence
    from runtime.batch.job import Settings
    from runtime.model.catalog import find_model

    source = find_model(model)
    settings = Settings(source.name, recrop_mode, read_options, output_formats)
    sequences = find_sequences(root, output, resolution)

    def run_locally() -> Iterator[tuple[Sequence, Outcome]]:
        with common.load_engine(model, backend, precision) as engine:
            yield from ((x, run_sequence(engine, x, settings, overwrite)) for x in sequences)

    if ray:
        common.print_model_line(f"{model} on Ray", source.licence)
    address = None if ray == "local" else ray
    failed, done_count = [], 0
    with common.show_progress("Sequences", len(sequences)) as advance:
        for sequence, outcome in (
            run_on_ray(sequences, settings, overwrite, backend, precision, address, workers)
            if ray
            else run_locally()
        ):
            if outcome.failure:
                failed.append(sequence.name)
                common.err.print(
                    common.escape_unprintable(f"{sequence.name} failed: {outcome.failure}")
                )
            done_count += outcome.already_done
            advance()
    common.out.print(f"{len(sequences)} sequences, {done_count} already done")
    if failed:
        raise InputError(f"{len(failed)} of {len(sequences)} sequences failed: {', '.join(failed)}")
    if done_count < len(sequences):
        common.out.print(f"Wrote {output}")
