from pathlib import Path
from typing import Annotated

import typer

from runtime.choices import DEFAULT_MODEL, MaskKind
from runtime.cli import common


def segment(
    frames: Annotated[Path, typer.Argument(help="A video, a stack, or a directory of images.")],
    masks: Annotated[
        Path,
        typer.Argument(
            help="The visible masks: a directory, a video, .npy, .npz, .json or MOTS .txt."
        ),
    ],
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
) -> None:
    """Predict the amodal masks of the objects in a video."""
    recrop_mode = common.parse_recrop(recrop, auto_recrop)
    output_formats = common.parse_outputs(outputs, overlay)
    read_options = common.parse_read_options(every, frame_range, mask_kind, first_frame)

    from runtime.batch.job import Settings, segment_clip
    from runtime.io.writers.output_directory import OutputDirectory
    from runtime.io.writers.result_writer import get_output_names

    settings = Settings(model, recrop_mode, read_options, output_formats)
    output_directory = OutputDirectory(output, [frames, masks], overwrite)
    output_directory.check(get_output_names(output_formats))
    clip = read_options.read_clip(frames, masks)
    height, width = clip.frames.shape
    common.out.print(f"{len(clip)} frames of {width} x {height}")
    objects = common.format_objects(clip.masks)
    common.out.print(f"Read as {clip.masks.description}. Objects found: {objects}")
    with (
        common.load_engine(model, backend, precision) as engine,
        common.show_progress("Segmenting", len(clip)) as advance,
    ):
        segment_clip(engine, clip, settings, output_directory, settings.to_dict(engine), advance)
    common.out.print(f"Wrote {output}")
