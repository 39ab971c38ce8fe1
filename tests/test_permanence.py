"""The objects' memory, behind models that add nothing or that always invent a blob."""

import gc
import threading
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import runtime
from bench.behind import latest_behind
from bench.models import RandomModel
from runtime import _native
from runtime.evaluation.scores import iou
from runtime.memory.object_memory import ObjectMemory
from runtime.model.bundle import Bundle
from runtime.model.head import Head
from runtime.model.steadying import AlignedSteadying
from runtime.pipeline.stages import Stages
from tests.support import assert_same_track

HEIGHT, WIDTH = 120, 320
Y, X = np.mgrid[:HEIGHT, :WIDTH]


@dataclass
class Passage:
    frames: np.ndarray
    visible: np.ndarray
    whole: np.ndarray

    @property
    def unseen(self):
        return np.flatnonzero(self.whole.any((1, 2)) & ~self.visible.any((1, 2)))


def passage(across, wall=(0, 0), camera=0):
    """An oval of 36 x 24 at each of these places, or nowhere for NaN, on textured ground."""
    across, camera = np.broadcast_arrays(np.asarray(across, float), camera)
    noise = np.random.default_rng(0).integers(0, 256, (HEIGHT // 6, 120, 3), np.uint8)
    ground = np.asarray(Image.fromarray(noise).resize((720, HEIGHT), Image.BICUBIC))
    frames = np.stack([ground[:, 200 + shift : 200 + shift + WIDTH] for shift in camera])
    places = X + camera[:, None, None]
    whole = ((places - across[:, None, None]) / 18) ** 2 + ((Y - 60) / 12) ** 2 < 1
    visible = whole & ~((places >= wall[0]) & (places < wall[1]))
    frames[visible] = 250
    return Passage(frames, visible, whole)


def crossing(count=48):
    return passage(np.linspace(30, 290, count), (110, 210))


@pytest.fixture(scope="module")
def model(micro_bundle):
    config = Bundle.open(micro_bundle).config
    return RandomModel(replace(config, crop_rule="remembered", steadying="none"), "remembering")


@pytest.fixture(scope="module")
def engine(model):
    with runtime.Engine(model, "cpu", "fp32") as shared:
        yield shared


@pytest.fixture(autouse=True)
def echo(monkeypatch):
    """The model gives back the visible mask, a little smaller."""

    def forward(_, tokens, pixels, mask, half):
        return 4 - 8 * torch.nn.functional.max_pool2d(1 - mask.float(), 3, 1, 1)

    monkeypatch.setattr(Head, "forward", forward)


@pytest.fixture
def inventive(monkeypatch, echo):
    """The model sees an object in the middle of every crop."""
    square = torch.nn.functional.pad(torch.full((10, 10), 4.0), (11,) * 4, value=-4)
    monkeypatch.setattr(Head, "forward", lambda *x: square.expand(len(x[1]), 2, -1, -1))


@pytest.fixture
def stalled(monkeypatch):
    """While it is not set, every job waits."""
    opened, infer = threading.Event(), Stages.infer
    monkeypatch.setattr(Stages, "infer", lambda *arguments: opened.wait() and infer(*arguments))
    yield opened
    opened.set()


def streamed(engine, scene, **options):
    """The results in order, and what `latest` said after each push."""
    results, newest = [], []
    with engine.stream(**options) as stream:
        for t, frame in enumerate(scene.frames):
            results += stream.push(frame, scene.visible[t], timestamp=t)
            newest.append(stream.latest())
        return results + stream.flush(), newest


def test_a_shape_is_carried_through_a_total_occlusion(engine):
    scene = crossing()
    track = engine.segment(scene.frames, scene.visible)[1]
    assert len(scene.unseen) > 10 and (track.masks >= scene.visible).all()
    for t in scene.unseen:
        assert (track[t].state, track[t].held, track[t].visible_fraction) == ("hidden", True, 0)
        assert iou(track.masks[t], scene.whole[t]) > 0.75
        rows, columns = track.masks[t].nonzero()
        np.testing.assert_allclose(
            track.boxes[t], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1
        )
    np.testing.assert_array_equal(track.masks[:8], scene.whole[:8])
    assert [(x.held, x.age) for x in track[:8]] == [(False, 0)] * 8

    speck = track[int(scene.unseen[0]) - 1]
    assert (speck.state, speck.held) == ("visible", True) and speck.visible_fraction < 0.25


@pytest.mark.parametrize("recrop", [False, True])
def test_crops_stay_around_the_whole_object(engine, recrop):
    scene, crops, prepare = crossing(), {}, Stages.prepare

    def noting(stages, space):
        crops[len(crops)] = space.slots[0, :, _native.SLOT_FIELDS.index("crop_side")].tolist()
        prepare(stages, space)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stages, "prepare", noting)
        engine.segment(scene.frames, scene.visible, recrop)
    assert all(0.85 * 72 < side < 1.15 * 72 for sides in crops.values() for side in sides)


def test_a_crop_holds_an_object_as_wide_as_the_picture(engine):
    visible = np.zeros((3, 360, 640), bool)
    visible[:, 100:260, 10:630] = True
    y, x, side = engine.segment(np.zeros((3, 360, 640, 3), np.uint8), visible)[1][1].crop
    assert x < -100 and x + side > 740 and y < 100 and y + side > 260


@pytest.mark.parametrize("start", [12, 24, 37])
def test_no_state_depends_on_where_the_windows_fall(engine, start):
    scene = passage(40 + 3 * np.arange(80))
    scene.visible[start : start + 24] = False
    track = engine.segment(scene.frames, scene.visible)[1]
    assert track.states == ["visible"] * start + ["hidden"] * 24 + ["visible"] * (56 - start)
    assert min(map(iou, track.masks, scene.whole)) > 0.8


def test_an_object_that_comes_or_goes_in_the_open_is_absent_beyond(engine, inventive):
    scene = passage([np.nan] * 12 + [*range(100, 160, 3)] + [np.nan] * 8)
    track = engine.segment(scene.frames, scene.visible)[1]
    assert track.states == ["absent"] * 12 + ["visible"] * 20 + ["absent"] * 8
    assert not track.masks[:12].any()


def test_one_that_emerges_from_behind_something_was_hidden(engine):
    scene = passage(120 + 4 * np.arange(36), (0, 190))
    track = engine.segment(scene.frames, scene.visible)[1]
    assert len(scene.unseen) > 10
    assert all(iou(track.masks[t], scene.whole[t]) > 0.5 for t in scene.unseen)


def test_an_id_that_leaves_and_returns_elsewhere_does_not_glide_or_park(engine, inventive):
    scene = passage([*range(80, -40, -6)] + [np.nan] * 8 + [*range(350, 230, -6)])
    gone = np.flatnonzero(~scene.visible.any((1, 2)))
    track = engine.segment(scene.frames, scene.visible)[1]
    assert {track.states[t] for t in gone} == {"absent"}
    for results in streamed(engine, scene):
        assert [t for t, result in enumerate(results) if not result.objects] == gone.tolist()


def test_the_pictures_edge_is_not_taken_for_something_in_front(engine):
    scene = passage(np.linspace(100, -17, 40))
    scene.visible[34:, :56] = False  # it ducks as it leaves
    masks = engine.segment(scene.frames, scene.visible)[1].masks
    assert scene.visible[34:39].any((1, 2)).all() and not masks[34:39, :55].any()


def test_the_cameras_motion_is_allowed_for(engine):
    time = np.arange(48)
    scene = passage(np.linspace(40, 280, 48), (110, 210), (25 * np.sin(time / 3.5)).astype(int))
    track, (_, newest) = engine.segment(scene.frames, scene.visible)[1], streamed(engine, scene)
    for t in scene.unseen:
        assert iou(track.masks[t], scene.whole[t]) > 0.7
        assert iou(newest[t].objects[1].mask, scene.whole[t]) > 0.5


def test_an_object_that_stops_half_hidden_stays_there(engine):
    scene = passage(np.minimum(40 + 5 * np.arange(72), 110), (110, 210))
    # At set lags: a frame that this model has answered in time gets its answer, which adds nothing.
    for lag in (1, 8, 16):
        masks = latest_behind(engine, scene.frames, scene.visible, lag, stride=8)
        assert all(iou(masks[t], scene.whole[t]) > 0.8 for t in range(20, 72))


def test_an_object_that_nears_while_hidden_grows_steadily(engine):
    across, zoom = np.linspace(20, 280, 60)[:, None, None], np.linspace(0.6, 1.7, 60)[:, None, None]
    scene = passage(across[:, 0, 0])
    scene.whole = ((X - across) / 18) ** 2 + ((Y - 60) / 12) ** 2 < zoom**2
    scene.visible = scene.whole & ((X < 80) | (X >= 200))
    masks = engine.segment(scene.frames, scene.visible)[1].masks
    assert min(iou(masks[t], scene.whole[t]) for t in scene.unseen) > 0.8


def test_every_interface_gives_the_same_for_a_long_video(engine):
    scene = passage(160 + 120 * np.sin(np.arange(130) / 14), (130, 200))
    track = engine.segment(scene.frames, scene.visible, recrop=False)[1]
    assert_same_track(engine.submit(scene.frames, scene.visible, False).result()[1], track, 1)
    results = engine.segment_iter(zip(scene.frames, scene.visible, strict=True), False)
    np.testing.assert_array_equal([x.objects[1].mask for x in results], track.masks)


def test_latest_answers_for_the_newest_frame_while_the_model_stands_still(engine, stalled):
    scene, late = crossing(72), []
    with engine.stream(overload="drop") as stream:
        with pytest.raises(runtime.InputError, match="no frame"):
            stream.latest()
        for t, frame in enumerate(scene.frames):
            late += [
                (t - x.index, x) for x in stream.push(frame, scene.visible[t], timestamp=f"t{t}")
            ]
            newest = stream.latest()
            found = newest.objects[1]
            assert (newest.index, newest.timestamp, found.age) == (t, f"t{t}", None)
            assert iou(found.mask, scene.whole[t]) > 0.6 and (found.mask >= scene.visible[t]).all()
            assert found.held if t in scene.unseen else t > 10 or np.isnan(found.visible_fraction)
        assert stream.stats.load > 0.5
        assert [(delay, x.index) for delay, x in late] == [(48, t) for t in range(24)]
        assert all(x.objects[1].degraded == ("skipped",) for _, x in late)
        assert np.isnan(late[0][1].objects[1].visible_fraction)
        stalled.set()
        rest = stream.flush()
        assert [x.index for x in rest] == list(range(24, 72))
        assert all(iou(rest[t - 24].objects[1].mask, scene.whole[t]) > 0.6 for t in scene.unseen)
        assert stream.latest().objects[1].age == 0


def test_latest_moves_the_models_completion_and_says_its_age(engine, inventive):
    scene = passage(40 + 4 * np.arange(13))
    scene.visible &= np.abs(Y - 60) > 5  # behind a rail, throughout
    with engine.stream(recrop=False) as stream:
        for t, frame in enumerate(scene.frames):
            stream.push(frame, scene.visible[t])
            if t == 7:
                stream.flush()
        found = stream.latest().objects[1]
    assert (found.age, found.held, found.state) == (5, True, "visible")
    assert found.mask[60, 82:94].all() and not found.mask[60, :74].any()


@pytest.mark.parametrize(("stride", "first"), [(1, 5), (4, 5), (8, 7)])
def test_the_benchmark_of_latest_uses_no_answer_too_early(engine, inventive, stride, first):
    scene = passage(np.linspace(100, 130, 12))
    scene.visible[:, 56:] = False
    masks = latest_behind(engine, scene.frames, scene.visible, 5, stride)
    assert np.flatnonzero((masks != scene.visible).any((1, 2)))[0] == first


def test_latest_leaves_no_ghost_of_an_earlier_pose(engine, stalled):
    scene = passage(60 + 3 * np.arange(20))
    for t, mask in enumerate(scene.visible):  # a limb that folds away, in the open
        limb = np.hypot(
            Y - 60 + min(26, max(0, 50 - 4 * t)) * np.linspace(0, 1, 9)[:, None, None],
            X - 60 - 3 * t,
        )
        mask |= limb.min(0) < 7
    with engine.stream(overload="drop") as stream:
        for t, frame in enumerate(scene.frames):
            stream.push(frame, scene.visible[t])
            assert iou(stream.latest().objects[1].mask, scene.visible[t]) > 0.9, t
        stalled.set()


def test_a_mask_of_far_apart_specks_is_remembered(engine):
    scene = passage(np.full(6, np.nan))
    scene.visible[:3, [3, 4, 115], [2, 2, 317]] = scene.visible[3:5, 3, 2] = True
    for found in streamed(engine, scene)[1][:5]:
        assert found.objects[1].mask[3, 2]


def test_latest_works_for_converted_models_and_leaves_their_results_alone(toy_bundle):
    scene = crossing()
    with runtime.Engine(toy_bundle, "cpu", "fp32") as engine:
        results, newest = streamed(engine, scene, stride=24, recrop=False)
        wanted = engine.segment(scene.frames[:24], scene.visible[:24], False)[1]
    shown = scene.visible[:24].any((1, 2)).nonzero()[0]
    np.testing.assert_array_equal([results[t].objects[1].mask for t in shown], wanted.masks[shown])
    assert iou(newest[22].objects[1].mask, scene.whole[22]) > 0.6


def test_a_tracker_can_match_merge_and_remove_ids(engine):
    scene, bystander = crossing(), passage([60] * 48).visible[0] & (Y < 60)
    returns = int(scene.unseen[-1]) + 2
    assert (returns + 1) % 7  # no window ends there, so the memory answers however quick the model
    with engine.stream(stride=7) as stream:
        assert stream.match(bystander) is None
        for t in range(returns):
            masks = {
                1: scene.visible[t] & (t < scene.unseen[0]),
                2: np.roll(bystander, 45, 0) & (t < 20),
            }
            stream.push(scene.frames[t], masks)
        assert stream.match(scene.visible[returns]) == 1
        assert stream.match(np.roll(bystander, 45, 0)) == 2
        assert stream.match(np.roll(bystander, (-48, 240), (0, 1))) is None
        assert stream.match(np.zeros_like(bystander)) is None
        with pytest.raises(runtime.InputError, match="shape"):
            stream.match(bystander[1:])

        stream.push(scene.frames[returns], {7: scene.visible[returns]})
        assert iou(stream.latest().objects[7].mask, scene.whole[returns]) < 0.4
        stream.merge(1, 7)
        stream.remove(2)
        stream.remove(99)
        with pytest.raises(runtime.InputError, match="no object 1"):
            stream.merge(1, 7)
        assert list(stream.latest().objects) == [7] and stream.stats.objects == 1
        assert iou(stream.latest().objects[7].mask, scene.whole[returns]) > 0.7

        stream.push(scene.frames[returns + 1], {7: scene.visible[returns + 1], 2: bystander})
        last = stream.flush()[-1].objects
    assert list(last) == [2, 7] and last[7].visible_fraction < 0.7
    np.testing.assert_array_equal(last[2].mask, bystander)


def in_front_of_each_other():
    scene = crossing()
    ids = scene.visible.astype(np.uint8)
    ids[:, 20:100, 110:210], ids[:, 5:15, 110:210] = 2, 3
    return scene, ids


def test_a_result_says_who_hides_whom(engine):
    scene, ids = in_front_of_each_other()
    results = list(engine.segment_iter(zip(scene.frames, ids, strict=True), recrop=False))
    assert results[0].occluders == {1: (), 2: (), 3: ()}
    assert results[14].occluders == results[24].occluders == {1: (2,), 2: (), 3: ()}


def test_it_all_works_with_masks_on_a_gpu(gpu, model, engine):
    scene, ids = in_front_of_each_other()
    frames, maps = (torch.from_numpy(x[:22]).cuda() for x in (scene.frames, ids))
    wanted = engine.segment(scene.frames[:22], ids[:22], False)[1]
    with runtime.Engine(model, "cuda", "fp32") as other, other.stream(22, recrop=False) as stream:
        assert_same_track(other.segment(frames, maps, False)[1], wanted)
        for frame, masks in zip(frames[:21], maps[:21], strict=True):
            stream.push(frame, masks)
        assert stream.latest().occluders[1] == (2,) and stream.latest().objects[1].mask.is_cuda
        assert stream.match(torch.from_numpy(scene.whole[21]).cuda()) == 1


def test_memories_are_freed_under_id_churn(engine):
    scene = passage([100] * 2)
    with engine.stream(24, recrop=False, expire_after=3) as stream:
        for t in range(150):
            stream.push(scene.frames[0], {t // 10: scene.visible[0], 99: scene.visible[0]})
            stream.latest()
        stream.flush()
        gc.collect()
        alive = [x for x in gc.get_objects() if type(x) is ObjectMemory]
        assert len(alive) == 2 and max(len(x._views) for x in alive) <= 25


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.booleans())
def test_an_expectation_holds_whatever_shows(seed, live):
    rng, trajectory = np.random.default_rng(seed), _native.Trajectory(_native.Geometry(200, 300))
    cameras, boxes = rng.normal(0, 9, (90, 2)).cumsum(0).tolist(), {}
    for t in np.flatnonzero(rng.random(90) < rng.random()).tolist():
        corner, size = rng.integers(0, 150, 2), rng.integers(1, 50, 2)
        boxes[t] = [*corner, *(corner + size)]
        trajectory.add_observation(t, boxes[t], int(rng.integers(1, size.prod() + 1)), cameras[t])
    for t, camera in enumerate(cameras):
        found = trajectory.estimate_state(t, camera, t + 1 if live else 99, live)
        assert found is None or np.isfinite([*found.center, *found.size, found.position_std]).all()
        if found:
            centre, size = trajectory.regress_box(t, camera, found)
            assert np.isfinite([*centre, *size]).all() and min(size) > 0
        if t in boxes:
            low, high = (np.add(found.center, np.multiply(found.size, x)) for x in (-0.5, 0.5))
            assert (low - 1e-6 <= boxes[t][:2]).all() and (high + 1e-6 >= boxes[t][2:]).all()


def test_steadying_borrows_only_from_frames_that_are_aligned():
    masks = torch.zeros(24, 32, 32)
    masks[:, 8:24, 8:24] = 1
    logits = 8 * masks - 4
    masks[12, :, 16:], logits[12, 8:24, 16:24] = 0, -1  # half hidden, and in doubt
    steadied = AlignedSteadying(24)(logits.view(12, 2, 32, 32), masks.view(12, 2, 32, 32), 24)
    assert (steadied[6, 0, 8:24, 16:24] > 0).all()

    masks[12], logits[12] = masks[11].roll(8, 1), (2 * masks[11] - 1).roll(8, 1)  # elsewhere
    steadied = AlignedSteadying(24)(logits.view(12, 2, 32, 32), masks.view(12, 2, 32, 32), 24)
    assert ((steadied[6, 0] > 0) == (masks[12] > 0)).all()
