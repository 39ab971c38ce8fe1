"""Infers the mask kind once per sequence. An ambiguous sequence is an error."""

from pathlib import Path

from runtime.choices import MaskKind
from runtime.errors import InputError
from runtime.io.masks.decoders import (
    MaskDecoder,
    create_alpha_decoder,
    create_binary_decoder,
    create_id_decoder,
    has_void,
    indices_are_ids,
)
from runtime.io.masks.statistics import ColorHistogram, MaskStatistics

_KIND_DESCRIPTIONS = {
    "binary": "for one object where they are bright",
    "nonzero": "for one object where they are not black",
    "alpha": "for one object where they are opaque",
    "ids": "if every value is an object",
}


class _KindError(Exception):
    """`args` are the cause, followed by the mask kinds that would resolve it."""


def select_decoder(stats: MaskStatistics, kind: MaskKind, source: Path) -> MaskDecoder:
    """Return the decoder for `kind`, which is inferred from `stats` if it is AUTO.

    Raises an `InputError` that names `source` if the kind is ambiguous or does not apply.
    """
    try:
        kind = _infer_kind(stats, source) if kind is MaskKind.AUTO else kind
    except _KindError as error:
        cause, *kinds = error.args
        options = [
            f"--mask-kind {x} {_KIND_DESCRIPTIONS[x]}"
            for x in kinds
            if x != "ids" or not stats.opaque.lossy
        ]
        raise InputError(
            f"the masks in {source} are ambiguous: {cause}. Pass {', or '.join(options)}"
        ) from None
    if kind is MaskKind.ALPHA:
        return create_alpha_decoder(stats, source)
    if kind is MaskKind.IDS:
        return create_id_decoder(stats, source)
    return create_binary_decoder(stats, nonzero=kind is MaskKind.NONZERO)


def _infer_kind(stats: MaskStatistics, source: Path) -> MaskKind:
    histogram = stats.opaque
    if indices_are_ids(stats):
        if stats.indices.is_soft:
            raise _KindError("their palette indices seem to be interpolated", "binary", "ids")
        return MaskKind.IDS
    if stats.alpha.pixels:
        flat_area = sum(histogram.pixels[color] for color in histogram.find_flat_colors())
        opaque_area = histogram.count_between(histogram.pixels, 0)
        if _has_second_object(histogram) and flat_area > 0.9 * opaque_area:
            raise _KindError("their opaque part has several flat colors", "alpha", "ids")
        if _has_second_object(stats.alpha):
            raise _KindError("their alpha has several flat levels, which are not ids", "alpha")
        return MaskKind.ALPHA
    if not histogram.colors or stats.holds_probabilities:
        return MaskKind.BINARY
    if histogram.is_soft:
        _require_one_object(histogram, source)
        return MaskKind.BINARY
    if (
        stats.has_single_palette
        and stats.palette.get(1)
        and stats.unpaletted_colors - {*stats.palette.values()}
    ):
        raise _KindError("some have a palette, and the others are in other colors", "nonzero")
    if histogram.is_color:
        if 0 not in histogram.pixels:
            raise _KindError("no pixel is black, so the background is unknown", "binary", "ids")
        return MaskKind.IDS
    levels = sorted(map(histogram.get_level, histogram.colors))
    if levels in ([1], [255], [65535]):
        return MaskKind.BINARY
    with_void = histogram.has_white_with_others and has_void(levels)
    uses_all_ids = levels == list(range(1, 256)) and len(histogram.find_flat_colors()) > 127
    if stats.is_unit_range or (levels[-1] in (255, 65535) and not (with_void or uses_all_ids)):
        examples = ", ".join(map(str, levels[:6])) + ", ..." * (len(levels) > 6)
        raise _KindError(f"the values {examples} could be one object, or several", "binary", "ids")
    return MaskKind.IDS


def _require_one_object(histogram: ColorHistogram, source: Path) -> None:
    peak = histogram.get_level(histogram.find_dominant_color())
    if peak < 64 and histogram.lossy:
        raise InputError(
            f"{source} has lossy compression and is nearly black, so its masks are empty or lost. "
            "Save them as PNG, or as 0 and 255"
        )
    is_white = 64 <= peak <= 255 or peak > 32767
    if is_white and _is_textured(histogram, peak):
        cause = "they look like cut-outs, or like photos (the frames come first, then the masks)"
        raise _KindError(cause, "nonzero", "binary")
    if not is_white or _has_second_object(histogram):
        cause = "they have soft edges, and may hold several colors or ids"
        raise _KindError(f"{cause} (resize id maps with the nearest filter)", "binary", "ids")
    gray_area = histogram.count_between(histogram.pixels, peak / 4, 0.75 * peak)
    if gray_area > 2 * histogram.count_between(histogram.pixels, 0.75 * peak):
        raise _KindError("they are more gray than white", "binary", "nonzero")


def _is_textured(histogram: ColorHistogram, peak: int) -> bool:
    """Detect a cut-out. Unlike one, a soft mask rises monotonically, and saturates or fades out."""
    border_count = histogram.count_between(histogram.black_borders, 0)
    if histogram.count_between(histogram.valleys, 0.08 * peak, 0.75 * peak) > 1.5 * border_count:
        return True
    bright_area = histogram.count_between(histogram.pixels, peak / 2)
    saturates = 3 * histogram.pixels[histogram.find_dominant_color()] > bright_area
    fades = 2 * histogram.count_between(histogram.black_borders, 0.15 * peak) <= border_count
    dark_area = histogram.count_between(histogram.pixels, 0, peak / 2)
    return not (saturates or fades) and dark_area > 0.01 * bright_area


def _has_second_object(histogram: ColorHistogram) -> bool:
    """Return whether a color other than the dominant one and the background fills areas."""
    dominant = histogram.find_dominant_color()
    peak = histogram.get_level(dominant)
    dark = (color for color in histogram.pixels if 4 * histogram.get_level(color) < peak)
    background = (
        0 if histogram.interior[0] else max(dark, key=histogram.pixels.__getitem__, default=0)
    )
    noise = 48 if histogram.lossy else 3 if peak >= 250 and histogram.is_soft else 0
    other_area = sum(
        histogram.interior[color]
        for color in histogram.find_flat_colors()
        if all(histogram.compute_distance(color, x) > noise for x in (dominant, background))
    )
    return other_area > 0.02 * histogram.count_between(histogram.pixels, peak / 2)
