"""Rigid models: Sweet Home 3D's furniture libraries and the YCB scans."""

import re
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import trimesh

from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.assets.simplify import convert_texture, count_triangles, simplify_meshes
from training.render.meshing import Submesh, build_model, compute_bounds, place_on_ground
from training.render.model import Array

_LICENSES = {
    "BlendSwap-CC-0": "CC0-1.0",
    "BlendSwap-CC-BY": "CC-BY-3.0",
    "KatorLegaz": "CC-BY-3.0-US",
    "Reallusion": "CC-BY-3.0-US",
    "Scopia": "CC-BY-3.0",
}
_EXCLUDED_NAMES = (
    r"switch|plug|socket|arrow|parking|crossing|swimming|rails|bill |sidewalk|stair|escal"
)
_PLANTS = r"tree$|pine|bush|hedge|maple|beech|poplar|cypress|acacia|bamboo|ficus|blossom|plant$"
_MAX_TRIANGLES = 9000
_QUARTER_TURN = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
_Z_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])


def _read_obj(path: Path, texture_side: int) -> list[Submesh]:
    submeshes, textures = [], dict[bytes, Array]()
    for mesh in trimesh.load_scene(path, process=False).geometry.values():
        if not isinstance(mesh, trimesh.Trimesh) or not len(mesh.faces):
            continue
        positions, faces = np.array(mesh.vertices), np.array(mesh.faces)
        material = getattr(mesh.visual, "material", None)
        uv, image = getattr(mesh.visual, "uv", None), getattr(material, "image", None)
        if uv is not None and image is not None and min(image.size) > 2:
            texture = convert_texture(image, texture_side)
            texture = textures.setdefault(texture.tobytes(), texture)
            submeshes.append(Submesh(positions, faces, uv=uv, texture=texture, role="textured"))
        else:
            color = np.asarray(getattr(material, "diffuse", (200, 200, 200)))[:3] / 255
            submeshes.append(Submesh(positions, faces, color))
    return submeshes


def _read_catalog(directory: Path) -> list[dict[str, str]]:
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    text = (directory / "PluginFurnitureCatalog.properties").read_text("latin-1")
    for key, entry_index, value in re.findall(r"^(\w+)#(\d+)=(.*)$", text, re.MULTILINE):
        entries[entry_index][key] = value.strip()
    return list(entries.values())


def _classify_furniture(name: str, category: str, size: Array) -> str:
    if category == "Characters":
        return "figure" if re.search("male|boy|girl", name) else "animal"
    if category == "Vehicles":
        if re.search("bicycle|bike|scooter|yamaha", name):
            return "cycle"
        return "vehicle" if size.max() > 2.2 else "outdoor"
    if size.max() < 0.55:
        return "item"
    if re.search(_PLANTS, name):
        return "tree" if size[1] > 2.5 else "plant"
    if re.search(r"^(oak |cafe |plastic |teck |folding |rattan |modern )?(arm)?chair", name):
        return "chair"
    if re.search(r"table$|desk$", name) and 0.6 < size[1] < 0.85 and size[0] > 0.6:
        return "table"
    return "outdoor" if category == "Exterior" or size[1] > 2.6 else "furniture"


def _orient_cycle(cycle: list[Submesh]) -> list[Submesh]:
    """Rotate `cycle` so that its highest point, the handlebar, is toward +z."""
    points = np.concatenate([submesh.positions[submesh.faces.ravel()] for submesh in cycle])
    sign = np.sign(points[points[:, 1].argmax(), 2]) or 1
    return [submesh.transform(np.zeros(3), np.diag([sign, 1, sign])) for submesh in cycle]


def load_furniture(download_directory: Path) -> Iterator[Asset]:
    """Yield the Sweet Home 3D models, fetching them into `download_directory` if needed."""
    for library in sorted(sources.FURNITURE.fetch(download_directory).rglob("*.sh3f")):
        with tempfile.TemporaryDirectory() as directory, zipfile.ZipFile(library) as archive:
            archive.extractall(directory)
            for entry in _read_catalog(Path(directory)):
                yield from _convert_furniture(entry, Path(directory), library.stem)


def _convert_furniture(entry: dict[str, str], directory: Path, library: str) -> Iterator[Asset]:
    name = entry["name"].lower()
    size = np.array([float(entry[side]) for side in ("width", "height", "depth")]) / 100
    is_flat = size[1] < 0.03 * size.max() and size.max() > 0.55
    if entry.get("doorOrWindow") == "true" or re.search(_EXCLUDED_NAMES, name) or is_flat:
        return
    kind = _classify_furniture(name, entry["category"], size)
    rotation = np.array(entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split(), float).reshape(
        3, 3
    )
    submeshes = _read_obj(directory / entry["model"].lstrip("/"), 256)
    submeshes = [submesh.transform(np.zeros(3), rotation) for submesh in submeshes]
    low, high = compute_bounds(submeshes)
    fit = np.diag(size / np.maximum(high - low, 1e-9))
    if kind in ("vehicle", "cycle", "animal") and size[0] > size[2]:
        fit = _QUARTER_TURN @ fit
    max_triangles = (
        1200 if kind == "item" else 4000 if kind in ("vehicle", "cycle", "figure") else 2000
    )
    submeshes = simplify_meshes(
        [submesh.transform(np.zeros(3), fit) for submesh in submeshes], max_triangles
    )
    if 0 < count_triangles(submeshes) <= _MAX_TRIANGLES:
        submeshes = place_on_ground(submeshes)
        yield Asset(
            f"{library}-{entry['id'].partition('#')[2]}",
            kind,
            build_model(_orient_cycle(submeshes) if kind == "cycle" else submeshes),
            sources.FURNITURE.origin,
            _LICENSES[library],
            entry["creator"],
            family=str(np.sort(size).round(2)),  # one shape has several color variants
        )


def load_scans(download_directory: Path) -> Iterator[Asset]:
    """Yield the YCB scans, fetching them into `download_directory` if needed."""
    for path in sorted(sources.SCANS.fetch(download_directory).rglob("textured.obj")):
        submeshes = [submesh.transform(np.zeros(3), _Z_UP) for submesh in _read_obj(path, 512)]
        yield Asset(
            path.parent.name,
            "scan",
            build_model(place_on_ground(simplify_meshes(submeshes, 900))),
            sources.SCANS.origin,
            "CC-BY-4.0",
            "Calli, Walsman, Singh, Srinivasa, Abbeel and Dollar (YCB Object and Model Set)",
            family=re.sub("^[a-z]_", "", path.parent.name),
        )
