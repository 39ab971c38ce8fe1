"""One converted asset, with its attribution."""

from dataclasses import dataclass

from training.render.model import Array, Model


@dataclass(frozen=True)
class Asset:
    """An asset before it is stored. The attribution fields are named as in the manifest."""

    name: str
    kind: str
    content: Model | Array  # a mesh, an image, footage [T, H, W, 3] or a human motion
    origin: str
    licence: str
    author: str
    family: str | None  # near duplicates share one, and are held out together; None: never held out
