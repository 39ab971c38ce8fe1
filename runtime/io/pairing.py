"""Pairs each selected frame with its mask, or reports the mismatch and how to fix it."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

from runtime.errors import InputError
from runtime.io.frames import Frames
from runtime.io.frames.frame_order import infer_frame_order, normalize_stems, parse_frame_numbers

_EMPTY_MASK_HINT = "Save an empty mask where the object is hidden"


def pair_by_count(frames: Frames, mask_count: int, source: Path) -> range:
    """Return the mask index of each selected frame, for `mask_count` unnamed masks in `source`.

    Raises `InputError` unless there is one mask per frame, or one per selected frame.
    """
    frame_count, selected = len(frames.all_stems), frames.indices
    if mask_count == frame_count:
        return selected
    if mask_count == len(selected):
        return range(mask_count)
    hint = ""
    if 1 < mask_count < frame_count:
        step = round(frame_count / mask_count)
        steps = [n for n in (step, step + 1) if len(range(0, frame_count, n)) == mask_count]
        guess = range(0, frame_count, steps[0]) if steps else range(mask_count)
        option = _format_selection_option(guess, frames)
        hint = f". If they are of frames 0, {guess[1]}, ..., pass {option}"
    raise InputError(
        f"{frames.path} has {frame_count} frames, but {source} has {mask_count} masks{hint}"
    )


def pair_by_name(
    frames: Frames,
    stems: Sequence[str],
    source: Path,
    first_frame: int | None = None,
    sparse: bool = False,
) -> list[int | None]:
    """Return, for each selected frame, the index of its mask in `stems`.

    `first_frame` is the number that the stems give frame 0; None infers it. A frame without a mask
    gets None if `sparse`. Otherwise, or if the pairing is ambiguous, raises an `InputError` that
    names `source`.
    """
    if first_frame is not None:
        frame_indices = _match_by_number(frames, stems, source, first_frame)
    else:
        frame_indices = _match_by_frame_names(frames, stems, source) or _match_by_order(
            frames, stems, source, sparse
        )
    mask_indices = {index: mask_index for mask_index, index in enumerate(frame_indices)}
    if not sparse and (missing := [index for index in frames.indices if index not in mask_indices]):
        hint = _format_missing_mask_hint(sorted(frame_indices), frames)
        raise InputError(
            f"{source} has {len(stems)} masks for {len(frames.all_stems)} frames: the mask of "
            f"frame {frames.all_stems[missing[0]]} is missing. {hint}"
        )
    return [mask_indices.get(index) for index in frames.indices]


def pair_by_line(
    frames: Frames,
    numbers: Collection[int],
    source: Path,
    first: int | None,
    default_first: int | None,
) -> list[int]:
    """Return the number that the text file `source` gives each selected frame.

    `numbers` are the frame numbers in the file. `first` is the user's number for frame 0, and
    `default_first` is the format's. Raises `InputError` if the numbering is ambiguous or out of
    range.
    """
    frame_count = len(frames.all_stems)
    name_numbers = (
        None if frames.is_video or first is not None else parse_frame_numbers(frames.all_stems)
    )
    fits_default = default_first is not None and all(
        default_first <= n < default_first + frame_count for n in numbers
    )
    if name_numbers and not fits_default and set(numbers) <= set(name_numbers):
        return [name_numbers[frame_index] for frame_index in frames.indices]
    if first is None:
        if default_first is None and numbers and 0 not in numbers and max(numbers) < frame_count:
            raise _make_numbering_error(source)
        first = 0 if 0 in numbers else 1
    if out_of_range := [n for n in numbers if not first <= n < first + frame_count]:
        raise InputError(
            f"{source} has lines for frame {min(out_of_range)}, but the {frame_count} frames of "
            f"{frames.path} count from {first} to {first + frame_count - 1}"
        )
    return [first + frame_index for frame_index in frames.indices]


def _match_by_number(frames: Frames, stems: Sequence[str], source: Path, first: int) -> list[int]:
    if (numbers := parse_frame_numbers(stems)) is None:
        raise InputError(f"--first-frame needs a frame number in each name, which {source} lacks")
    for stem, number in zip(stems, numbers, strict=True):
        if not 0 <= number - first < len(frames.all_stems):
            raise InputError(f"with --first-frame {first}, {frames.path} has no frame for {stem}")
    return [number - first for number in numbers]


def _match_by_frame_names(frames: Frames, stems: Sequence[str], source: Path) -> list[int] | None:
    """Return each stem's frame index, or None if no name or number matches a frame's."""
    if frames.is_video:
        return None
    unmatched_stem = None
    for get_keys in (list, normalize_stems, parse_frame_numbers):
        keys, frame_keys = get_keys(stems) or [], get_keys(frames.all_stems) or []
        index_by_key = {key: frame_index for frame_index, key in enumerate(frame_keys)}
        if len(set(keys)) < len(stems) or index_by_key.keys().isdisjoint(keys):
            continue
        if index_by_key.keys() >= set(keys):
            return [index_by_key[key] for key in keys]
        unmatched_stem = unmatched_stem or next(
            s for s, k in zip(stems, keys, strict=True) if k not in index_by_key
        )
    if unmatched_stem is None:
        return None
    hint = ""
    frame_numbers = parse_frame_numbers(frames.all_stems)
    mask_numbers = sorted(parse_frame_numbers(stems) or [])
    if frame_numbers and mask_numbers and mask_numbers[0] != frame_numbers[0]:
        frame_start, mask_start, count = frame_numbers[0], mask_numbers[0], len(frame_numbers)
        hint = f". The frames count from {frame_start}, and the masks from {mask_start}"
        if mask_numbers == list(range(mask_start, mask_start + count)):
            if {mask_start, frame_start} == {0, 1} and frame_numbers[-1] - frame_start == count - 1:
                return _match_by_number(frames, stems, source, mask_start)
            hint += f": to pair them in order, pass --first-frame {mask_start}"
    raise InputError(
        f"{source} has {len(stems)} masks for {len(frames.all_stems)} frames: {frames.path} has "
        f"no frame for mask {unmatched_stem}{hint}"
    )


def _match_by_order(frames: Frames, stems: Sequence[str], source: Path, sparse: bool) -> list[int]:
    """Return each stem's frame index, from its number if that is an index, else by sort order."""
    frame_count, selected = len(frames.all_stems), frames.indices
    order, numbers = infer_frame_order(stems, source), parse_frame_numbers(stems) or []
    ordered = [numbers[mask_index] for mask_index in order] if numbers else []
    renumbered = selected.start == 0 and ordered in ([*range(n, n + len(selected))] for n in (0, 1))
    candidates = [
        n for n in (0, 1) if ordered and n <= min(ordered) and max(ordered) < n + frame_count
    ]
    if candidates and len(stems) < frame_count and not renumbered:
        covering = [n for n in candidates if set(selected) <= {number - n for number in numbers}]
        if len(covering or (candidates if sparse else [])) > 1:
            raise _make_numbering_error(source)
        first = covering[0] if covering else candidates[-1 if ordered[0] == 1 else 0]
        return [number - first for number in numbers]

    # Timestamps may be irregular, but a gap in a counter means a missing file.
    steps = [after - before for before, after in pairwise(ordered)]
    if steps and min(steps) in (1, selected.step) and max(steps) > min(steps):
        before = next(stems[order[n]] for n, step in enumerate(steps) if step > min(steps))
        raise InputError(
            f"{source} has {len(stems)} masks for {frame_count} frames, and the one after "
            f"{before} is missing. {_EMPTY_MASK_HINT}"
        )
    pair_by_count(frames, len(stems), source)
    frame_indices = dict(
        zip(order, range(frame_count) if len(stems) == frame_count else selected, strict=True)
    )
    return [frame_indices[mask_index] for mask_index in range(len(stems))]


def _format_missing_mask_hint(frame_indices: list[int], frames: Frames) -> str:
    """Suggest a fix, given the sorted `frame_indices` that have a mask."""
    steps = {after - before for before, after in pairwise(frame_indices)}
    if len(steps) != 1:
        return _EMPTY_MASK_HINT
    annotated = range(frame_indices[0], frame_indices[-1] + 1, steps.pop())
    examples = ", ".join(frames.all_stems[frame_index] for frame_index in annotated[:2])
    option = _format_selection_option(annotated, frames)
    return f"{_EMPTY_MASK_HINT} or, to use only frames {examples}, ..., pass {option}"


def _format_selection_option(requested: range, frames: Frames) -> str:
    """Return the option that selects the `requested` frames, overriding any earlier selection."""
    frame_count, selected = len(frames.all_stems), frames.indices
    stop = requested[-1] + 1 if requested[-1] + requested.step < frame_count else ""
    if not (requested.start or stop or selected.start or selected.stop < frame_count):
        return f"--every {requested.step}"
    step = f":{requested.step}" if max(requested.step, selected.step) > 1 else ""
    return f"--frames {requested.start}:{stop}{step}"


def _make_numbering_error(source: Path) -> InputError:
    return InputError(f"{source} could count frames from 0 or from 1: say which with --first-frame")
