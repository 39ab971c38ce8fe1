"""The mask of frame t is a bar at column t, so each decoded mask identifies its frame."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest

import runtime
from tests.support.files import encode_rle, save_coco, save_images, save_video
from tests.support.reading import get_error_message, parse_suggested_options

FRAME_COUNT = 20
BARS = np.eye(FRAME_COUNT, 32, dtype=bool)[:, None].repeat(16, axis=1)
FRAMES = BARS[..., None] * np.full(3, 255, np.uint8)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairing")
    return {
        "video": save_video(root / "v.mp4", FRAMES),
        "from 0": save_images(root / "from0", FRAMES, "frame_{:04d}.png"),
        "from 1": save_images(root / "from1", FRAMES, [f"{t + 1}.png" for t in range(FRAME_COUNT)]),
    }


def save_masks(directory, frame_indices, name=str):
    return save_images(
        directory, BARS[list(frame_indices)], [f"{name(t)}.png" for t in frame_indices]
    )


def assert_pairs(frames, masks, frame_indices, **options):
    clip = runtime.open_clip(frames, masks, **options)
    actual = [(frame[0, :, 0].argmax(), visible[0].argmax()) for frame, visible in clip]
    assert actual == [(t, t) for t in frame_indices]


def make_hash(t, length):
    return hashlib.md5(str((497, t)).encode()).hexdigest()[:length]


NAMES = {
    "from 0": str,
    "from 1": lambda t: f"{t + 1:05d}",
    "large offset": lambda t: f"m{t + 500}",
    "a constant number last": lambda t: f"mask_{t}_cam2",
    "two suffixes": lambda t: f"frame_{t:04d}.jpg",
    "Label Studio": lambda t: f"{make_hash(t, 8)}-frame_{t:04d}",
    "Roboflow": lambda t: f"frame_{t:04d}_jpg.rf.{make_hash(t, 32)}",
    "timestamps": lambda t: str(round(1700000000 + t * 0.05, 2)),
}


@pytest.mark.parametrize("source", ["video", "from 0", "from 1"])
@pytest.mark.parametrize("form", NAMES)
def test_dense_masks_pair_under_any_naming_scheme(tmp_path, sources, source, form):
    rows = [(t, {"segmentation": encode_rle(mask)}) for t, mask in enumerate(BARS)]
    coco_path = save_coco(
        tmp_path / "a.json", [f"{NAMES[form](t)}.jpg" for t in range(FRAME_COUNT)], rows
    )
    for masks in (save_masks(tmp_path / "m", range(FRAME_COUNT), NAMES[form]), coco_path):
        assert_pairs(sources[source], masks, range(FRAME_COUNT))
        assert_pairs(sources[source], masks, range(3, 12, 4), start=3, stop=12, every=4)


@pytest.mark.parametrize("source", ["video", "from 0"])
@pytest.mark.parametrize(
    "frame_indices",
    [range(0, 20, 5), range(4, 20, 5), range(2, 12, 3), range(7), range(12, 20)],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"every": 3}, {"start": 9, "stop": 14}], ids=str)
def test_suggested_options_pair_sparse_masks(tmp_path, sources, source, frame_indices, options):
    masks = save_masks(tmp_path, frame_indices)
    if (source, frame_indices, options) == ("video", range(7), {"every": 3}):
        return assert_renumbered(sources[source], masks)
    suggested = parse_suggested_options(
        get_error_message(masks, sources[source], "is missing", **options)
    )
    retained = {
        name: x for name, x in options.items() if name == "every" or "start" not in suggested
    }
    assert_pairs(sources[source], masks, frame_indices, **retained | suggested)


def assert_renumbered(video, masks):
    """Seven masks numbered from 0 pair in order with the seven selected frames."""
    clip = runtime.open_clip(video, masks, every=3)
    assert [visible[0].argmax() for _, visible in clip] == list(range(7))


@pytest.mark.parametrize(("first", "step"), [(1.8, 0.1), (1, 0.05)])
def test_timestamp_fraction_is_not_a_frame_number(tmp_path, first, step):
    timestamps = [str(round(first + t * step, 2)) for t in range(10)]
    for name, names in {"counted": range(10), "stamped": timestamps}.items():
        save_images(tmp_path / name, FRAMES[:10], [f"{x}.png" for x in names])
    assert_pairs(tmp_path / "stamped", tmp_path / "counted", range(10))
    assert_pairs(tmp_path / "counted", tmp_path / "stamped", range(10))


def test_sparse_masks_that_count_from_1(tmp_path, sources):
    masks = save_masks(tmp_path / "a", range(0, 20, 5), NAMES["from 1"])
    assert_pairs(sources["video"], masks, range(0, 20, 5), every=5)
    masks = save_masks(tmp_path / "b", range(4, 20, 5), NAMES["from 1"])
    suggested = parse_suggested_options(get_error_message(masks, sources["video"], every=5))
    assert_pairs(sources["video"], masks, range(4, 20, 5), **suggested)


def test_ambiguous_numbering_requires_first_frame(tmp_path, sources):
    masks = save_masks(tmp_path, range(3, 15))
    get_error_message(masks, sources["video"], "from 0 or from 1.*--first-frame", start=5, stop=9)
    assert_pairs(sources["video"], masks, range(5, 9), start=5, stop=9, first_frame=0)


def test_numbering_offset_is_reported(tmp_path, sources):
    masks = save_masks(tmp_path, range(FRAME_COUNT), lambda t: t + 7)
    message = get_error_message(
        masks, sources["from 0"], "frames count from 0, and the masks from 7"
    )
    assert_pairs(sources["from 0"], masks, range(FRAME_COUNT), **parse_suggested_options(message))


@pytest.mark.parametrize("source", ["video", "from 0", "from 1"])
@pytest.mark.parametrize("form", ["from 0", "from 1", "large offset", "Roboflow", "timestamps"])
def test_missing_mask_raises_instead_of_shifting(tmp_path, sources, source, form):
    masks = save_masks(tmp_path, [t for t in range(FRAME_COUNT) if t != 8], NAMES[form])
    assert "19 masks" in get_error_message(masks, sources[source])


@pytest.mark.parametrize("frame_indices", [range(0, 20, 5), range(0, 20, 3), range(12)], ids=str)
def test_suggested_options_pair_a_short_array(tmp_path, sources, frame_indices):
    np.save(path := tmp_path / "m.npy", BARS[list(frame_indices)])
    assert_pairs(
        sources["video"],
        path,
        frame_indices,
        **parse_suggested_options(get_error_message(path, sources["video"])),
    )


def test_size_error_reports_pixel_aspect(tmp_path):
    video = save_video(tmp_path / "v.mp4", FRAMES, aspect=Fraction(2))
    get_error_message(
        save_images(tmp_path / "wide", BARS.repeat(2, axis=2)), video, "32 x 16 .*aspect 2"
    )
    assert_pairs(video, save_images(tmp_path / "stored", BARS), range(FRAME_COUNT))
