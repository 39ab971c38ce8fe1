"""Decoders that convert a mask image to per-object regions, one for each mask kind."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.io.annotations.mot_text import MOTS_IGNORE_ID
from runtime.io.masks.mask_image import GRAY_STEP, WHITE, MaskImage
from runtime.io.masks.statistics import MaskStatistics
from runtime.io.regions import Regions, extract_regions
from runtime.pipeline.inputs import check_object_count

VOID_ID = 255


@dataclass(frozen=True)
class MaskDecoder:
    """A `decode` function for mask images, the object `ids` it yields, and its `description`."""

    description: str
    ids: list[int]
    decode: Callable[[MaskImage], Regions]


def get_voc_color(index: int) -> int:
    """Return the packed color of `index` in the PASCAL VOC and DAVIS palette.

    That palette distributes the bits of an index over the three channels.
    """
    bits = (bit for bit in range(8) if index >> bit & 1)
    return sum(1 << (23 - 8 * (bit % 3) - bit // 3) for bit in bits)


def indices_are_ids(stats: MaskStatistics) -> bool:
    """Return whether `stats` show that the palette indices are object ids.

    Editors and optimizers reorder a palette freely, whereas an id map's is constant.
    """
    indices, histogram, palette = stats.indices, stats.opaque, stats.palette
    if not stats.has_single_palette or 0 not in indices.pixels or indices.colors in ([], [WHITE]):
        return False
    # Images without a palette hold ids too, unless they are in color or black and white.
    if any(color % GRAY_STEP or color >= WHITE for color in stats.unpaletted_colors):
        return False
    if palette[1] == get_voc_color(1) and not palette[0]:
        return True
    if histogram.is_soft or histogram.colors == [WHITE]:
        return False
    return not palette[0] or (histogram.is_color and indices.pixels.most_common(1)[0][0] == 0)


def has_void(levels: list[int]) -> bool:
    """Return whether 255 marks unlabeled pixels among the sorted nonzero `levels`.

    It does beside ids that count from 1, but not beside shades such as 127.
    """
    *ids, last = levels
    return last == VOID_ID and bool(ids) and ids[-1] < min(128, max(64, 2 * len(ids)))


def create_alpha_decoder(stats: MaskStatistics, source: Path) -> MaskDecoder:
    """Return a decoder of one object: the pixels above half the dominant alpha in `stats`.

    Raises an `InputError` that names `source` if no alpha channel varies.
    """
    if not stats.alpha.pixels:
        raise InputError(f"--mask-kind alpha needs a varying alpha channel, but {source} has none")
    threshold = stats.alpha.get_level(stats.alpha.find_dominant_color()) // 2

    def decode(image: MaskImage) -> Regions:
        if image.alpha is None or image.alpha.min() == 255:  # saved without transparency
            return extract_regions(image.to_levels() > 127)
        return extract_regions(image.alpha > threshold)

    return MaskDecoder("alpha masks", [1], decode)


def create_binary_decoder(stats: MaskStatistics, nonzero: bool) -> MaskDecoder:
    """Return a decoder of one object, with a brightness threshold chosen from `stats`.

    With `nonzero`, every pixel that is not black is foreground.
    """
    histogram = stats.opaque
    if indices_are_ids(stats):
        return MaskDecoder(
            "binary masks",
            [1],
            lambda image: extract_regions((image.values > 0) & (image.values != VOID_ID)),
        )
    levels = sorted(map(histogram.get_level, histogram.pixels)) or [0]
    if nonzero:
        threshold = 16 if histogram.lossy else 0  # Lossy compression adds noise to black.
    elif stats.holds_probabilities:
        threshold = 127
    elif histogram.is_soft or stats.alpha.pixels:
        threshold = histogram.get_level(histogram.find_dominant_color()) // 2
    else:  # Without soft edges, every level but the darkest is foreground.
        threshold = levels[0] if len(levels) > 1 else 0
    ids = [1] if levels[-1] > threshold else []
    return MaskDecoder(
        "binary masks", ids, lambda image: extract_regions(image.to_levels() > threshold)
    )


def create_id_decoder(stats: MaskStatistics, source: Path) -> MaskDecoder:
    """Return a decoder with one object for each index, level or color in `stats`.

    Raises `InputError` if `source` is lossy, or a frame has too many objects.
    """
    histogram = stats.opaque
    if histogram.lossy:
        raise InputError(f"{source} uses lossy compression, which destroys ids: save PNGs")
    check_object_count(histogram.max_colors_per_frame)
    if indices_are_ids(stats):
        indices = {
            color // GRAY_STEP for color in (*stats.indices.colors, *stats.unpaletted_colors)
        }
        return MaskDecoder("palette id maps", sorted(indices - {VOID_ID}), _decode_palette_ids)
    if histogram.is_color:
        return _create_lookup_decoder(*_assign_color_ids(histogram.colors))
    levels = [color // GRAY_STEP for color in histogram.colors]
    is_mots = len(levels) > 1 and levels[0] >= 1000 and levels[-1] == MOTS_IGNORE_ID
    void = levels[-1] if is_mots or (levels and has_void(levels)) else None
    table = {level * GRAY_STEP: level for level in levels if level != void}
    return _create_lookup_decoder(f"id maps, in which {void} is void" if void else "id maps", table)


def _decode_palette_ids(image: MaskImage) -> Regions:
    regions = extract_regions(image.values)
    return {object_id: region for object_id, region in regions.items() if object_id != VOID_ID}


def _assign_color_ids(colors: list[int]) -> tuple[str, dict[int, int]]:
    standard = {get_voc_color(index): index for index in range(1, 256)}
    if set(colors) <= standard.keys() and colors != [get_voc_color(VOID_ID)]:
        table = {color: standard[color] for color in colors if standard[color] != VOID_ID}
    else:
        table = {color: object_id for object_id, color in enumerate(colors, 1)}
    names = ", ".join(
        f"#{color:06x} is {object_id}" for color, object_id in list(table.items())[:8]
    )
    return f"color id maps ({names})", table


def _create_lookup_decoder(description: str, ids: dict[int, int]) -> MaskDecoder:
    """Return a decoder for `ids`, which maps packed colors to object ids."""

    def decode(raw_image: MaskImage) -> Regions:
        image = raw_image.apply_alpha()
        if image.palette is not None:
            image = MaskImage(image.palette[image.values], is_color=True)
        regions = extract_regions(image.values)
        colors = image.to_colors(np.array(list(regions), np.uint64))
        return {
            ids[color]: x for color, x in zip(colors, regions.values(), strict=True) if color in ids
        }

    return MaskDecoder(description, sorted(ids.values()), decode)
