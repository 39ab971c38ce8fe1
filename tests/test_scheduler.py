"""The C++ scheduler, driven in random orders with a made-up network, against a plain schedule."""

import itertools
import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from runtime import _native
from tests.support import plain_schedule


def made_up_extent(frame, crop):
    rng = random.Random(hash((frame, crop)))
    if rng.random() < 0.25:
        return None
    (y0, y1), (x0, x1) = (sorted(rng.sample(range(crop[2] + 1), 2)) for _ in range(2))
    return y0, x0, y1, x1


class Rig:
    """Logits have one value a frame, which is its slot's number."""

    def __init__(self, shape=(60, 80), batch=1, window=24):
        self.geometry, self.window = _native.Geometry(*shape), window
        self.scheduler = _native.Scheduler(window, 1, batch, 1 << 27)
        self.pushed, self.logits, self.free = {}, {}, 4

    def open(self, **options):
        session = self.scheduler.open_session(self.geometry, _native.SessionOptions(**options))
        self.pushed[session] = 0
        return session

    def house(self, session):
        frame_counts = self.scheduler.get_buffer_requests(session)
        *rooms, self.free = itertools.accumulate((4 * x for x in frame_counts), initial=self.free)
        self.scheduler.assign_buffers(session, rooms)

    def push(self, session, boxes):
        t = self.pushed[session]
        self.pushed[session] += 1
        base = (session + 1 << 40) + (t << 24)
        rows = [(key, t, *box, base + (1 << 22) + key, 1) for key, box in boxes.items() if box]
        table = np.array(rows, np.int64).reshape(-1, 8)
        self.scheduler.push_frames(session, base, base, [(0, 0)], table)
        self.house(session)

    def finish(self, session):
        self.scheduler.finish_input(session)
        self.house(session)

    def complete(self, job, extent=made_up_extent):
        extents = np.zeros((len(job.tasks), self.window, 2, 4), np.int32)
        assert len({task.subwindow_start < 0 for task in job.tasks}) == 1
        for index, task in enumerate(job.tasks):
            span = (1 << _native.get_subwindow_length(self.window)) - 1
            starts = range(0, self.window - span.bit_length() + 1, 2)
            fitting = [x for x in starts if not task.output_slot_mask & ~(span << x)]
            assert task.subwindow_start == (
                max(fitting, default=-1) if task.length == self.window else -1
            )
            for slot, crop in enumerate(crops_of(job).reshape(-1, self.window, 3)[index].tolist()):
                frame = min(task.first_frame + slot, self.pushed[task.session] - 1)
                if task.output_slot_mask >> slot & 1:
                    extents[index, slot] = extent(frame, tuple(crop)) or 0
        deliveries = self.scheduler.complete_job(job, extents)
        for address, offset, count in deliveries:
            self.logits |= {
                address + i: (offset + i) // 4 % self.window for i in range(0, count, 4)
            }
        return bool(deliveries)

    def run(self, count=10**6, extent=made_up_extent):
        tasks = []
        while len(tasks) < count and (job := self.scheduler.pop_job(0)):
            tasks += job.tasks
            if self.complete(job, extent):
                self.scheduler.commit_job(job)
        return tasks


def crops_of(job):
    return job.slots[:, [_native.SLOT_FIELDS.index(f"crop_{x}") for x in ("y", "x", "side")]]


def random_boxes(rng, count, shape):
    boxes, shown = [], rng.random() < 0.7
    while len(boxes) < count:
        for _ in range(rng.choice([1, 2, 9, 30] if shown else [1, 5, 24, 47, 48, 49, 50, 80])):
            (y0, y1), (x0, x1) = (sorted(rng.sample(range(side + 1), 2)) for side in shape)
            boxes.append((y0, x0, y1, x1) if shown else None)
        shown = not shown
    return boxes[:count]


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 75) | st.integers(76, 260),
    shape=st.sampled_from([(60, 80), (37, 23), (1080, 1920), (1001, 777)]),
    recrop=st.booleans(),
    window=st.sampled_from([24, 24, 2, 10, 64]),
    announced=st.booleans(),
)
def test_any_order_gives_the_plain_schedule_in_bounded_memory(
    seed, count, shape, recrop, window, announced
):
    rng, rig = random.Random(seed), Rig(shape, 4, window)
    tracks = {key: random_boxes(rng, count, rig.geometry.shape) for key in (1, 2)}
    scheduler, session = rig.scheduler, rig.open(recrop=recrop, length=count * announced)
    got = {key: [None] * count for key in tracks}
    running, downloading, settled, released = [], [], 0, 0
    for _ in range(20000):
        move = rng.randrange(4)
        if move == 0:
            for _ in range(rng.choice([1, 24])):
                if rig.pushed[session] < count and scheduler.can_accept_frames(session):
                    rig.push(
                        session, {key: boxes[rig.pushed[session]] for key, boxes in tracks.items()}
                    )
            if rig.pushed[session] == count:
                rig.finish(session)
        elif move == 1 and len(running + downloading) < 2 and (job := scheduler.pop_job(0)):
            assert min(task.first_frame for task in job.tasks) >= released
            running.append(job)
        elif move == 2 and running:
            job = running.pop(rng.randrange(len(running)))
            downloading += [job] if rig.complete(job) else []
        elif move == 3 and downloading:
            scheduler.commit_job(downloading.pop(rng.randrange(len(downloading))))
        pieces, now_settled, released = scheduler.pop_results(session)
        for piece in pieces:
            for t, row in zip(range(*piece.frames), piece.predictions, strict=True):
                slot = rig.logits[piece.logits + 4 * (t - piece.frames[0])]
                assert t >= settled and got[piece.object_id][t] is None
                last = [frames for frames in plain_schedule.windows(count, window) if t in frames][
                    -1
                ]
                assert slot == window - 1 - last[::-1].index(t)
                got[piece.object_id][t] = tuple(row[:3])
        settled = now_settled
        assert rig.pushed[session] - released <= 5 * window + 2 * max(48, 2 * window)
        if settled == count:
            break
    assert settled == count
    for key, boxes in tracks.items():
        wanted = any(boxes) and plain_schedule.segment(boxes, shape, made_up_extent, recrop, window)
        assert got[key] == (wanted or [None] * count)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_nearest_indices_are_pillows(inputs, outputs):
    ramp = Image.fromarray(np.arange(inputs, dtype=np.int32)[None])
    wanted = np.asarray(ramp.resize((outputs, 1), Image.NEAREST))[0]
    assert _native.compute_nearest_indices(inputs, outputs) == wanted.tolist()


BOX = (20, 30, 30, 40)


def recorded(rig, count, ids=(1,), **options):
    session = rig.open(**options)
    for _ in range(count):
        rig.push(session, dict.fromkeys(ids, BOX))
    rig.finish(session)
    return session


def test_a_second_pass_waits_only_for_its_own_window():
    rig = Rig()
    recorded(rig, 72, ids=(1, 2))
    order = [(task.first_frame, task.object_id, task.pass_number) for task in rig.run()]
    assert order == [(start, key, n) for start in (0, 24, 48) for key in (1, 2) for n in (1, 2)]


def test_a_video_of_known_length_starts_with_its_first_window():
    for length, ready in ((0, False), (30, True)):
        rig = Rig()
        session = rig.open(length=length)
        for _ in range(24):
            rig.push(session, {1: BOX})
        assert bool(rig.scheduler.pop_job(0)) == ready


def test_a_second_pass_is_skipped_where_its_crops_stay_or_barely_move():
    def passes(extent, **options):
        rig = Rig()
        recorded(rig, 24, **options)
        return len(rig.run(extent=lambda *_: extent))

    assert passes((6, 6, 9, 9)) == 1
    assert passes((5, 5, 16, 15)) == 2
    assert passes((5, 5, 16, 15), recrop_tolerance=0.1) == 1
    assert passes((0, 0, 20, 20), recrop_tolerance=0.1) == 2


def first_crops(boxes, **options):
    rig = Rig((700, 700))
    session = rig.open(**options)
    for box in boxes:
        rig.push(session, {1: box})
    rig.finish(session)
    return crops_of(rig.scheduler.pop_job(0))[: len(boxes)]


def test_steady_crops_keep_even_motion_and_damp_a_jump():
    even = [(200 + 3 * t, 100 + 8 * t, 300 + 5 * t, 200 + 8 * t) for t in range(24)]
    exact = first_crops(even)
    np.testing.assert_array_equal(first_crops(even, crop_rule=_native.CropRule.smoothed), exact)
    even[12] = (*even[12][:3], even[12][3] + 40)
    assert np.abs(first_crops(even) - exact).max() == 32
    assert np.abs(first_crops(even, crop_rule=_native.CropRule.smoothed) - exact).max() <= 5


@given(st.integers(0, 10**6), st.integers(1, 24), st.sampled_from([0, 24]))
def test_a_steady_crop_holds_its_box_however_that_jumps(seed, count, stride):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 450, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(1, 250, (count, 2))])
    crops = first_crops(boxes.tolist(), crop_rule=_native.CropRule.smoothed, stride=stride)
    assert (crops[:, :2] <= boxes[:, :2]).all()
    assert (crops[:, :2] + crops[:, 2:] >= boxes[:, 2:]).all()


def test_sessions_take_turns():
    rig = Rig()
    busy, quiet = recorded(rig, 24, range(1, 9), recrop=False), recorded(rig, 48, recrop=False)
    assert [task.session for task in rig.run(5)] == [busy, quiet, busy, quiet, busy]


def test_a_batch_shares_its_frames():
    rig = Rig(batch=8)
    recorded(rig, 24, range(1, 6))
    job = rig.scheduler.pop_job(0)
    assert len(job.tasks) == 4
    assert sum(count for *_, count in job.copies) == 24 * (60 * 80 * 3 + 4 * 100)


def test_a_batch_that_outgrows_the_staging_buffer_is_split():
    rig = Rig((720, 720), batch=4)
    sessions = [recorded(rig, 24) for _ in range(4)]
    first, second = rig.scheduler.pop_job(0), rig.scheduler.pop_job(0)
    assert [task.session for task in first.tasks + second.tasks] == sessions and len(
        first.tasks
    ) == 2


def test_stills_and_clips_never_share_a_job():
    rig, lengths = Rig(batch=4), [1, 1, 24, 1, 24, 24, 1]
    for length in lengths:
        recorded(rig, length)
    jobs = [
        [task.length for task in job.tasks] for job in iter(lambda: rig.scheduler.pop_job(0), None)
    ]
    assert all(len(set(job)) == 1 for job in jobs) and jobs[0] == [1, 1]
    assert sorted(itertools.chain(*jobs)) == sorted(lengths)


def test_priorities():
    rig = Rig()
    session = rig.open(stride=2, recrop=False)
    rig.scheduler.set_priority(session, 3, 5)
    rig.scheduler.set_priority(session, 1, -1)
    for _ in range(2):
        rig.push(session, dict.fromkeys((1, 2, 3), BOX))
    assert [task.object_id for task in rig.run()] == [3, 2, 1]


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(0, 12), st.booleans())
def test_a_live_session_answers_each_sighting_once_and_never_falls_behind(
    seed, stride, ahead, shed
):
    rng, rig = random.Random(seed), Rig()
    session = rig.open(stride=stride, lookahead=ahead, expire_after=5, shed_load=shed)
    rig.scheduler.set_priority(session, 1, 1)
    tracks = {1: [BOX] * 300} | {key: random_boxes(rng, 300, (60, 80)) for key in (2, 3)}
    answers = []
    for t in range(300):
        rig.push(session, {key: boxes[t] for key, boxes in tracks.items()})
        if t == 299:
            rig.finish(session)
        overloaded = shed and t < 299
        rig.run(int(t % 13 == 0) if overloaded else 10**6)
        pieces, settled, _ = rig.scheduler.pop_results(session)
        assert t + 1 - settled <= (80 if shed else stride - 1 + ahead)
        assert shed or not any(piece.shed_flags for piece in pieces)
        answers += [(piece.object_id, frame) for piece in pieces for frame in range(*piece.frames)]
    assert settled == 300 and len(set(answers)) == len(answers)
    assert {(key, t) for key in tracks for t, box in enumerate(tracks[key]) if box} <= set(answers)
