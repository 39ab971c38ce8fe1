import hashlib
import os
import uuid

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from runtime import InputError
from runtime.io.frames import Frames
from runtime.io.listing import natural_sort_key
from tests.support import moving_discs
from tests.support.files import save_16_bit_pngs, save_images, save_stack, save_video

FRAMES, IDS = moving_discs(12, shape=(45, 71))


def assert_reads(path, expected=FRAMES, tolerance=0, every=1):
    actual = np.stack(list(Frames(path, every)))
    assert actual.shape == expected.shape and actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).mean(axis=(1, 2, 3)).max() <= tolerance


def test_directory_with_mixed_suffixes_unrelated_files_and_unicode(tmp_path):
    directory = tmp_path / "café [take 2] %d"
    directory.mkdir()
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(
            directory / f"é [{index + 1}]{('.png', '.PNG', '.Bmp')[index % 3]}"
        )
    for unrelated_name in (".DS_Store", "._é [1].png", "Thumbs.db", "notes.txt"):
        (directory / unrelated_name).write_bytes(b"\0\1")
    (directory / "more.png").mkdir()
    assert_reads(directory)
    assert Frames(directory, 5).stems == ["é [1]", "é [6]", "é [11]"]


@given(st.lists(st.integers(0, 10**12), unique=True), st.text("ab _-²é"), st.integers(0, 6))
def test_natural_order_is_numeric(numbers, prefix, width):
    names = {f"{prefix}{number:0{width}d}x": number for number in numbers}
    assert [names[name] for name in sorted(names, key=natural_sort_key)] == sorted(numbers)


def test_grayscale_16_bit_and_alpha_images(tmp_path):
    gray = FRAMES[..., :1].repeat(3, axis=-1)
    assert_reads(save_images(tmp_path / "gray", FRAMES[..., 0]), gray)
    assert_reads(save_images(tmp_path / "deep", FRAMES[..., 0].astype(np.uint16) * 257), gray)
    assert_reads(save_images(tmp_path / "alpha", np.concatenate([FRAMES, FRAMES[..., :1]], -1)))
    assert_reads(tmp_path / "alpha" / "00003.png", FRAMES[3:4])


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(FRAMES, quarter_turns, axes=(1, 2))
    assert_reads(
        save_images(tmp_path, stored, "{}.JPG", exif=exif, quality=98, subsampling=0), tolerance=1.5
    )


@pytest.mark.parametrize(
    ("degrees", "mirror"),
    [(0, False), (90, False), (180, False), (-90, False), (0, True), (90, True)],
)
@pytest.mark.skipif(av.__version__ < "18", reason="PyAV 17 reads a rotation, but cannot write one")
def test_video_rotation(tmp_path, degrees, mirror):
    """A player rotates the stored frame counterclockwise by `degrees`, then mirrors it."""
    stored = np.rot90(FRAMES[:, :, ::-1] if mirror else FRAMES, -degrees // 90, axes=(1, 2))
    assert_reads(
        save_video(tmp_path / "clip.MP4", stored, rotation=(degrees, mirror)), tolerance=2.5
    )


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_variable_frame_rate_yields_each_frame_once(tmp_path, suffix):
    times = [0, 1, 2, 9, 10, 11, 30, 31, 33, 34, 50, 51]
    path = save_video(tmp_path / f"v{suffix}", FRAMES, times=times)
    assert_reads(path, tolerance=2.5)
    assert_reads(path, FRAMES[::5], tolerance=2.5, every=5)
    assert Frames(path, 5).stems == ["00000", "00005", "00010"]


def test_file_name_is_not_parsed_as_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_reads(
        save_video(tmp_path / "concat:a|b.mp4", FRAMES).relative_to(tmp_path), tolerance=2.5
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})],
)
@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_truncated_video_raises(tmp_path, name, options, fraction):
    noise = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8)
    path = save_video(tmp_path / name, noise, **options)
    assert len(Frames(path)) == 30
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(InputError, match="truncated"):
        Frames(path)


def test_unknown_codec_raises(tmp_path):
    path = save_video(tmp_path / "odd.avi", FRAMES, codec="mpeg4", pixels="yuv420p")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQ9"))
    with pytest.raises(InputError, match=r"odd\.avi has an unknown codec"):
        Frames(path)


def test_invalid_directory_raises(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        Frames(tmp_path / "nowhere")
    with pytest.raises(InputError, match="no images"):
        Frames(tmp_path)
    save_images(tmp_path, [FRAMES[0], FRAMES[1, :40]])
    with pytest.raises(InputError, match=r"frame 00001 .* 71 x 40"):
        list(Frames(tmp_path))
    os.truncate(tmp_path / "00001.png", 100)
    with pytest.raises(InputError, match=r"cannot read .*00001.png"):
        list(Frames(tmp_path))
    save_images(tmp_path, FRAMES[:1], "{:05d}.jpg")
    with pytest.raises(InputError, match="same stem"):
        Frames(tmp_path)


THERMAL_COUNTS = (7700 + np.arange(71) // 2 + 180 * IDS.astype(int)).astype(np.uint16)
THERMAL_FILES = {
    "PNG": lambda x: save_images(x, THERMAL_COUNTS),
    "RGB PNG": lambda x: save_16_bit_pngs(x, THERMAL_COUNTS[..., None].repeat(3, -1)),
    "32-bit TIFF": lambda x: save_images(x, THERMAL_COUNTS.astype(np.int32) - 7800, "{}.tif"),
    "float TIFF": lambda x: save_images(x, THERMAL_COUNTS / np.float32(25), "{}.tif"),
    "stack": lambda x: save_stack(x / "f.tif", THERMAL_COUNTS),
    "video": lambda x: save_video(
        x / "f.mkv", THERMAL_COUNTS, "ffv1", "gray16le", source="gray16le"
    ),
}


@pytest.mark.parametrize("form", THERMAL_FILES)
def test_thermal_counts_use_one_range_for_all_frames(tmp_path, form):
    gray = np.rint((THERMAL_COUNTS - THERMAL_COUNTS.min()) * (255 / np.ptp(THERMAL_COUNTS)))
    assert_reads(THERMAL_FILES[form](tmp_path), gray[..., None].repeat(3, -1), tolerance=0.1)


def test_stuck_pixels_do_not_reduce_thermal_contrast(tmp_path):
    stuck = THERMAL_COUNTS.copy()
    stuck[:, 0, 0], stuck[:, 1, 1] = 0, 65535
    first = next(iter(Frames(save_images(tmp_path, stuck))))
    assert first[IDS[0] == 1].min() > 200 and np.median(first[IDS[0] == 0]) < 50


@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_high_bit_depth_images_match_8_bit(tmp_path, white):
    assert_reads(save_16_bit_pngs(tmp_path, np.rint(FRAMES * (white / 255))))


def test_10_bit_video_preserves_colors(tmp_path):
    assert_reads(save_video(tmp_path / "v.mkv", FRAMES, "ffv1", "yuv444p10le"), tolerance=1)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp"])
def test_multi_page_frames(tmp_path, suffix):
    path = save_stack(tmp_path / f"f.{suffix}", FRAMES, lossless=True)
    assert_reads(path)
    assert_reads(path, FRAMES[::5], every=5)


def make_hash(t, length=8):
    return hashlib.md5(str(t).encode()).hexdigest()[:length]


NAME_PATTERNS = {
    "str(seconds)": lambda t: str(round(1700000000.8 + t * 0.05, 2)),
    "quarters": lambda t: f"cam2_{t / 4}s",
    "eighths from an odd start": lambda t: str(3.125 + t / 8),
    "unpadded sec.nsec": lambda t: "{}.{}".format(*divmod(5_800_000_000 + t * 50_000_000, 10**9)),
    "uneven sec.nsec": lambda t: "{}.{}".format(*divmod(5_912_345_671 + t * 33_333_335, 10**9)),
    "sec_nsec": lambda t: "{}_{}".format(*divmod(5_900_000_000 + t * 40_000_000, 10**9)),
    "a dotted counter": lambda t: f"take1.{t + 1}",
    "a time of day": lambda t: f"2024-05-01 12.30.{58 + t // 6:02d}.{t % 6 * 160:03d}",
    "Label Studio": lambda t: f"{make_hash(t)}-frame_{t}",
    "Roboflow": lambda t: f"frame_{t}_jpg.rf.{make_hash(t, 32)}",
    "a UUID first": lambda t: f"{uuid.UUID(make_hash(t, 32))}_{t}",
    "a hash last": lambda t: f"{t}_{make_hash(t, 12)}",
    "a word of hexadecimal letters": lambda t: f"face{t:02d}",
    "a prefix that changes": lambda t: f"{'img' if t < 5 else 'frame'}_{t}",
    "a label after the number": lambda t: f"{t}_{('cat', 'dog')[t % 2]}",
    "letters": lambda t: "abcdefghijkl"[t],
}


@pytest.mark.parametrize("form", NAME_PATTERNS)
def test_frame_order_is_inferred_from_names(tmp_path, form):
    assert_reads(
        save_images(tmp_path, FRAMES, [f"{NAME_PATTERNS[form](t)}.png" for t in range(12)])
    )


@pytest.mark.parametrize(
    "names",
    [
        ["left_1", "left_2", "right_1", "right_2"],
        ["1", "2", "2 (copy)", "3"],
        ["1", "01", "2", "3"],
        ["1", "2", "3", "preview"],
        ["a_10", "a_11", "b_1", "b_2"],
        ["1.5", "1.25"],
        [make_hash(t, 32) for t in range(4)],
    ],
)
def test_ambiguous_frame_order_raises(tmp_path, names):
    save_images(tmp_path, FRAMES[: len(names)], [f"{name}.png" for name in names])
    with pytest.raises(InputError, match="comes first"):
        Frames(tmp_path)


def test_concealed_decoding_error_raises(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (12, 96, 128, 3), np.uint8)
    path = save_video(tmp_path / "v.mp4", noise, pixels="yuv420p")
    with av.open(path) as video:
        packet = list(video.demux(video=0))[8]
    with path.open("r+b") as file:
        file.seek(packet.pos + packet.size // 2)
        file.write(b"\x55" * (packet.size // 2))
    with av.open(path) as video:
        assert sum(frame.is_corrupt for frame in video.decode(video=0)) > 0
    with pytest.raises(InputError, match="damaged at frame"):
        Frames(path)
    assert len(list(Frames(path, stop=2))) == 2


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv", "frames"])
def test_frame_range_selection(tmp_path, name):
    path = (save_images if name == "frames" else save_video)(tmp_path / name, FRAMES)
    frames = Frames(path, 2, 3, 8)
    assert frames.stems == ["00003", "00005", "00007"] and len(frames.all_stems) == 12
    assert np.abs(np.stack(list(frames)).astype(int) - FRAMES[3:8:2]).mean() < 2.5
    with pytest.raises(InputError, match="has 12 frames"):
        Frames(path, start=12)
