"""Contact sheets, for visual inspection of scenes."""

from collections.abc import Iterable

import cv2
import numpy as np
from PIL import Image, ImageOps

from training.render.model import Array
from training.render.scene import Scene

_COLORS = [(255, 60, 60), (60, 255, 60), (255, 230, 0), (0, 220, 255), (255, 80, 255)]


def _draw_outlines(scene: Scene, frame: int) -> Array:
    image = scene.frames[frame].copy()
    for index, target in enumerate(scene.targets):
        amodal = scene.complete(target)[scene.window][frame]
        hidden, color = amodal & (scene.ids[frame] != target.id), _COLORS[index % len(_COLORS)]
        image[hidden] = 0.55 * image[hidden] + 0.45 * np.array(color)
        outlines = cv2.findContours(amodal.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(image, outlines[0], -1, color)
    return np.asarray(image)


def draw_contact_sheet(scenes: Iterable[Scene], columns: int, width: int = 384) -> Image.Image:
    """Draw each scene's middle frame beside its amodal outlines, with hidden parts tinted.

    The sheet has `columns` scenes per row, and each tile is `width` pixels wide.
    """
    tiles, height = [], width * 5 // 8
    for scene in scenes:
        middle = len(scene.frames) // 2
        for image in (scene.frames[middle], _draw_outlines(scene, middle)):
            tiles.append(ImageOps.pad(Image.fromarray(image), (width, height), color="white"))
    tiles_per_row = 2 * columns
    sheet = Image.new(
        "RGB", (tiles_per_row * width, -(-len(tiles) // tiles_per_row) * height), "white"
    )
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % tiles_per_row * width, index // tiles_per_row * height))
    return sheet
