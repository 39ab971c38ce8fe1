import time
from contextlib import closing
from fractions import Fraction
from itertools import count
from pathlib import Path

from runtime.atomic import create_directory_atomically
from runtime.choices import DEFAULT_MODEL
from runtime.cli import common


def demo(
    model: common.Model = DEFAULT_MODEL,
    backend: common.Backend = "auto",
    precision: common.Precision = "auto",
) -> None:
    """Draw an occlusion scene, predict its amodal masks, and write an overlay in this directory."""
    from runtime.demo_scene import draw_scene
    from runtime.evaluation.scores import Scores
    from runtime.io.regions import Region
    from runtime.io.writers.overlay import OverlayWriter, draw_overlay
    from runtime.io.writers.records import ObjectRecord

    scene = draw_scene()
    with common.load_engine(model, backend, precision) as engine, common.out.status("Segmenting"):
        started = time.perf_counter()
        track = engine.segment(scene.frames, scene.visible)[1]
        masks, seconds = track.masks, time.perf_counter() - started

    names = (Path(f"occjepa-demo-{n}".removesuffix("-1")) for n in count(1))
    directory = next(name for name in names if not name.exists())
    with (
        create_directory_atomically(directory) as temp_directory,
        closing(
            OverlayWriter(temp_directory / "overlay.mp4", scene.visible[0].shape, Fraction(8))
        ) as video,
    ):
        for frame, result, visible in zip(scene.frames, track, scene.visible, strict=True):
            record = ObjectRecord.from_result(1, result, Region(0, 0, visible), visible.shape)
            video.write_frame(draw_overlay(frame, [record]))

    scores, baseline = Scores(), Scores()
    scores.add(masks, scene.visible, scene.complete)
    baseline.add(scene.visible, scene.visible, scene.complete)
    common.out.print(f"{len(track)} frames in {seconds:.2f} s")
    common.out.print(
        f"IoU with the true masks: {scores.miou / 100:.3f} (the visible masks alone: "
        f"{baseline.miou / 100:.3f}). IoU of the hidden part: {scores.hidden_iou / 100:.3f}"
    )
    common.out.print(f"Wrote {directory / 'overlay.mp4'}")
