"""Writes mot.txt: MOTChallenge boxes, with the class names in labels.txt beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.io.writers.records import OutputFrame, SourceInfo, WriteFrame

LABELS_FILE = "labels.txt"
_MAX_LABEL_LINES = 10_000


@contextmanager
def write_mot(path: Path, source: SourceInfo) -> Iterator[WriteFrame]:
    """Yield a function that appends a frame of `source` to the MOTChallenge file `path`."""
    # A class id is a line number in labels.txt, so ids outside that range are renumbered.
    categories = source.annotations.categories
    keeps_ids = all(1 <= number <= _MAX_LABEL_LINES for number in categories)
    line_numbers = {
        number: number if keeps_ids else line for line, number in enumerate(categories, 1)
    }
    if categories:
        names = {
            line_numbers[number]: " ".join(name.split()) for number, name in categories.items()
        }
        text = "".join(f"{names.get(n) or f'unused {n}'}\n" for n in range(1, max(names) + 1))
        path.with_name(LABELS_FILE).write_text(text, encoding="utf-8", errors="replace")

    def write_frame(frame: OutputFrame) -> None:
        number = source.frames.indices[frame.frame_index] + 1
        for record in frame.objects:
            x, y, width, height = record.xywh
            score = 1 if record.score is None else record.score
            category = -1 if record.category is None else line_numbers[record.category]
            # Unknown visibility is 1, because readers interpret -1 as fully hidden.
            visibility = 1 if record.visible_fraction is None else record.visible_fraction
            file.write(
                f"{number},{record.object_id},{x + 1},{y + 1},{width},{height},{score:g},"
                f"{category},{visibility:g},-1\n"
            )

    with path.open("w", encoding="ascii") as file:
        yield write_frame
