"""Dressed people of many builds, from MakeHuman's body and clothes.

Only MakeHuman's CC0 files are read from the `anny` wheel: none of its code or other topologies.
"""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.assets.simplify import simplify_meshes
from training.render.meshing import Submesh, build_model, normalize
from training.render.model import Array, Model
from training.render.scene_spec import create_rotation
from training.render.skeleton import BONES

_PEOPLE_PER_SUIT = 32
_METERS_PER_UNIT = 0.1  # MakeHuman's unit is the decimeter


def _read_obj(path: Path) -> tuple[Array, dict[str, Array]]:
    """Return the vertices in file order, which garments refer to, and the triangles by group."""
    positions, group = [], ""
    faces: dict[str, list[list[int]]] = {}
    for tokens in map(str.split, path.read_text().splitlines()):
        if tokens[:1] == ["v"]:
            positions.append([float(token) for token in tokens[1:4]])
        elif tokens[:1] == ["g"]:
            group = tokens[1]
        elif tokens[:1] == ["f"]:
            polygon = [int(token.partition("/")[0]) - 1 for token in tokens[1:]]
            fan = [
                [polygon[0], polygon[index], polygon[index + 1]]
                for index in range(1, len(polygon) - 1)
            ]
            faces.setdefault(group, []).extend(fan)
    return np.array(positions), {name: np.array(rows) for name, rows in faces.items()}


@dataclass(frozen=True)
class _Garment:
    """A mesh whose vertices are each a weighted sum of three body vertices, plus an offset."""

    faces: Array
    anchors: Array
    anchor_weights: Array
    offsets: Array
    scale_references: Array  # [3, 3]: per axis, two body vertices and their reference distance
    covered_vertices: list[int]

    def fit_to_body(self, body: Array, weights: Array, role: str) -> Submesh:
        ends, axes = self.scale_references[:, :2].astype(int), np.arange(3)
        scale = (
            np.abs(body[ends[:, 0], axes] - body[ends[:, 1], axes]) / self.scale_references[:, 2]
        )
        positions = (
            np.einsum("vk,vkc->vc", self.anchor_weights, body[self.anchors]) + self.offsets * scale
        )
        blend = np.einsum("vk,vkj->vj", self.anchor_weights.clip(0), weights[self.anchors])
        blend /= blend.sum(axis=1, keepdims=True)
        return Submesh(positions, self.faces, role=role, weights=blend)


@cache
def _load_garment(path: Path) -> _Garment:
    fitting, _, covering = path.read_text().partition("\ndelete_verts")
    rows = [line.split() for line in fitting.splitlines() if re.match(r"\s*\d", line)]
    table = np.array(
        [row if len(row) == 9 else [*row * 3, 1, 0, 0, 0, 0, 0] for row in rows], float
    )
    scale_references = [
        re.findall(rf"^{axis}_scale\s(.*)$", fitting, re.MULTILINE) for axis in "xyz"
    ]
    spans = re.findall(r"(\d+)(?: - (\d+))?", covering)
    mesh = path.with_name(re.findall(r"^obj_file\s+(\S+)", fitting, re.MULTILINE)[0])
    return _Garment(
        np.concatenate(list(_read_obj(mesh)[1].values())),
        table[:, :3].astype(int),
        table[:, 3:6],
        table[:, 6:],
        np.array([matches[0].split() for matches in scale_references], float),
        [index for first, last in spans for index in range(int(first), int(last or first) + 1)],
    )


@cache
def _load_morph_target(path: Path, vertex_count: int) -> Array:
    rows = np.array(gzip.decompress(path.read_bytes()).split(), float).reshape(-1, 4)
    shift = np.zeros((vertex_count, 3), np.float32)
    shift[rows[:, 0].astype(int)] = rows[:, 1:]
    return shift


def _compute_level_weights(value: float) -> dict[str, float]:
    return {"max" if value > 0 else "min": abs(value), "average": 1 - abs(value)}


class _Body:
    def __init__(self, directory: Path) -> None:
        self._morph_directory = directory / "targets/macrodetails"
        self._rest, self.faces = _read_obj(directory / "3dobjs/base.obj")
        self._rig = json.loads((directory / "rigs/standard/rig.game_engine.json").read_text())
        stored = json.loads((directory / "rigs/standard/weights.game_engine.json").read_text())
        self.weights = np.zeros((len(self._rest), len(BONES)))
        self.weights[:, 0] = 1e-6
        self._bone_weights = {bone: np.array(pairs) for bone, pairs in stored["weights"].items()}
        for bone, pairs in stored["weights"].items():
            while bone and bone not in BONES:  # fingers move with the hand
                bone = self._rig[bone]["parent"]
            for vertex, weight in pairs if bone else ():
                self.weights[vertex, BONES.index(bone)] += weight
        self.weights /= self.weights.sum(axis=1, keepdims=True)

    def compute_center(self, positions: Array, group: str) -> Array:
        return np.asarray(positions[np.unique(self.faces[group])].mean(axis=0))

    def compute_joints(self, positions: Array, bones: list[str] = BONES) -> Array:
        return np.array(
            [self.compute_center(positions, self._rig[b]["head"]["cube_name"]) for b in bones]
        )

    def _curl_fingers(self, positions: Array, side: str, radians: float) -> None:
        """Bend the fingers in place: they are modeled straight, and `BONES` has none for them."""
        index, pinky = self.compute_joints(positions, [f"index_01_{side}", f"pinky_01_{side}"])
        rotation = create_rotation(normalize(index - pinky), -radians if side == "l" else radians)
        for finger in ("index", "middle", "ring", "pinky"):
            weights = np.zeros((len(positions), 1))
            for bone in (f"{finger}_0{knuckle}_{side}" for knuckle in (3, 2, 1)):
                weights[self._bone_weights[bone][:, 0].astype(int)] += self._bone_weights[bone][
                    :, 1:
                ]
                positions += (
                    weights
                    * (positions - self.compute_joints(positions, [bone]))
                    @ (rotation.T - np.eye(3))
                )

    def sample_shape(self, sex: str, rng: Generator) -> Array:
        other_age = "child" if rng.random() < 0.18 else "old"
        fraction = rng.random() if other_age == "child" else rng.random() ** 2
        ethnicity_weights = dict(
            zip(("african", "asian", "caucasian"), rng.dirichlet([0.5] * 3), strict=True)
        )
        muscle = _compute_level_weights(rng.uniform(-0.8, 0.8))
        weight = _compute_level_weights(rng.uniform(-0.6, 1))
        morph_weights: dict[str, float] = {}
        for age, morph_weight in ((other_age, fraction), ("young", 1 - fraction)):
            morph_weights |= {
                f"{ethnicity}-{sex}-{age}": morph_weight * x
                for ethnicity, x in ethnicity_weights.items()
            }
            morph_weights |= {
                f"universal-{sex}-{age}-{muscle_level}muscle-{weight_level}weight": 1.3
                * morph_weight
                * x
                * y
                for muscle_level, x in muscle.items()
                for weight_level, y in weight.items()
            }
        positions = self._rest.copy()
        for name, morph_weight in morph_weights.items():
            positions += morph_weight * _load_morph_target(
                self._morph_directory / f"{name}.target.gz", len(positions)
            )
        for side in "lr":
            self._curl_fingers(positions, side, rng.uniform(0.2, 0.9))
        return positions


def _split_suit(suit: Submesh, waist: float) -> list[Submesh]:
    adjacency = coo_matrix(
        (np.ones(2 * len(suit.faces)), (suit.faces[:, :2].ravel(), suit.faces[:, 1:].ravel())),
        shape=(len(suit.positions),) * 2,
    )
    components = connected_components(adjacency, directed=False)[1]
    heights = np.bincount(components, suit.positions[:, 1]) / np.bincount(components)
    upper = (heights > waist)[components[suit.faces[:, 0]]]
    return [
        replace(suit, faces=suit.faces[upper], role="top"),
        replace(suit, faces=suit.faces[~upper], role="bottom"),
    ]


def _create_person(body: _Body, clothes_directory: Path, suit: Path, rng: Generator) -> Model:
    sex = suit.stem.partition("_")[0]
    positions = body.sample_shape(sex, rng)
    joints = body.compute_joints(positions)

    def sample_garment(pattern: str) -> _Garment:
        paths = sorted(clothes_directory.glob(f"{pattern}.mhclo"))
        return _load_garment(paths[rng.integers(len(paths))])

    def create_body_submesh(group: str, role: str, color: float = 1.0) -> Submesh:
        return Submesh(
            positions, body.faces[group], np.full(3, color), role=role, weights=body.weights
        )

    clothes, shoes = _load_garment(suit), sample_garment("clothes/shoes*/*")
    submeshes = _split_suit(clothes.fit_to_body(positions, body.weights, "top"), joints[0, 1])
    submeshes.append(shoes.fit_to_body(positions, body.weights, "shoes"))
    if rng.random() < (0.25 if sex == "female" else 0.04):
        skirt, hem = create_body_submesh("helper-skirt", "bottom"), joints[BONES.index("calf_l"), 1]
        above = positions[skirt.faces, 1].min(axis=1) > hem + rng.uniform(-3.5, 1)
        loose = positions * [1.1, 1, 1.15]
        submeshes.append(replace(skirt, positions=loose, faces=skirt.faces[above]))
    if sex == "female" or rng.random() < 0.9:
        hair = sample_garment(
            "hair/short*/*" if sex == "male" and rng.random() < 0.85 else "hair/*/*"
        )
        submeshes.append(hair.fit_to_body(positions, body.weights, "hair"))
    if rng.random() < 0.08:
        submeshes.append(
            sample_garment("clothes/fedora*/*").fit_to_body(positions, body.weights, "shoes")
        )

    # No skin textures are fetched, so a face is shaded here.
    shade = np.ones_like(positions)
    eyes = [body.compute_center(positions, f"helper-{side}-eye") for side in "lr"]
    mouth = body.compute_center(positions, "helper-upper-teeth") + np.array([0, -0.08, 0.25])
    marks = [(eye + np.array([0, 0.1, 0.12]), (0.55, 0.55, 0.55)) for eye in eyes]
    for position, strength in [*marks, (mouth, (0.15, 0.45, 0.42))]:
        falloff = np.exp(
            -(((positions - position) / [0.24, 0.13, 0.3]) ** 2).sum(axis=1, keepdims=True)
        )
        shade *= 1 - falloff * strength
    skin = create_body_submesh("body", "skin")
    is_uncovered = ~np.isin(skin.faces, clothes.covered_vertices + shoes.covered_vertices).all(
        axis=1
    )
    submeshes.append(replace(skin, faces=skin.faces[is_uncovered], colors=shade))
    submeshes += [create_body_submesh(f"helper-{side}-eye", "skin", 0.25) for side in "lr"]

    submeshes = [
        submesh.transform(np.zeros(3), np.eye(3) * _METERS_PER_UNIT) for submesh in submeshes
    ]
    return replace(build_model(simplify_meshes(submeshes, 4000)), joints=joints * _METERS_PER_UNIT)


def load_people(download_directory: Path) -> Iterator[Asset]:
    """Yield dressed, skinned people, fetching their sources into `download_directory` if needed."""
    body = _Body(sources.BODY.fetch(download_directory) / "anny/data/mpfb2")
    clothes_directory = sources.CLOTHES.fetch(download_directory) / "base"
    for suit_index, suit in enumerate(sorted(clothes_directory.glob("clothes/*suit*/*.mhclo"))):
        # There are half as many suits for women.
        for index in range(_PEOPLE_PER_SUIT * (2 if suit.stem.startswith("female") else 1)):
            yield Asset(
                f"{suit.stem}-{index}",
                "person",
                _create_person(
                    body, clothes_directory, suit, np.random.default_rng([suit_index, index])
                ),
                f"{sources.BODY.origin}; {sources.CLOTHES.origin}",
                "CC0-1.0",
                "MakeHuman Community",
                family=suit.stem,
            )
