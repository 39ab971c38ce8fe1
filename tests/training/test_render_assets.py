"""Fetching and converting assets, from a repository and files that the tests create."""

import os
import struct
import subprocess

import numpy as np
import pytest

from runtime.errors import InputError
from training.render import shapes, skeleton
from training.render.assets import sources
from training.render.assets.asset import Asset
from training.render.assets.captures import load_captures
from training.render.assets.collect import collect_assets
from training.render.assets.objects import load_scans
from training.render.assets.simplify import count_triangles, simplify_meshes
from training.render.assets.zero_ad_files import read_animation, read_mesh
from training.render.library import Library
from training.render.meshing import compute_bounds
from training.render.scene_spec import UP

WEDGE = "v 0 0 0\nv .1 0 0\nv 0 .2 0\nv 0 0 .3\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


def test_repository_is_fetched_at_pinned_commit_with_attribution(tmp_path, monkeypatch):
    remote, assets = tmp_path / "remote", tmp_path / "assets"
    mesh = remote / "ycb/wedge/textured.obj"
    mesh.parent.mkdir(parents=True)
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # a hook's would point git at the project's own repository

    def run_git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
        return subprocess.check_output(
            ["git", *identity, *arguments], cwd=remote, text=True
        ).strip()

    run_git("init", "-q")
    for content in (WEDGE, "overwritten later"):
        mesh.write_text(content)
        run_git("add", ".")
        run_git("commit", "-qm", "a commit")
    pin = sources.Repository(
        remote.as_uri(), run_git("rev-parse", "HEAD~"), sources.SCANS.path_pattern
    )
    monkeypatch.setattr(sources, "SCANS", pin)

    (entry,) = collect_assets(assets, {"scans": load_scans})
    assert (entry.licence, entry.origin) == ("CC-BY-4.0", f"{pin.name} {pin.version}")
    assert np.allclose(Library(assets).load_model(entry).size, [0.1, 0.3, 0.2])  # z was up
    with pytest.raises(InputError, match="git clone"):
        sources.Repository((tmp_path / "absent").as_uri(), "0", "").fetch(assets / "downloads")


def test_interrupted_fetch_repeats_only_unfinished_collections(tmp_path):
    calls = []

    def create_collection(name, fails=False):
        def assets(_downloads):
            calls.append(name)
            yield Asset(name, "photo", np.zeros((2, 2, 3), np.uint8), "here", "MIT", "us", name)
            if fails:
                raise KeyboardInterrupt

        return assets

    with pytest.raises(KeyboardInterrupt):
        collect_assets(
            tmp_path, {"a": create_collection("a"), "b": create_collection("b", fails=True)}
        )
    entries = collect_assets(tmp_path, {"a": create_collection("a"), "b": create_collection("b")})
    assert calls == ["a", "b", "b"]
    assert [entry.file for entry in entries] == ["a/a.npy", "b/b.npy"]


def test_simplify_meshes_preserves_bounds():
    angles = np.linspace(0, np.pi, 60)
    sphere = shapes.create_lathe(np.sin(angles), np.cos(angles), 80)
    reduced = simplify_meshes([sphere], 1000)
    assert 50 < count_triangles(reduced) <= 1000
    assert np.allclose(compute_bounds(reduced), compute_bounds([sphere]), atol=0.03)


def test_pmd_and_psa_files_are_parsed():
    pose = struct.pack("<7f", 1, 2, 3, 0, 1, 0, 0)  # half a turn about y
    vertex = struct.pack("<8f4B4f", 4, 5, 6, 0, 1, 0, 0.25, 0.5, 0, 255, 255, 255, 1, 0, 0, 0)
    mesh = read_mesh(
        b"PSMD"
        + struct.pack("<4I", 4, 0, 3, 1)
        + 3 * vertex
        + struct.pack("<I3HI", 1, 0, 2, 1, 1)
        + pose
        + struct.pack("<2I4s", 1, 4, b"head")
        + pose
        + b"\0"
    )
    matrix = [[-1, 0, 0, 1], [0, 1, 0, 2], [0, 0, -1, 3], [0, 0, 0, 1]]
    assert (mesh.positions[2].tolist(), mesh.uv[2].tolist()) == ([4, 5, 6], [0.25, 0.5])
    assert (mesh.faces.tolist(), mesh.weights.tolist()) == ([[0, 2, 1]], [[1, 0]] * 3)
    assert np.allclose([mesh.rest[0], mesh.sockets["head"][1]], matrix)
    animation = read_animation(b"PSSA" + struct.pack("<3If2I", 1, 0, 0, 33, 2, 3) + 6 * pose)
    assert animation.shape == (3, 2, 4, 4)
    assert np.allclose(animation, matrix)


def test_captured_walk_becomes_one_forward_facing_cycle(tmp_path):
    seconds = np.arange(400) / 120
    rows = np.zeros((400, 39, 3))
    rows[:, 0, 0], rows[:, 1, 1] = 25 * seconds, -np.pi / 2  # along +x, and facing it
    rows[:, 1 + 3, 0] = -0.5 * (1 + np.sin(2 * np.pi * seconds / 1.2))  # the left knee
    directory = tmp_path / f"mocap-{sources.CAPTURES.version[:16]}" / "train/walking"
    directory.mkdir(parents=True)
    np.savetxt(directory / "walking_1.txt", rows.reshape(400, -1), delimiter=",")

    (walk,) = load_captures(tmp_path)
    assert (walk.kind, len(walk.content)) == ("walking", 36)
    assert np.allclose(walk.content[:, 0, :, :3], np.eye(3), atol=1e-5)
    shin = walk.content[:, skeleton.BONES.index("calf_l"), :, :3] @ -UP
    assert shin[:, 2].min() < -0.7  # a knee bends backward
