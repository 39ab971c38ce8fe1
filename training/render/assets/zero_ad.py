"""Animated animals, plants, props and ground textures from the game 0 A.D."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.random import Generator
from PIL import Image

from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.assets.simplify import convert_texture, count_triangles, simplify_meshes
from training.render.assets.zero_ad_files import NO_BONE, Mesh, read_animation, read_mesh
from training.render.meshing import Submesh, build_model, compute_bounds, place_on_ground
from training.render.model import MOTION_FPS, Array, Model

_METERS_PER_UNIT = 0.42  # the game's people are about four units tall
_ANIMALS = r"fauna/(?!.*(circle|dragon|fish|tuna|whale|flaming|shark|hawk|crow|seagull)).*"
_PLANTS = r"(flora/trees/(?!.*(top|leaves|branches|needles|test|biome))|props/flora/(bush|fern)).*"
_PROPS = (
    r"props/special/eyecandy/(amphorae|anvil|barrel_a|basket_.*|bench_1|block_.*|box|crate_a|"
    r"column_doric.*|fence_.*|food_sack|handcart_1|hay_.*|sack_1.*|vase.*|well_1_.|wood_pile)"
)
_NOT_GROUND = r"_(norm|spec)|[Tt]est|[Ll]ava|water|ocean|ness\.|/(blue|red|purple|yellow|brown)\."
_CYCLE_SECONDS = {"walk": 1.3, "run": 0.65}


@dataclass
class _ActorDefinition:
    """The game's definition of an object, with one variant selected from each group."""

    mesh: str = ""
    texture: str = ""
    has_alpha: bool = False
    props: dict[str, list[str]] = field(default_factory=dict)
    animations: dict[str, str] = field(default_factory=dict)  # file -> action name


class _GameArchive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.names = {name.partition(".cached.")[0]: name for name in sorted(archive.namelist())}
        self.names |= {name: name for name in archive.namelist() if name.endswith(".xml")}

    def read(self, name: str) -> bytes:
        return self._archive.read(self.names[f"art/{name}"])

    def read_texture(self, name: str) -> Image.Image:
        return Image.open(io.BytesIO(self.read(f"textures/{name}")))

    def _apply_variant(
        self, actor: _ActorDefinition, variant: ElementTree.Element, is_selected: bool
    ) -> None:
        if name := variant.get("file"):
            self._apply_variant(
                actor, ElementTree.fromstring(self.read(f"variants/{name}")), is_selected
            )
        for animation in variant.iterfind("animations/animation[@file]"):
            actor.animations[animation.attrib["file"]] = animation.get("name", "").lower()
        if not is_selected:
            return
        actor.mesh = variant.findtext("mesh") or actor.mesh
        for texture in variant.iterfind("textures/texture[@name='baseTex']"):
            actor.texture = texture.attrib["file"]
        props: dict[str, list[str]] = {}
        for prop in variant.iterfind("props/prop"):
            props.setdefault(prop.attrib["attachpoint"], []).append(prop.get("actor", ""))
        actor.props |= props

    def read_actor(self, name: str, rng: Generator) -> _ActorDefinition:
        root = ElementTree.fromstring(self.read(f"actors/{name}"))
        material = root.findtext(".//material") or ""
        actor = _ActorDefinition(has_alpha="trans" in material and "no_trans" not in material)
        for group in root.iter("group"):
            variants = group.findall("variant")
            candidates = [x for x in variants if float(x.get("frequency", 0)) > 0] or variants[:1]
            selected = candidates[rng.integers(len(candidates))] if candidates else None
            for variant in variants:
                self._apply_variant(actor, variant, variant is selected)
        return actor

    def load_submeshes(
        self, actor: _ActorDefinition, rng: Generator, side: int
    ) -> tuple[Mesh, list[Submesh]]:
        mesh = read_mesh(self.read(f"meshes/{actor.mesh}"))
        texture = convert_texture(
            self.read_texture(f"skins/{actor.texture}"), side, actor.has_alpha
        )
        submeshes = [
            Submesh(
                mesh.positions, mesh.faces, np.ones(3), mesh.uv, texture, "textured", mesh.weights
            )
        ]
        for socket, names in actor.props.items():
            for name in filter(None, names if socket in mesh.sockets else ()):
                prop = self.read_actor(name, rng)
                if prop.mesh and prop.texture:
                    attached = self.load_submeshes(prop, rng, 256)[1]
                    submeshes += [_attach_prop(submesh, mesh, socket) for submesh in attached]
        return mesh, submeshes


def _attach_prop(submesh: Submesh, parent: Mesh, socket: str) -> Submesh:
    bone, matrix = parent.sockets[socket]
    assert submesh.weights is not None
    if socket == "root" and submesh.weights.shape[1] == parent.weights.shape[1] > 1:
        return submesh  # skinned to the parent's skeleton, such as a mane
    if bone != NO_BONE:
        matrix = parent.rest[bone] @ matrix
    weights = np.zeros((len(submesh.positions), parent.weights.shape[1]))
    weights[:, min(bone, len(parent.rest))] = 1
    return replace(submesh.transform(matrix[:3, 3], matrix[:3, :3]), weights=weights)


def _convert_animal(game: _GameArchive, actor: _ActorDefinition, rng: Generator) -> Model | None:
    mesh, submeshes = game.load_submeshes(actor, rng, 512)
    # The game's animals face -z.
    scale = np.diag([-_METERS_PER_UNIT, _METERS_PER_UNIT, -_METERS_PER_UNIT, 1])
    model = build_model(
        simplify_meshes([x.transform(np.zeros(3), scale[:3, :3]) for x in submeshes], 2500)
    )
    assert model.weights is not None
    used, motions = model.weights.any(axis=0), dict[str, Array]()
    for file, action in actor.animations.items():
        if action not in ("walk", "run", "idle", "feeding", "attack_melee") or len(motions) >= 10:
            continue
        bones = read_animation(game.read(f"animation/{file}"))
        if bones.shape[1] == len(mesh.rest) > 0:
            identity = np.tile(np.eye(4), (len(bones), 1, 1, 1))
            matrices = np.concatenate([bones @ np.linalg.inv(mesh.rest), identity], axis=1)[:, used]
            seconds = _CYCLE_SECONDS.get(action, min(max(len(bones) / MOTION_FPS, 2.5), 8))
            frame_positions = np.linspace(
                0, len(bones) - 1, round(seconds * MOTION_FPS), endpoint=False
            )
            fraction = (frame_positions % 1)[:, None, None, None]
            matrices = (1 - fraction) * matrices[frame_positions.astype(int)] + fraction * matrices[
                np.ceil(frame_positions).astype(int)
            ]
            matrices = scale @ matrices @ np.linalg.inv(scale)
            motions[f"{action}-{len(motions)}"] = matrices[..., :3, :].astype(np.float32)
    return replace(model, weights=model.weights[:, used], motions=motions) if motions else None


def _convert_static_model(
    game: _GameArchive, actor: _ActorDefinition, rng: Generator, is_plant: bool
) -> Model | None:
    submeshes = [
        replace(submesh.transform(np.zeros(3), np.eye(3) * _METERS_PER_UNIT), weights=None)
        for submesh in game.load_submeshes(actor, rng, 256)[1]
    ]
    if count_triangles(submeshes) > 4000 or compute_bounds(submeshes)[1][1] < 0.15:
        return None
    # Roots belong under the ground.
    return build_model(submeshes if is_plant else place_on_ground(submeshes))


def load_art(download_directory: Path) -> Iterator[Asset]:
    """Yield the game's models and ground textures, fetching into `download_directory` if needed."""

    def create_asset(name: str, kind: str, content: Model | Array, family: str) -> Asset:
        author = "Wildfire Games, wildfiregames.com"
        return Asset(name, kind, content, sources.ZERO_AD.origin, "CC-BY-SA-3.0", author, family)

    rng = np.random.default_rng(0)
    with zipfile.ZipFile(
        next(sources.ZERO_AD.fetch(download_directory).rglob("public.zip"))
    ) as archive:
        game = _GameArchive(archive)
        for path in game.names:
            name = path.removeprefix("art/actors/")
            stem = Path(name).stem
            if re.match(r"art/textures/terrain/types/.*\.(png|dds)$", path):
                if not re.search(_NOT_GROUND, path):
                    image = game.read_texture(path.removeprefix("art/textures/"))
                    name = f"{Path(path).parent.name}-{stem}"
                    family = "".join(re.split("[_ ]", stem)[:2])
                    yield create_asset(name, "ground", convert_texture(image, 512, False), family)
            elif re.fullmatch(rf"({_ANIMALS}|{_PLANTS}|{_PROPS})\.xml", name):
                actor = game.read_actor(name, rng)
                if not (actor.mesh and actor.texture):
                    continue
                if name.startswith("fauna"):
                    kind, model = "animal", _convert_animal(game, actor, rng)
                else:
                    model = _convert_static_model(game, actor, rng, is_plant="flora" in name)
                    is_tall = model and model.size[1] > 2.5
                    kind = "outdoor" if "flora" not in name else "tree" if is_tall else "bush"
                if model:
                    name_parts = re.split(
                        r"[_\d]", Path(actor.mesh).stem if kind == "animal" else stem
                    )
                    yield create_asset(name[:-4].replace("/", "-"), kind, model, name_parts[0])
