"""What the Engine takes for objects, how many it takes, and in how much memory."""

import resource
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import runtime
from runtime.backends.device import Device
from runtime.backends.host_rooms import HostRooms
from runtime.model.bundle import Bundle, write_bundle
from runtime.model.network import random_weights
from tests.support import assert_same_track, moving_discs, python
from tests.support.files import save_images

FRAMES, IDS = moving_discs(3, 4)
DISC = Image.fromarray(moving_discs(1)[1][0] * np.uint8(255))
SOFT = {
    "barely": np.array(DISC.filter(ImageFilter.GaussianBlur(0.4))),
    "blurred": np.array(DISC.filter(ImageFilter.GaussianBlur(3))),
    "resized id": np.array(DISC.point(lambda x: x // 51).resize((40, 30)).resize((80, 60))),
    "deep": np.array(DISC.filter(ImageFilter.GaussianBlur(1)), np.int32) * 257,
}


@pytest.mark.parametrize("name", SOFT)
def test_a_soft_mask_is_not_taken_for_many_objects(engine, name):
    masks = np.stack([0 * SOFT[name], SOFT[name], SOFT[name]])
    for given in (masks, torch.from_numpy(masks)):
        with pytest.raises(runtime.InputError, match=r"soft edges.*threshold"):
            engine.segment(FRAMES, given)
    with engine.stream() as stream:
        stream.push(FRAMES[0], IDS[0])
        for _ in range(2):
            with pytest.raises(runtime.InputError, match="soft edges"):
                stream.push(FRAMES[1], SOFT["blurred"])
        assert [list(x.objects) for x in stream.flush()] == [[1, 2, 3, 4]]


def test_shades_that_the_user_calls_ids_reach_the_engine(engine, tmp_path):
    shades = SOFT["resized id"]
    inputs = save_images(tmp_path / "f", FRAMES[:1]), save_images(tmp_path / "m", [shades])
    (result,) = engine.segment_iter(runtime.open_clip(*inputs, mask_kind="ids"), recrop=False)
    assert list(result.objects) == np.unique(shades)[1:].tolist()


def test_the_limit_is_on_the_objects_of_one_frame(engine, monkeypatch):
    for module in ("inputs", "mask_cuts"):
        monkeypatch.setattr(f"runtime.pipeline.{module}.MAX_OBJECTS", 4)
    renamed = np.where(IDS > 0, IDS + 4 * np.arange(3)[:, None, None], 0)
    assert list(engine.segment(FRAMES, renamed, recrop=False)) == list(range(1, 13))
    renamed[2, :4, :4] = 99
    with pytest.raises(runtime.InputError, match="5 objects at once"):
        engine.segment(FRAMES, renamed)


def mapped_logits():
    return Path("/proc/self/maps").read_text().count("/logits-")


def test_logits_past_the_budget_give_the_same_masks_and_leave_no_file(
    engine, monkeypatch, tmp_path
):
    wanted = engine.segment(FRAMES, IDS, recrop=False)
    monkeypatch.setattr(Device, "_host_rooms", HostRooms(0))
    monkeypatch.setenv("OCCJEPA_CACHE", str(tmp_path))
    tracks = engine.segment(FRAMES, IDS, recrop=False)
    assert mapped_logits() == 4 and not any(tmp_path.iterdir())
    for key in wanted:
        assert_same_track(tracks[key], wanted[key], 1)
    del tracks
    assert mapped_logits() == 0

    (tmp_path / "file").touch()
    monkeypatch.setenv("OCCJEPA_CACHE", str(tmp_path / "file"))
    assert_same_track(engine.segment(FRAMES, IDS, recrop=False)[1], wanted[1], 1)


# The networks' memory does not depend on the number of objects, and their time does.
WITHOUT_NETWORKS = """
from runtime.cli.main import main
from runtime.pipeline.stages import Stages

def prepare(stages, space):
    space.selection.counts.fill_(1)

def infer(stages, space, *_):
    space.logits.fill_(-1)
    space.extents.zero_()

Stages.prepare, Stages.infer = prepare, infer
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("grid", "new_ids"), [((32, 32), 0), ((5, 10), 50)])
def test_a_crowd_runs_under_a_memory_cap(micro_bundle, tmp_path, grid, new_ids):
    config = replace(Bundle.open(micro_bundle).config, crop_size=256)
    write_bundle(tmp_path / "model", config, random_weights(config))
    cells = np.arange(1, grid[0] * grid[1] + 1, dtype=np.uint16).reshape(grid)
    cells = np.array(Image.fromarray(cells).resize((640, 360), Image.NEAREST))
    frames = save_images(tmp_path / "f", np.zeros((24, 360, 640, 3), np.uint8))
    masks = save_images(tmp_path / "m", [cells + new_ids * t for t in range(24)])
    options = "-o", tmp_path / "out", "--model", tmp_path / "model", "--outputs", "mot"
    python(
        *("-c", WITHOUT_NETWORKS, "segment", frames, masks, *options, "--no-recrop"),
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    assert len((tmp_path / "out/mot.txt").read_text().splitlines()) == 24 * cells.max()
