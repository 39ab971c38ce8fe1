"""Infers frame order and frame numbers from file names."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from runtime.errors import InputError
from runtime.io.listing import natural_sort_key

_DIGITS = re.compile(r"([0-9]+)")
_DOTTED_NUMBER = re.compile(r"(.*[^0-9]|)([0-9]+)\.([0-9]+)(.*)", re.DOTALL)
_TOOL_AFFIXES = re.compile(
    r"([._](jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+$"  # Roboflow's
    r"|\.(jpe?g|png|bmp|tiff?|webp)$"  # frame.jpg.png
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",  # a UUID
    re.IGNORECASE,
)
_HEXADECIMAL = re.compile(r"[0-9a-f]{6,}", re.IGNORECASE)


def normalize_stems(stems: Sequence[str]) -> list[str]:
    """Return `stems` in Unicode NFC, without the hashes that labeling tools add."""
    names = [_TOOL_AFFIXES.sub("", unicodedata.normalize("NFC", stem)) for stem in stems]
    words = [re.split(r"([\W_]+)", name) for name in names]
    min_word_count = min(map(len, words), default=0)
    for index in range(-min_word_count, min_word_count):
        if _are_hashes([parts[index] for parts in words]):
            for parts in words:
                parts[index] = ""
    return ["".join(parts).strip("-_. ") for parts in words]


def _are_hashes(words: list[str]) -> bool:
    """Distinguish hashes from counters such as face01, whose letters are the same in every name."""
    if not all(map(_HEXADECIMAL.fullmatch, words)):
        return False
    return len({_DIGITS.sub("#", word) for word in words}) > 1


def parse_frame_numbers(stems: Sequence[str]) -> list[int] | None:
    """Return the first number that varies among `stems`, or None unless it is unique to each."""
    names = normalize_stems(stems)
    numbers = [_parse_numbers(name) for name in names]
    fractions = [match[3] for name in names if (match := _DOTTED_NUMBER.fullmatch(name))]
    are_decimals = _has_leading_zero(fractions) and len(set(map(len, fractions))) > 1
    if not numbers or not all(numbers) or are_decimals:
        return None
    columns = [list(column) for column in zip(*(row[::-1] for row in numbers), strict=False)]
    column = next((x for x in columns[::-1] if len(set(x)) > 1), columns[0])
    return column if len(set(column)) == len(stems) else None


def infer_frame_order(stems: Sequence[str], source: Path) -> list[int]:
    """Return the indices of `stems` in temporal order.

    Raises an `InputError` that names `source` if the order is ambiguous.
    """
    names = _pad_decimal_fractions(normalize_stems(stems), stems, source)
    order = _argsort(names)
    numbers = [_parse_numbers(name) for name in names]
    keys = numbers if any(numbers) else names
    by_number = sorted(order, key=lambda index: keys[index])
    for a, b in pairwise(by_number):
        if keys[a] == keys[b] or not keys[a]:
            raise _make_order_error(source, stems[a], stems[b], "Keep only one numbered series")
    if by_number == order or not any(numbers):
        return order
    # The text around the numbers sorts differently. Consecutive numbers take precedence.
    if {numbers[b][-1] - numbers[a][-1] for a, b in pairwise(by_number)} == {1}:
        return by_number
    a, b = next((a, b) for a, b in zip(order, by_number, strict=True) if a != b)
    raise _make_order_error(source, stems[a], stems[b], "Keep only one numbered series")


def _parse_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _DIGITS.findall(name)))


def _argsort(names: Sequence[str]) -> list[int]:
    return sorted(range(len(names)), key=lambda index: natural_sort_key(names[index]))


def _pad_decimal_fractions(names: list[str], stems: Sequence[str], source: Path) -> list[str]:
    """Pad the fractions in `names` to equal width if they are decimals.

    7.5 follows 7.25 as a decimal, but precedes it as seconds and nanoseconds.
    """
    parts = [match.groups() for name in names if (match := _DOTTED_NUMBER.fullmatch(name))]
    if len(parts) < len(names):
        return names
    fractions = [fraction for _, _, fraction, _ in parts]
    width = max(map(len, fractions), default=0)
    decimals = [f"{a}{integer}.{fraction:0<{width}}{b}" for a, integer, fraction, b in parts]
    if _has_leading_zero(fractions):
        return decimals
    has_trailing_zero = any(x.endswith("0") and x != "0" for x in fractions)
    if has_trailing_zero or _argsort(decimals) == _argsort(names):
        return names
    as_decimals, as_counts = (
        _compute_step_ratio(
            [int(integer + pad(fraction, width, "0")) for _, integer, fraction, _ in parts]
        )
        for pad in (str.ljust, str.rjust)
    )
    if max(as_decimals, as_counts) >= 2 * min(as_decimals, as_counts):
        return decimals if as_decimals < as_counts else names
    a, b = next((a, b) for a, b in zip(_argsort(names), _argsort(decimals), strict=True) if a != b)
    raise _make_order_error(source, stems[a], stems[b], "Use the same number of decimal digits")


def _has_leading_zero(fractions: list[str]) -> bool:
    return any(fraction.startswith("0") and fraction != "0" for fraction in fractions)


def _compute_step_ratio(times: list[int]) -> float:
    steps = [after - before for before, after in pairwise(sorted(times))]
    return max(steps) / max(min(steps), 1)


def _make_order_error(source: Path, first: str, second: str, hint: str) -> InputError:
    return InputError(
        f"the names in {source} do not say whether {first} or {second} comes first. {hint}"
    )
