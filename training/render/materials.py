"""Random materials, so that a few hundred models never appear in the same colors twice."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from training.render.library import Library
from training.render.model import Array, Model, Part
from training.render.scene_spec import Material, create_rotation

_SKIN_COLORS = np.array([[0.96, 0.8, 0.7], [0.85, 0.64, 0.5], [0.6, 0.42, 0.3], [0.3, 0.2, 0.15]])
_HAIR_COLORS = np.array(
    [[0.07, 0.06, 0.06], [0.13, 0.1, 0.08], [0.35, 0.22, 0.13], [0.75, 0.62, 0.42]]
)
_GRAY_AXIS = np.ones(3) / np.sqrt(3)
_TEXTURE_SIDE = 128


def _interpolate_colors(colors: Array, fraction: float) -> Array:
    return np.array([np.interp(fraction, np.linspace(0, 1, len(colors)), x) for x in colors.T])


class MaterialSampler:
    """Samples the colors and textures of one scene from `library`."""

    def __init__(self, library: Library, rng: Generator) -> None:
        self._library, self._rng = library, rng
        self._palette = [self._sample_new_color() for _ in range(3)]

    def _sample_new_color(self) -> Array:
        rng = self._rng
        hue = rng.random() if rng.random() < 0.6 else rng.choice([0.08, 0.6]) + rng.normal(0, 0.03)
        return np.array(
            colorsys.hsv_to_rgb(hue % 1, 0.9 * rng.random() ** 2, rng.uniform(0.13, 0.9))
        )

    def sample_color(self) -> Array:
        """Return RGB [3] in [0, 1], often from the scene's palette. Neighbors then share colors."""
        reuse = self._rng.random() < 0.3
        return self._palette[int(self._rng.integers(3))] if reuse else self._sample_new_color()

    def sample_tint(self, hue_std: float = 0.1) -> Array:
        """Return a color matrix [3, 3] whose hue rotation has a deviation of `hue_std` radians."""
        rng = self._rng
        saturation = rng.uniform(0.6, 1.15)
        matrix = (
            saturation * create_rotation(_GRAY_AXIS, rng.normal(0, hue_std)) + (1 - saturation) / 3
        )
        return np.asarray(matrix * rng.uniform(0.8, 1.15))

    def sample_image(self, kind: str) -> Array:
        """Return an image of `kind`, uint8 [H, W, 3].

        If the library has none, return part of a panorama, or else smooth noise.
        """
        if entry := self._library.sample_entry(kind, self._rng):
            return self._library.load_array(entry)
        if entry := self._library.sample_entry("panorama", self._rng):
            panorama = self._library.load_array(entry)
            side = len(panorama)
            if kind == "photo":
                return panorama[side // 4 : -side // 4, : side * 3 // 4]
            patch = np.roll(panorama[side * 5 // 8 : side * 7 // 8], self._rng.integers(side), 1)
            return np.pad(patch[:, : side // 4], ((0, side // 4),) * 2 + ((0, 0),), "symmetric")
        noise = self._rng.integers(256, size=(8, 16, 3), dtype=np.uint8)
        return np.asarray(cv2.resize(noise, (512, 256), interpolation=cv2.INTER_CUBIC))

    def sample_photo_patch(self, side: int = _TEXTURE_SIDE) -> Array:
        """Return a random square of a photograph or panorama, uint8 [side, side, 3]."""
        rng = self._rng
        image = self.sample_image("photo" if rng.random() < 0.5 else "panorama")
        size = int(min(image.shape[:2]) * rng.uniform(0.25, 0.7))
        y, x = rng.integers(np.array(image.shape[:2]) - size)
        return np.asarray(cv2.resize(image[y : y + size, x : x + size][::-1], (side, side)))

    def _sample_grain(self, strength: float) -> Array:
        """Return a light gray texture to multiply a color by."""
        patch = cv2.resize(self.sample_image("ground")[:256, :256], (_TEXTURE_SIDE, _TEXTURE_SIDE))[
            ..., 1
        ]
        grain = 0.85 + strength * (patch - patch.mean()) / (patch.std() + 4)
        return np.asarray((255 * grain.clip(0, 1)).astype(np.uint8)[..., None].repeat(3, axis=2))

    def _sample_pattern(self) -> Array:
        """Return a texture of stripes, checks, tiles or planks."""
        rng = self._rng
        ramp = np.arange(_TEXTURE_SIDE) * rng.choice([2, 4, 8]) % _TEXTURE_SIDE / _TEXTURE_SIDE
        rows, columns = (ramp < rng.choice([0, 0.06, 0.3, 0.5]) for _ in range(2))
        lines = (rows[:, None] / 2 + columns / 2)[..., None] * rng.choice([1, 2])
        first = self.sample_color()
        second = first * 0.6 if rng.random() < 0.6 else self.sample_color()
        colors = first + lines.clip(0, 1) * (second - first)
        return np.asarray((colors * self._sample_grain(rng.uniform(0.02, 0.1))).astype(np.uint8))

    def sample_material(self, object_size: float, solid_probability: float = 0.4) -> Material:
        """Return a material for an object of `object_size` meters.

        It is a solid color with probability `solid_probability`.
        """
        rng = self._rng
        gloss, repeat = rng.random() ** 2, rng.uniform(0.6, 2) / object_size
        if rng.random() < solid_probability:
            grain = self._sample_grain(rng.uniform(0.01, 0.1))
            return Material(grain, np.diag(self.sample_color() * 1.15), repeat, gloss)
        choice = rng.random()
        if choice < 0.25:
            return Material(self._sample_pattern(), np.eye(3), repeat * 1.5, gloss)
        if choice < 0.45:
            return Material(self._sample_wood(), self.sample_tint(), repeat, gloss)
        texture = (
            self.sample_photo_patch() if choice < 0.75 else self.sample_image("ground")[::2, ::2]
        )
        return Material(texture, self.sample_tint(1.0 if choice < 0.75 else 0.1), repeat, gloss)

    def _sample_wood(self) -> Array:
        """Return the texture of a random table."""
        entry = self._library.sample_entry("table", self._rng)
        for part in self._library.load_model(entry).parts if entry else ():
            if part.texture is not None:
                return part.texture[..., :3]
        return self._sample_pattern()

    def sample_floor_material(self, distance: float, indoors: bool) -> Material:
        """Return a material for a floor, `indoors` or not, seen from `distance` meters."""
        rng = self._rng
        repeat, choice = rng.uniform(1, 4) / distance, rng.random()
        if choice < (0.3 if indoors else 0.1):
            return self.sample_material(distance / 3, solid_probability=0.7)
        if indoors and choice < 0.75:
            return Material(self._sample_wood(), self.sample_tint() * 0.9, 2 * repeat, 0.1)
        gray = rng.uniform(0.6, 1) * (rng.random() < 0.35)  # asphalt, concrete, carpet
        tint = (self.sample_tint() * (1 - gray) + gray / 3) * rng.uniform(0.65, 1)
        return Material(self.sample_image("ground"), tint, repeat)

    def _sample_part_material(self, part: Part, model: Model, kind: str) -> Material:
        rng = self._rng
        if part.role == "skin":
            return Material(
                tint=np.diag(_interpolate_colors(_SKIN_COLORS, rng.random() ** 1.5)), gloss=0.15
            )
        if part.role == "hair":
            grain, color = self._sample_grain(0.12), _interpolate_colors(_HAIR_COLORS, rng.random())
            return Material(grain, np.diag(color), 5, 0.15)
        if part.role == "shoes":
            return Material(tint=np.diag(self.sample_color() * rng.choice([0.3, 1])), gloss=0.2)
        if part.role in ("top", "bottom"):
            material = self.sample_material(
                0.7, solid_probability=0.6 if part.role == "top" else 0.9
            )
            brightness = 0.55 if part.role == "bottom" and rng.random() < 0.6 else 1
            return Material(material.texture, material.tint * brightness, material.repeat)
        is_natural = kind in ("animal", "tree", "bush", "plant", "figure")
        tint = self.sample_tint(0.08 if is_natural or rng.random() < 0.5 else 2.0)
        gloss = 0.05 if is_natural else 1.0 if kind == "vehicle" else rng.random() ** 2
        if part.texture is not None:
            return Material(part.texture, tint, gloss=gloss)
        if not is_natural and kind != "vehicle" and rng.random() < 0.35:
            return self.sample_material(float(model.size.max()))
        grain = self._sample_grain(rng.uniform(0.01, 0.08))
        return Material(grain, tint * 1.1, 1 / float(model.size.max()), gloss)

    def sample_model_materials(self, model: Model, kind: str) -> list[Material]:
        """Return one material for each part of `model`, an asset of `kind`."""
        return [self._sample_part_material(part, model, kind) for part in model.parts]
