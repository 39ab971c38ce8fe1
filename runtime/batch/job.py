"""Segments one clip and writes its output files."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runtime.choices import DEFAULT_OUTPUTS
from runtime.engine import Engine
from runtime.io.background import read_ahead
from runtime.io.clip import Clip, ReadOptions
from runtime.io.regions import Regions, to_engine_masks
from runtime.io.writers.output_directory import OutputDirectory
from runtime.io.writers.records import SourceInfo
from runtime.io.writers.result_writer import get_output_names, open_result_writer
from runtime.model.catalog import find_model
from runtime.options import Recrop


@dataclass(frozen=True)
class Settings:
    """A run's `model`, `recrop` mode, `read_options` and output formats (`outputs`)."""

    model: str
    recrop: Recrop = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    outputs: tuple[str, ...] = DEFAULT_OUTPUTS

    def to_dict(self, engine: Engine) -> dict[str, Any]:
        """Return what determines the results on `engine`, except the inputs, for tracks.json."""
        return {
            "model": Path(self.model).name,
            "model_digest": find_model(self.model).digest,
            "precision": engine.precision,
            "recrop": self.recrop,
            **asdict(self.read_options),
            "mask_kind": self.read_options.mask_kind.value,
            "outputs": list(self.outputs),
            "overlay": "overlay" in self.outputs,
        }


def segment_clip(
    engine: Engine,
    clip: Clip,
    settings: Settings,
    output_directory: OutputDirectory,
    stored_settings: dict[str, Any],
    on_frame: Callable[[], None] = lambda: None,
) -> None:
    """Run `engine` on `clip` with `settings`, and publish the results in `output_directory`.

    `stored_settings` go into tracks.json, and `on_frame` is called after each result. Raises
    `InputError` for invalid input or a conflict in the directory; nothing is published then.
    """
    frames, masks = clip.frames, clip.masks
    source = SourceInfo(frames, masks.ids, masks.annotations)
    pending_masks: deque[Regions] = deque()

    def iter_inputs() -> Iterator[tuple[Any, Any]]:
        for frame, regions in zip(prefetched_frames, prefetched_masks, strict=True):
            pending_masks.append(regions)
            yield frame, to_engine_masks(regions, frames.shape)

    with (
        output_directory.open_transaction(
            get_output_names(settings.outputs, source), set(frames.stems)
        ) as temp_directory,
        open_result_writer(temp_directory, source, settings.outputs, stored_settings) as write,
        read_ahead(iter(frames)) as prefetched_frames,
        read_ahead(masks.read()) as prefetched_masks,
        closing(engine.segment_iter(iter_inputs(), settings.recrop)) as results,
    ):
        for result in results:
            write(result, pending_masks.popleft())
            on_frame()
