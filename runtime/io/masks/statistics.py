"""Sequence-wide statistics that distinguish object ids from the shades of one soft mask."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from runtime.io.masks.mask_image import (
    GRAY_STEP,
    WHITE,
    MaskImage,
    get_max_channel,
    unpack_channels,
)
from runtime.runs import EdgeStatistics, IntArray, Runs

_MAX_COLOR_COUNT = 1 << 16  # Counting stops here, which bounds the cost of a photo.
_SUFFICIENT_EDGE_COUNT = 1 << 21
_COMPRESSION_NOISE = 24  # Gray levels, out of 255, by which a flat area may vary.
_NEIGHBOR_OFFSETS = np.array([[-2, 2, 0, 0], [0, 0, -2, 2]])[..., None]


@dataclass
class ColorHistogram:
    """Pixel and run counts over a sequence. Each counter is keyed by packed color."""

    exact: bool = False  # Whether to count every image, even once the masks are known to be soft.
    pixels: Counter[int] = field(default_factory=Counter)
    interior: Counter[int] = field(default_factory=Counter)  # pixels inside uniform areas
    runs: Counter[int] = field(default_factory=Counter)
    steps: Counter[int] = field(default_factory=Counter)  # runs on a slope
    after_rise: Counter[int] = field(default_factory=Counter)  # runs after a rising step
    before_fall: Counter[int] = field(default_factory=Counter)  # runs before a falling step
    valleys: Counter[int] = field(default_factory=Counter)  # runs between two brighter ones
    black_borders: Counter[int] = field(default_factory=Counter)  # run ends adjacent to black
    edges: EdgeStatistics = field(default_factory=EdgeStatistics)
    is_color: bool = False
    lossy: bool = False
    has_white_with_others: bool = False
    max_colors_per_frame: int = 0

    def add(self, image: MaskImage) -> set[int]:
        """Accumulate `image`. Return its colors other than black, or none if it is skipped."""
        if self.is_color and len(self.pixels) > _MAX_COLOR_COUNT:
            return set()
        # Once the masks are known to be soft, more photos or noise add only cost.
        is_known_soft = (
            not self.exact and self.edges.count > _SUFFICIENT_EDGE_COUNT and self.edges.is_soft
        )
        if is_known_soft and (image.values[:, 1:] != image.values[:, :-1]).mean() > 1 / 8:
            return set()
        raw_runs = runs = Runs.from_image(image.values)
        if image.palette is not None:
            runs = replace(raw_runs, values=image.palette[raw_runs.values])
        self.edges.add(runs)
        values, inverse = np.unique(raw_runs.values, return_inverse=True)
        colors, (left, right) = image.to_colors(values), runs.get_neighbors()
        rising, falling = runs.find_steps()
        for counter, weights in (
            (self.pixels, runs.lengths),
            (self.interior, runs.lengths * _is_interior(image, raw_runs)),
            (self.runs, None),
            (self.steps, rising | falling),
            (self.after_rise, np.roll(rising, 1)),
            (self.before_fall, np.roll(falling, -1)),
            (self.valleys, (left > runs.values) & (right > runs.values)),
            (self.black_borders, (left == 0).astype(int) + (right == 0)),
        ):
            for color, count in zip(colors, np.bincount(inverse, weights).tolist(), strict=True):
                counter[color] += int(count)
        foreground_colors = set(colors) - {0}
        self.lossy |= image.lossy
        if image.is_color or image.palette is not None:
            self.is_color |= any(color != (color & 255) * GRAY_STEP for color in foreground_colors)
        self.has_white_with_others |= WHITE in foreground_colors and len(foreground_colors) > 1
        self.max_colors_per_frame = max(self.max_colors_per_frame, len(foreground_colors))
        return foreground_colors

    @property
    def colors(self) -> list[int]:
        """The packed colors other than black, in ascending order."""
        return sorted(self.pixels.keys() - {0})

    @property
    def is_soft(self) -> bool:
        """Whether the masks have soft edges.

        True for lossy compression, or for gradual steps on most edges, around one object, or in
        many shades of a few frames.
        """
        colors = self.colors
        shade_count = sum(2 * self.steps[color] > self.runs[color] for color in colors)
        has_soft_outline = any(
            min(self.after_rise[x], self.before_fall[x]) > max(16, 0.3 * self.runs[x])
            for x in colors
        )
        return (
            self.lossy
            or self.edges.is_soft
            or has_soft_outline
            or shade_count >= max(3, len(colors) / 4)
        )

    def get_level(self, color: int) -> int:
        """Return the gray level or brightest channel of the packed `color`."""
        return (
            max(color >> 16, color >> 8 & 255, color & 255) if self.is_color else color // GRAY_STEP
        )

    def count_between(self, counter: Counter[int], low: float, high: float = np.inf) -> int:
        """Return the sum of `counter` over the colors whose level is in (`low`, `high`]."""
        return sum(count for color, count in counter.items() if low < self.get_level(color) <= high)

    def find_dominant_color(self) -> int:
        """Return the most frequent bright color: the object's, which ringing overshoots."""
        max_level = max(map(self.get_level, self.pixels))
        bright = (color for color in self.pixels if self.get_level(color) >= 0.7 * max_level)
        return max(bright, key=self.pixels.__getitem__)

    def find_flat_colors(self) -> list[int]:
        """Return the colors that fill areas, as objects do and edges do not."""
        return [color for color in self.colors if self.interior[color] > 0.4 * self.pixels[color]]

    def compute_distance(self, color: int, other: int) -> int:
        """Return the largest channel difference between the packed `color` and `other`."""
        if self.is_color:
            return int(np.ptp(unpack_channels(np.array([color, other])), axis=1).max())
        return abs(color - other) // GRAY_STEP


class MaskStatistics:
    """Color, alpha and palette statistics of a sequence of mask `images`.

    With `exact`, images are counted even after the masks are known to be soft.
    """

    def __init__(self, images: Iterable[MaskImage], exact: bool = False) -> None:
        self.opaque = ColorHistogram(exact)  # colors of the opaque pixels
        self.alpha = ColorHistogram()
        self.indices = ColorHistogram(exact=True)  # palette indices, as gray levels
        self.palette: dict[int, int] = {}  # the packed color of each used index
        self.has_single_palette = True
        self.unpaletted_colors: set[int] = set()  # colors of the images without a palette
        self.is_unit_range = False
        for image in images:
            self._add(image)

    @property
    def holds_probabilities(self) -> bool:
        """Whether the masks are probabilities. Several flat levels in [0, 1] suggest scaled ids."""
        return self.is_unit_range and (self.opaque.is_soft or len(self.opaque.pixels) <= 2)

    def _add(self, image: MaskImage) -> None:
        self.is_unit_range |= image.is_unit_range
        colors = self.opaque.add(image.apply_alpha())
        if image.alpha is not None and image.alpha.min() < image.alpha.max():
            self.alpha.add(MaskImage(image.alpha, lossy=image.lossy))
        if image.palette is None:
            self.unpaletted_colors |= colors
            return
        used = {color // GRAY_STEP for color in self.indices.add(MaskImage(image.values))}
        for index in used | ({0, 1} if used else {0}):
            color = int(image.palette[index])
            self.has_single_palette &= self.palette.setdefault(index, color) == color


def _is_interior(image: MaskImage, runs: Runs) -> IntArray:
    """Return bool [N]: whether each run's center matches the four pixels two steps away."""
    height, width = image.values.shape
    rows = (runs.rows + _NEIGHBOR_OFFSETS[0]).clip(0, height - 1)
    columns = (runs.columns + runs.lengths // 2 + _NEIGHBOR_OFFSETS[1]).clip(0, width - 1)
    neighbors, centers = image.values[rows, columns], runs.values
    if not image.lossy:
        return np.asarray((neighbors == centers).all(axis=0))
    if image.is_color:
        neighbors, centers = get_max_channel(neighbors), get_max_channel(centers)
    return np.asarray((np.abs(neighbors.astype(int) - centers) <= _COMPRESSION_NOISE).all(axis=0))
