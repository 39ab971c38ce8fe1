from pathlib import Path
from typing import Annotated

import typer

from runtime.choices import DEFAULT_MODEL, DEFAULT_SAM, MaskKind
from runtime.cli import common
from runtime.errors import InputError


def track(
    video: Annotated[Path, typer.Argument(help="A video, a stack, or a directory of images.")],
    output: common.Output,
    box: Annotated[
        list[str] | None,
        typer.Option(metavar="X1,Y1,X2,Y2", help="An object in the first frame. Repeat for more."),
    ] = None,
    point: Annotated[
        list[str] | None, typer.Option(metavar="X,Y", help="As --box; numbered after the boxes.")
    ] = None,
    boxes: Annotated[
        Path | None, typer.Option(help="Instead, tracked boxes: MOTChallenge text, or COCO JSON.")
    ] = None,
    sam: Annotated[str, typer.Option(help="A SAM 2 repository or directory.")] = DEFAULT_SAM,
    model: common.Model = DEFAULT_MODEL,
    backend: common.Backend = "auto",
    precision: common.Precision = "auto",
    recrop: common.RecropOption = None,
    auto_recrop: common.AutoRecrop = False,
    outputs: Annotated[
        str | None, typer.Option(help="As for segment.", show_default="segment's, and overlay")
    ] = None,
    overlay: Annotated[
        bool | None, typer.Option(help="Write overlay.mp4, or not.", show_default=False)
    ] = None,
    overwrite: common.Overwrite = False,
    every: common.Every = 1,
    frame_range: common.FrameRange = None,
    first_frame: common.FirstFrame = None,
) -> None:
    """Track objects from boxes or points with SAM 2, and predict their amodal masks."""
    coordinates = [_parse_coordinates(text, "X1,Y1,X2,Y2") for text in box or []]
    coordinates += [_parse_coordinates(text, "X,Y") for text in point or []]
    if bool(coordinates) == bool(boxes):
        raise InputError(
            "specify the objects either with --box X1,Y1,X2,Y2 and --point X,Y, or --boxes FILE"
        )
    recrop_mode = common.parse_recrop(recrop, auto_recrop)
    with_overlay = outputs is None if overlay is None else overlay
    formats = common.parse_outputs(
        common.DEFAULT_OUTPUTS_TEXT if outputs is None else outputs, with_overlay
    )
    read_options = common.parse_read_options(every, frame_range, MaskKind.AUTO, first_frame)

    import torch

    from runtime.adapters.prompted_masks import Prompts, follow
    from runtime.adapters.sam2_tracker import Prompt, Sam2Tracker, load_sam
    from runtime.batch.job import Settings, segment_clip
    from runtime.io.clip import Clip
    from runtime.io.writers.output_directory import OutputDirectory
    from runtime.io.writers.records import SourceInfo
    from runtime.io.writers.result_writer import get_output_names

    settings = Settings(model, recrop_mode, read_options, formats)
    output_directory = OutputDirectory(output, [video, boxes] if boxes else [video], overwrite)
    output_directory.check(get_output_names(formats))
    frames = read_options.read_frames(video)
    if boxes:
        prompts = Prompts.of_file(boxes, frames, first_frame)
    else:
        prompts = Prompts.in_first_frame([Prompt(values) for values in coordinates], frames)
    output_directory.check(
        get_output_names(formats, SourceInfo(frames, [], prompts.annotations)),
        set(frames.stems),
    )
    with common.load_engine(model, backend, precision) as engine:
        device = "cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"
        tracker = Sam2Tracker(load_sam(sam, device), [], frames.shape)
        with common.show_progress("Tracking", len(frames)) as advance:
            clip = Clip(frames, follow(tracker, frames, prompts, advance))
        del tracker
        common.out.print(f"Objects: {common.format_objects(clip.masks)}")
        with common.show_progress("Segmenting", len(frames)) as advance:
            segment_clip(
                engine, clip, settings, output_directory, settings.to_dict(engine), advance
            )
    common.out.print(f"Wrote {output}")


def _parse_coordinates(text: str, pattern: str) -> tuple[float, ...]:
    try:
        values = tuple(float(part) for part in text.split(","))
    except ValueError:
        values = ()
    if len(values) != len(pattern.split(",")):
        raise InputError(f"{text!r} is not of the form {pattern}")
    return values
