"""The scene renderer, on synthetic assets."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from runtime.errors import InputError
from runtime.evaluation.scenes import find_scenes, read_scene
from runtime.model.catalog import find_bundle
from runtime.model.config import PUBLISHED_SIZES
from tests.support import ROOT
from tests.support.polling import wait_until
from training.light.data_loader import ExampleDataset
from training.light.sources import find_sources
from training.material import Clip
from training.offline import pack as offline_pack
from training.offline.train import build_arguments
from training.render import camera_effects, shapes, skeleton
from training.render.assets.asset import Asset
from training.render.assets.collect import collect_assets
from training.render.clip_sampling import extract_object
from training.render.contact_sheet import draw_contact_sheet
from training.render.export import export_scenes
from training.render.floor_layout import has_collision
from training.render.library import Library
from training.render.meshing import build_model
from training.render.object_factory import ObjectFactory
from training.render.packing import pack_assets, unpack_assets
from training.render.rasterizer import Rasterizer
from training.render.scene import RunLengthArray, Scene, scene_paths
from training.render.scene_generator import LAYOUTS, compose_scene, render_scene, render_spec
from training.render.scene_spec import (
    FRAME_COUNT,
    UP,
    Actor,
    Camera,
    Light,
    Material,
    SceneSpec,
    create_rotation,
    create_transforms,
    create_view,
)
from training.render.scene_writer import render_scenes
from training.render.summary import summarize_scenes
from training.render.tracker import add_mask_noise, tracked

TIMES = np.arange(FRAME_COUNT) / 12
LIGHT = Light(UP, np.ones(3), np.ones(3), np.ones(3), np.zeros(3), 3.0)
FAST_LAYOUTS = {"pasted": LAYOUTS["pasted"]}


def create_stick_figure():
    trunk = [[0, y, 0] for y in (0.95, 1.05, 1.2, 1.35, 1.5, 1.6)]
    arm = np.array([[0.05, 1.45, 0], [0.2, 1.45, 0], [0.4, 1.25, 0], [0.6, 1.05, 0]])
    leg = np.array([[0.1, 0.9, 0], [0.12, 0.5, 0], [0.14, 0.1, 0], [0.14, 0, 0.1]])
    joints = np.vstack([trunk, arm, arm * [-1, 1, 1], leg, leg * [-1, 1, 1]])
    submeshes = [
        replace(
            shapes.create_box(0.2, 0.3, 0.2, *joint), role="skin", weights=np.eye(22)[[bone] * 8]
        )
        for bone, joint in enumerate(joints)
    ]
    return replace(build_model(submeshes), joints=joints)


def generate_assets(_downloads):
    rng = np.random.default_rng(0)
    motion = np.zeros((10, 22, 3, 4), np.float32)
    motion[..., :3] = create_rotation(np.array([1.0, 0, 0]), np.linspace(0, 0.1, 10))[:, None]
    for kind in ("walking", "running", "sitting", "standing", "action"):
        yield Asset(kind, kind, motion, "here", "CC0-1.0", "us", None)
    for index in range(3):
        cutout = rng.integers(256, size=(40, 40, 4), dtype=np.uint8)
        cutout[..., 3] = 255 * (np.hypot(*np.ogrid[-20:20, -20:20]) // 6 == 2)
        trot = np.tile(np.eye(4)[:3], (4, 1, 1, 1))
        trot[:, 0, 1, 3] = [0, 0.1, 0.2, 0.1]
        animal = build_model([replace(shapes.create_box(0.4, 0.8, 1.2), weights=np.ones((8, 1)))])
        for kind, content in {
            "person": create_stick_figure(),
            "animal": replace(animal, motions={"walk-0": trot}),
            "item": shapes.create_random_primitive(rng),
            "cutout": cutout,
            "footage": rng.integers(256, size=(30, 36, 64, 3), dtype=np.uint8),
        }.items():
            license_name = "GPL-2" if kind == "cutout" else "CC-BY-4.0"
            yield Asset(
                f"{kind}{index}", kind, content, "here", license_name, "us", f"{kind}{index}"
            )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("assets")
    collect_assets(directory, {"made": generate_assets})
    return Library(directory)


@pytest.fixture(scope="module")
def rasterizer():
    return Rasterizer()


@pytest.fixture(scope="module")
def scenes(library, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    list(render_scenes(directory, library, 3, layouts=FAST_LAYOUTS))
    return directory


def cast_rays(actor, camera, frame):
    """Return the depth of `actor` at each canvas pixel, by ray-triangle intersection."""
    rows, columns = np.indices((camera.height * 3 // 2, camera.width * 3 // 2)) + 0.5
    focal, view = camera.focal_length[frame], camera.view[frame]
    rays = np.stack(
        [columns - 0.75 * camera.width, 0.75 * camera.height - rows, np.full_like(rows, -focal)], -1
    )
    points = actor.get_positions(frame) @ view[:3, :3].T + view[:3, 3]
    depth = np.full(rows.shape, np.inf)
    for part, material in zip(actor.model.parts, actor.materials, strict=True):
        for face in part.faces:
            if abs(np.linalg.det(points[face])) < 1e-12:
                continue
            barycentric = rays @ np.linalg.inv(points[face])
            hit, total = (barycentric >= 0).all(axis=-1), barycentric.sum(axis=-1, keepdims=True)
            if material.texture is not None:
                u, v = np.moveaxis(barycentric / total @ actor.model.vertices[face, 6:8], -1, 0)
                side = len(material.texture)
                hit &= (
                    material.texture[
                        (v * side).astype(int) % side, (u * side).astype(int) % side, 3
                    ]
                    > 0
                )
            depth[hit] = np.minimum(depth, focal / total[..., 0])[hit]
    return depth


def test_masks_agree_with_ray_casting(rasterizer):
    slide = np.outer(np.linspace(-1, 1, FRAME_COUNT), [1.8, 0, 0])
    perforated_texture = np.full((64, 64, 4), 255, np.uint8)
    perforated_texture[16:40, 8:48, 3] = 0
    table = shapes.create_table(np.random.default_rng(0))
    growing_vertices = (
        table.vertices[:, :6] * np.linspace(0.8, 1.3, FRAME_COUNT, dtype="f4")[:, None, None]
    )
    block = build_model([shapes.create_box(0.9, 1.2, 0.5)])
    actors = [
        # Through the table.
        Actor("", "", block, [Material()], create_transforms(slide, create_rotation(UP, TIMES))),
        Actor("", "", table, [Material()], posed_vertices=growing_vertices),
        Actor(
            "",
            "",
            build_model([shapes.create_billboard()]),
            [Material(perforated_texture)],
            create_transforms(np.array([-0.3, 0, 1])),
        ),
    ]
    view = create_view(np.array([0.3, 1.5, 4]) + slide / 4, UP / 2)
    camera = Camera(64, 96, view, np.linspace(110, 130, FRAME_COUNT), 0.1)
    scene = render_spec(
        rasterizer, SceneSpec("", actors, [], camera, LIGHT), TIMES, np.random.default_rng(0)
    )

    assert [target.id for target in scene.targets] == [1, 2, 3]
    for frame in (0, 11, 23):
        depths = np.stack([cast_rays(actor, camera, frame) for actor in actors])
        nearest = np.where(np.isfinite(depths).any(axis=0), depths.argmin(axis=0) + 1, 0)
        # A pixel's center may be within OpenGL's sub-pixel rounding of an edge.
        assert (scene.ids[frame] != nearest[16:80, 24:120]).sum() <= 3
        for target, depth in zip(scene.targets, depths, strict=True):
            assert (scene.complete(target)[frame] != np.isfinite(depth)).sum() <= 3
    block_mask = scene.complete(scene.targets[0])
    assert block_mask[0].sum() > block_mask[scene.window][0].sum() + 100
    assert set(scene.ids[11][scene.occluders(scene.targets[0])[11]]) == {2, 3}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_consistent_targets(rasterizer, library, layout):
    scene = render_scene(rasterizer, library, 0, 1, {layout: 1})
    assert scene.layout == layout
    assert scene.frames.shape == (*scene.ids.shape, 3)
    assert len(scene.frames) == FRAME_COUNT
    assert scene.ids.max() <= len(scene.kinds)
    for target in scene.targets:
        visible, amodal = scene.visible(target), scene.complete(target)
        inside = amodal[scene.window]
        assert not (visible & ~inside).any()
        assert (inside & (scene.ids == 0)).sum() <= 0.01 * inside.sum()  # the floor hides nothing
        assert np.count_nonzero(visible, axis=(1, 2)).tolist() == target.visible_area
        assert np.count_nonzero(inside, axis=(1, 2)).tolist() == target.inside_area
        assert np.count_nonzero(amodal, axis=(1, 2)).tolist() == target.complete_area


@pytest.mark.parametrize("layout", ["crowd", "heap", "pasted"])
def test_selected_frames_match_full_render(rasterizer, library, layout):
    clips = [create_sliding_square_clip()] * (layout == "pasted")
    spec = compose_scene(layout, ObjectFactory(library, TIMES, np.random.default_rng(0), clips))
    with rasterizer.load(spec) as loaded:
        images, amodal_masks = loaded.render_images(), loaded.render_amodal_masks([1])
    assert (images[9] != images[0]).any()
    with rasterizer.load(spec.select_frames(np.s_[9:11])) as loaded:
        np.testing.assert_array_equal(loaded.render_images(), images[9:11])
        np.testing.assert_array_equal(loaded.render_amodal_masks([1]), amodal_masks[9:11])


def test_composed_scenes_are_finite_and_varied(library):
    kinds = set()
    for seed in range(42):
        factory = ObjectFactory(library, TIMES, np.random.default_rng(seed))
        spec = compose_scene(list(LAYOUTS)[seed % len(LAYOUTS)], factory)
        assert np.isfinite(spec.camera.view).all()
        assert all(np.isfinite(actor.get_positions(FRAME_COUNT - 1)).all() for actor in spec.actors)
        kinds |= {actor.kind for actor in spec.actors}
    assert kinds >= {"person", "animal", "cutout", "item", "fence", "pole", "table", "wall"}


def test_scene_depends_only_on_seed_index_and_split(rasterizer, library, scenes, tmp_path):
    def render_bytes(seed, scene_index, source=library):
        render_scene(rasterizer, source, seed, scene_index, FAST_LAYOUTS).save(
            tmp_path / "scene.zip"
        )
        return (tmp_path / "scene.zip").read_bytes()

    stored = [path.read_bytes() for path in scene_paths(scenes)]
    assert render_bytes(0, 2) == stored[2]
    assert (
        len(
            {
                *stored,
                render_bytes(1, 2),
                render_bytes(0, 2, Library(library.directory, "held-out")),
            }
        )
        == 5
    )


def test_killed_run_resumes_to_identical_files(library, scenes, tmp_path):
    command = ["-m", "training.render", "render", library.directory, tmp_path, "--layout", "pasted"]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(tmp_path.glob("000/*.zip")), 120)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    finished_paths = scene_paths(tmp_path)
    (tmp_path / "000/.000002.zip.partial").write_bytes(b"torn")

    added = list(render_scenes(tmp_path, library, 3, layouts=FAST_LAYOUTS))
    assert not set(added) & set(finished_paths)
    for actual, expected in zip(scene_paths(tmp_path)[:3], scene_paths(scenes), strict=True):
        assert actual.read_bytes() == expected.read_bytes()


def test_invalid_input_raises_input_error(library, scenes, tmp_path):
    with pytest.raises(InputError, match="other settings"):
        next(render_scenes(scenes, library, 4, seed=1, layouts=FAST_LAYOUTS))
    with pytest.raises(InputError, match=r"layout must be one of .*, got 'moon'"):
        next(render_scenes(tmp_path, library, 1, layouts={"moon": 1}))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="contains other files"):
        next(render_scenes(tmp_path, library, 1))
    with pytest.raises(InputError, match="cannot read the scene"):
        Scene.load(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="fetch the assets"):
        Library(tmp_path)


def test_splits_share_only_motions(library):
    held_out = Library(library.directory, "held-out")
    assert {x.kind for x in held_out.entries} == {x.kind for x in library.entries}
    shared = set(held_out.entries) & set(library.entries)
    assert {x.kind for x in shared} == {"walking", "running", "sitting", "standing", "action"}


def test_permissive_excludes_copyleft(library):
    permissive_entries = Library(library.directory, permissive=True).entries
    assert {x.licence for x in set(library.entries) - set(permissive_entries)} == {"GPL-2"}
    assert "GPL-2" not in {x.licence for x in permissive_entries}


def create_sliding_square_clip():
    masks = np.zeros((30, 90, 160), np.uint8)
    for frame, mask in enumerate(masks):
        mask[30:60, 50 + frame : 80 + frame] = 1
    return Clip("square", 255 * masks[..., None].repeat(3, axis=3), masks)


def test_clip_object_mask_matches_its_pixels(rasterizer, library):
    spec = compose_scene(
        "pasted",
        ObjectFactory(library, TIMES, np.random.default_rng(0), [create_sliding_square_clip()]),
    )
    with rasterizer.load(replace(spec, actors=spec.actors[:1])) as loaded:
        amodal = loaded.render_amodal_masks([1]) > 0
    with rasterizer.load(replace(spec, actors=[])) as loaded:
        gray = loaded.render_images()[..., :3].mean(axis=-1)
    height, width = gray.shape[1:]
    inside = amodal[:, height // 4 : height * 5 // 4, width // 4 : width * 5 // 4]
    bright = gray > gray.max() / 2
    assert (inside & bright).sum() > 0.97 * (inside | bright).sum() > 0


def test_extract_object_keeps_every_pixel():
    masks = np.zeros((FRAME_COUNT, 90, 160), np.uint8)
    for frame, mask in enumerate(masks):
        mask[3 + frame % 5 : 30 + frame, 5 * frame + 2 : 5 * frame + 30] = 1
    frames = np.random.default_rng(0).integers(256, size=(*masks.shape, 3), dtype=np.uint8)
    images = extract_object(Clip("box", frames, masks), np.arange(FRAME_COUNT))
    assert images.shape[2] <= 34
    np.testing.assert_array_equal(images[images[..., 3] > 0][:, :3], frames[masks > 0])


def test_packed_assets_render_nearly_identical_masks(rasterizer, library, tmp_path):
    pack_assets(library, tmp_path / "small.tar.xz")
    unpack_assets(tmp_path / "small.tar.xz", tmp_path / "assets")
    copy = Library(tmp_path / "assets")
    assert copy.entries == library.entries
    for name in ("walking_person", "animal", "cutout", "item"):
        amodal_masks = []
        for assets in (library, copy):
            group = ObjectFactory(assets, TIMES, np.random.default_rng(0)).sample_group({name: 1})
            view = create_view(group.size.max() * np.array([1.0, 1, 2]), UP * group.size / 2)
            camera = Camera(120, 160, view, np.full(FRAME_COUNT, 200.0), 0.01)
            with rasterizer.load(SceneSpec("", group.actors, [], camera, LIGHT)) as loaded:
                amodal_masks.append(loaded.render_amodal_masks([1]) > 0)
        assert (
            (amodal_masks[0] & amodal_masks[1]).sum()
            > 0.97 * (amodal_masks[0] | amodal_masks[1]).sum()
            > 0
        ), name
    footage = next(x for x in copy.entries if x.kind == "footage")
    assert copy.load_array(footage).shape == library.load_array(footage).shape
    with pytest.raises(InputError, match="cannot read the packed"):
        unpack_assets(library.directory / "manifest.json", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_offline_recipe_excludes_restricted_data_from_edge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("assets", "photos", "clips"):
        (tmp_path / name).mkdir()
    edge, base = (build_arguments(model, 640) for model in ("edge", "base"))
    assert [x for x in edge if not x.startswith("--")] == ["runs/edge", "assets"]
    assert base[:4] == ["runs/base", "assets", "clips", "photos"] and "--minutes=10.0" in base


@pytest.mark.slow
def test_packed_parts_train_both_models_offline(library, tmp_path, monkeypatch):
    monkeypatch.setattr(offline_pack, "download_packages", lambda *_: None)
    offline_pack.main(parts := tmp_path / "parts", library.directory)
    assert max(path.stat().st_size for path in parts.iterdir()) == 50_000_000
    offline = {
        "PYTHON": sys.executable,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
    }
    command = "bash", parts / "run.sh", "30", "--tubelets-a-step=1", "--steps=1", "--workers=0"
    subprocess.run(command, env=os.environ | offline, check=True)
    for model, expected in {"edge": (192, "MIT"), "base": (256, "CC-BY-NC-4.0")}.items():
        bundle = find_bundle(parts / "work/runs" / model / "model")
        assert (bundle.config.crop_size, bundle.licence) == expected


def test_training_renders_new_scenes_from_asset_directory(library, scenes, tmp_path):
    rendered, stored = (
        dict(islice(source.iter_scenes(Counter(), np.s_[:], np.random.default_rng(0)), 4))
        for source in find_sources([library.directory, scenes])
    )
    assert len(rendered) == 4 and set(stored) == set(map(str, scene_paths(scenes)))
    samples = [sample for scene_samples in rendered.values() for sample in scene_samples]
    assert any(x.amodal.sum() > x.visible.sum() > 0 for x in samples)
    (tmp_path / "clip").mkdir()
    (tmp_path / "clip" / "masks.npz").touch()
    with pytest.raises(InputError, match="give the asset directory"):
        find_sources([scenes, tmp_path])


def test_each_counted_two_frame_scene_gives_one_tubelet(library, monkeypatch):
    monkeypatch.setattr("training.light.data_loader._CHUNK_TUBELETS", 12)
    (source,) = find_sources([library.directory], two_frame_fraction=1)
    dataset = ExampleDataset([(source, 1)], PUBLISHED_SIZES["edge"], Counter(), [0], 1, [1, 12])
    names, batch = next(iter(dataset))
    assert len(set(names)) == 12 and batch.lengths == [1] * 12
    visible, amodal = batch.tensors["visible"], batch.tensors["complete"]
    assert (visible[:, 0] != visible[:, 1]).any() and (amodal & ~visible).any()


def test_benchmark_reads_exported_scenes(scenes, tmp_path):
    assert export_scenes(scenes, tmp_path / "out", 1, (0.0, 1.0)) == 1
    exported = read_scene(find_scenes(tmp_path / "out")[0])
    scene = Scene.load(scene_paths(scenes)[0])
    target = max(scene.targets, key=lambda target: sum(target.visible_area))
    assert np.array_equal(exported.frames, scene.frames)
    assert np.array_equal(exported.visible, scene.visible(target))
    assert np.array_equal(exported.amodal, scene.complete(target)[scene.window])


def test_scene_directory_has_summary_and_attribution(library, scenes):
    loaded = [Scene.load(path) for path in scene_paths(scenes)]
    statistics = summarize_scenes(scene_paths(scenes))
    assert statistics["targets a scene"] == round(np.mean([len(x.targets) for x in loaded]), 2)
    assert draw_contact_sheet(loaded[:1], 1, 80).size == (160, 50)
    credited = {row["file"] for row in json.loads((scenes / "manifest.json").read_text())}
    assert {name for scene in loaded for name in scene.assets} - credited <= {""}


def test_noisy_masks_keep_hidden_region_in_label(scenes):
    scene = Scene.load(scene_paths(scenes)[0])
    target = max(scene.targets, key=lambda target: sum(target.visible_area))
    visible, exact = scene.visible(target), scene.complete(target)[scene.window]
    noisy, amodal = tracked(scene, target, np.random.default_rng(0))
    assert 0.5 < (noisy & visible).sum() / (noisy | visible).sum() < 1
    assert amodal[scene.window][noisy | (exact & ~visible)].all()
    assert not add_mask_noise(np.zeros((2, 8, 8), bool), np.random.default_rng(0)).any()


def test_run_length_array_counts_pixels_across_frames():
    array = np.random.default_rng(0).choice([0, 7], (5, 2, 2), p=[0.2, 0.8]).astype(np.uint8)
    runs = RunLengthArray.from_array(array)
    assert np.array_equal(runs.decode(), array)
    assert runs.count_pixels(runs.values == 7).tolist() == (array == 7).sum(axis=(1, 2)).tolist()


def test_video_round_trip_preserves_colors_and_order():
    frames = np.zeros((FRAME_COUNT, 32, 48, 3), np.uint8) + np.uint8([200, 0, 40])
    frames[..., 1] = 10 * np.arange(FRAME_COUNT)[:, None, None]
    assert (
        np.abs(
            camera_effects.decode_video(camera_effects.encode_video(frames, 17))
            - frames.astype(int)
        ).max()
        <= 4
    )


def test_bent_knee_moves_only_shin_and_foot():
    joints, knee = create_stick_figure().joints, skeleton.BONES.index("calf_l")
    local = np.tile(np.eye(3), (2, 22, 1, 1))
    local[1, knee] = create_rotation(np.array([1.0, 0, 0]), np.pi / 2)
    bones = skeleton.compute_bone_matrices(joints, local)
    straight, bent = (bones[..., :3] @ joints[..., None])[..., 0] + bones[..., 3]
    shin = np.linalg.norm(joints[knee + 1] - joints[knee])
    assert np.allclose(straight[knee + 1] - straight[knee], [0, -shin, 0])
    assert np.allclose(bent[knee + 1] - bent[knee], [0, 0, -shin])
    assert np.flatnonzero(np.abs(bent - straight).max(axis=1) > 1e-9).tolist() == [
        knee + 1,
        knee + 2,
    ]


def test_footprints_collide_only_in_the_same_frame():
    square = np.array([[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1.0]])
    diamond, corner = square @ create_rotation(UP, np.pi / 4), np.array([1, 0, 1])
    assert has_collision(square[None], (diamond + 1.6 * corner)[None, None])
    assert not has_collision(square[None], (diamond + 1.8 * corner)[None, None])
    swapping = np.stack([square, square + 5 * corner])
    assert not has_collision(swapping, swapping[None, ::-1])
