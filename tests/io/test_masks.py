import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from runtime import InputError, open_clip
from runtime.runs import require_id_map
from tests.support import moving_discs
from tests.support.files import (
    DAVIS_PALETTE,
    save_16_bit_pngs,
    save_images,
    save_stack,
    save_video,
    to_palette_image,
)
from tests.support.reading import assert_reads, get_error_message

FRAMES, IDS = moving_discs(6, 2, (120, 160))
IDS[3] = 0
MASKS_1, MASKS_2 = IDS == 1, IDS == 2
WHITE = MASKS_1 * np.uint8(255)
COLORS = np.array(DAVIS_PALETTE, np.uint8).reshape(-1, 3)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return save_images(tmp_path_factory.mktemp("data") / "clip", FRAMES)


def blur_mask(mask, radius=1.5):
    return Image.fromarray(mask * np.uint8(255)).filter(ImageFilter.GaussianBlur(radius))


def resample(values, method):
    """Upscale 3x with the nearest filter, then resize to 2/3 and back to 1x with `method`."""
    large = Image.fromarray(values).resize((480, 360), Image.NEAREST)
    return np.asarray(large.resize((107, 80), method).resize((160, 120), method))


def round_trip_jpeg(mask):
    Image.fromarray(mask * np.uint8(255)).save(stored := io.BytesIO(), "JPEG", quality=70)
    return Image.open(stored)


def to_white_first_palette(gray):
    """Palettize as GIF tools do: only this frame's levels, brightest first."""
    levels, indices = np.unique(255 - np.asarray(gray), return_inverse=True)
    return to_palette_image(indices.reshape(gray.size[::-1]), (255 - levels).repeat(3).tolist())


def tint(gray, color=(255, 0, 0)):
    return (np.asarray(gray)[..., None] / 255 * color).astype(np.uint8)


def set_transparent_index(image):
    image.info["transparency"] = 0
    return image


ONE_OBJECT = {
    "0 and 1": lambda t: MASKS_1[t].astype(np.uint8),
    "0 and 255": lambda t: WHITE[t],
    "1-bit": lambda t: MASKS_1[t],
    "16-bit": lambda t: MASKS_1[t] * np.uint16(65535),
    "RGB": lambda t: tint(WHITE[t], (255, 255, 255)),
    "red": lambda t: tint(WHITE[t]),
    "opaque RGBA": lambda t: Image.fromarray(WHITE[t]).convert("RGBA"),
    "alpha over a photo": lambda t: np.dstack([FRAMES[t], WHITE[t]]),
    "alpha over white": lambda t: np.dstack([255 + 0 * WHITE[t], WHITE[t]]),
    "half-transparent": lambda t: np.dstack([FRAMES[t], WHITE[t] // 2]),
    "palette 0 and 1": lambda t: to_palette_image(MASKS_1[t]),
    "0 and 255 under a palette": lambda t: to_palette_image(WHITE[t]),
    "palette with no colors": lambda t: to_palette_image(MASKS_1[t], [0] * 768),
    "palette, black first": lambda t: to_palette_image(MASKS_1[t], [0, 0, 0, 255, 255, 255]),
    "palette, white first": lambda t: to_palette_image(~MASKS_1[t], [255, 255, 255, 0, 0, 0]),
    "gray palette": lambda t: Image.fromarray(WHITE[t]).convert("P"),
    "web palette": lambda t: Image.fromarray(WHITE[t]).convert("RGB").convert("P"),
    "optimized": lambda t: (
        MASKS_1[t],
        WHITE[t],
        to_white_first_palette(Image.fromarray(WHITE[t])),
    )[t % 3],
}
SOFT_OBJECT = {
    "soft": lambda t: blur_mask(MASKS_1[t]),
    "barely soft": lambda t: blur_mask(MASKS_1[t], 0.5),
    "soft 16-bit": lambda t: np.asarray(blur_mask(MASKS_1[t])).astype(np.uint16) * 257,
    "very soft": lambda t: blur_mask(MASKS_1[t], 2),
    "soft in one frame": lambda t: WHITE[t] if t else blur_mask(MASKS_1[t]),
    "soft, at half brightness": lambda t: np.asarray(blur_mask(MASKS_1[t])) // 2,
    "red in the web palette": lambda t: Image.fromarray(tint(blur_mask(MASKS_1[t], 1))).convert(
        "P"
    ),
    "enlarged by Lanczos": lambda t: resample(WHITE[t], Image.LANCZOS),
    "enlarged bilinearly": lambda t: resample(WHITE[t], Image.BILINEAR),
    "soft red": lambda t: tint(blur_mask(MASKS_1[t])),
    "soft alpha": lambda t: np.dstack([FRAMES[t], blur_mask(MASKS_1[t])]),
    "JPEG round trip": lambda t: round_trip_jpeg(MASKS_1[t]),
    "palettized image": lambda t: to_white_first_palette(round_trip_jpeg(MASKS_1[t])),
    "palettized in one palette": lambda t: blur_mask(MASKS_1[t]).convert("P"),
}
VOID = np.where((np.arange(160) == 2) & (IDS == 0), 255, IDS).astype(np.uint8)
TWO_OBJECTS = {
    "gray ids": (lambda t: IDS[t], (1, 2)),
    "gray ids with void": (lambda t: VOID[t], (1, 2)),
    "DAVIS with void": (lambda t: to_palette_image(VOID[t]), (1, 2)),
    "DAVIS's gray ids": (lambda t: to_palette_image(IDS[t] * 7), (7, 14)),
    "DAVIS, transparent": (lambda t: set_transparent_index(to_palette_image(IDS[t])), (1, 2)),
    "DAVIS, blank as gray": (
        lambda t: to_palette_image(IDS[t]) if IDS[t].any() else IDS[t],
        (1, 2),
    ),
    "DAVIS as RGB": (lambda t: COLORS[VOID[t]], (1, 2)),
    "other colors": (
        lambda t: np.array([[0, 0, 0], [0, 9, 250], [250, 9, 0]], np.uint8)[IDS[t]],
        (1, 2),
    ),
    "paletted, then gray": (lambda t: IDS[t] if t else to_palette_image(IDS[t]), (1, 2)),
    "gray, then paletted": (lambda t: to_palette_image(IDS[t]) if t else IDS[t], (1, 2)),
    "paletted, then RGB": (lambda t: COLORS[IDS[t]] if t else to_palette_image(IDS[t]), (1, 2)),
    "MOTS": (lambda t: np.where(VOID[t] == 255, 10000, IDS[t] * np.uint16(1001)), (1001, 2002)),
}


@pytest.mark.parametrize("form", [*ONE_OBJECT, *SOFT_OBJECT])
def test_single_object_images(tmp_path, frames, form):
    save_images(tmp_path, map({**ONE_OBJECT, **SOFT_OBJECT}[form], range(6)))
    assert_reads(tmp_path, frames, {1: MASKS_1}, 0.03 * (form in SOFT_OBJECT))


@pytest.mark.parametrize("images", [WHITE, tint(WHITE, (255, 255, 255)), tint(WHITE)])
def test_jpeg_is_never_decoded_as_ids(tmp_path, frames, images):
    assert_reads(save_images(tmp_path, images, "{:05d}.jpg"), frames, {1: MASKS_1}, 0.06)
    with pytest.raises(InputError, match="destroys ids"):
        open_clip(frames, tmp_path, mask_kind="ids")


@pytest.mark.parametrize("form", TWO_OBJECTS)
def test_id_maps(tmp_path, frames, form):
    make_image, ids = TWO_OBJECTS[form]
    assert_reads(
        save_images(tmp_path, map(make_image, range(6))),
        frames,
        dict(zip(ids, (MASKS_1, MASKS_2), strict=True)),
    )


@settings(max_examples=30)
@given(st.lists(st.integers(1, 254), min_size=1, max_size=40, unique=True), st.booleans())
def test_arbitrary_ids_round_trip(tmp_path_factory, frames, ids, palette):
    blocks = np.random.default_rng(ids).choice([0] * len(ids) + ids, (6, 12, 16)).astype(np.uint8)
    maps = blocks.repeat(10, axis=1).repeat(10, axis=2)
    directory = save_images(
        tmp_path_factory.mktemp("ids"), map(to_palette_image, maps) if palette else maps
    )
    assert_reads(directory, frames, {object_id: maps == object_id for object_id in ids})


def test_ambiguous_levels_require_mask_kind(tmp_path, frames):
    save_images(tmp_path, np.array([0, 255, 128], np.uint8)[IDS])
    with pytest.raises(InputError, match=r"128, 255 .* --mask-kind"):
        open_clip(frames, tmp_path)
    assert_reads(tmp_path, frames, {255: MASKS_1, 128: MASKS_2}, mask_kind="ids")
    assert_reads(tmp_path, frames, {1: MASKS_1 | MASKS_2}, mask_kind="binary")


@pytest.mark.parametrize("images", [IDS, list(map(to_palette_image, IDS))])
def test_binary_kind_merges_ids(tmp_path, frames, images):
    assert_reads(save_images(tmp_path, images), frames, {1: MASKS_1 | MASKS_2}, mask_kind="binary")


@pytest.mark.parametrize(
    ("images", "name", "message"),
    [
        (0 * IDS, "{:05d}.png", "empty in every frame"),
        (IDS, "{:05d}.jpg", "nearly black"),
        (COLORS[IDS] // 128 * 255, "{:05d}.jpg", "several colors"),
        (FRAMES, "{:05d}.png", "ambiguous"),
        (WHITE[:5], "{:05d}.png", "5 masks for 6 frames.* 00005 is missing"),
        ([*WHITE, WHITE[0]], "{:05d}.png", "no frame for mask 00006"),
        (WHITE[:, :100], "{:05d}.png", "160 x 100.* 160 x 120"),
        (WHITE.transpose(0, 2, 1), "{:05d}.png", "rotated by 90 degrees"),
    ],
)
def test_invalid_masks_raise(tmp_path, frames, images, name, message):
    with pytest.raises(InputError, match=message):
        open_clip(frames, save_images(tmp_path, images, name))


@pytest.mark.parametrize("ids", [(1, 2), (2, 1), (1, 5), (5, 200), (100, 101), (128, 255)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float32])
@pytest.mark.parametrize("method", [cv2.INTER_LINEAR, cv2.INTER_CUBIC])
def test_interpolated_ids_raise_for_any_dtype(tmp_path, frames, ids, dtype, method):
    small = np.array([0, *ids], np.float32)[IDS[:, ::2, ::2]]
    large = np.stack([cv2.resize(x, (160, 120), interpolation=method) for x in small])
    np.save(
        tmp_path / "m.npy",
        large if dtype is np.float32 else large.clip(0, 255).round().astype(dtype),
    )
    get_error_message(tmp_path / "m.npy", frames, "ambiguous.*--mask-kind binary")


def test_interpolation_is_detected_on_small_objects_and_palette_indices(tmp_path, frames):
    small = np.zeros((60, 80), np.uint8)
    small[2:58, 2:70:4], small[20:28, 72:78] = 1, 2
    large = cv2.resize(small, (160, 120), interpolation=cv2.INTER_LINEAR)
    get_error_message(save_images(tmp_path / "gray", [large] * 6), frames, "soft edges")
    get_error_message(
        save_images(tmp_path / "palette", [to_palette_image(large)] * 6), frames, "interpolated"
    )


@pytest.mark.parametrize("palette", [False, True])
def test_thin_objects_are_decoded_as_ids(tmp_path, frames, palette):
    ids = np.zeros_like(IDS)
    ids[:, 20:100, 60:90], ids[:, 20:100, 59], ids[:, :, 120], ids[:, 5, 5] = 7, 3, 4, 9
    save_images(tmp_path, map(to_palette_image, ids) if palette else ids)
    assert_reads(tmp_path, frames, {object_id: ids == object_id for object_id in (3, 4, 7, 9)})
    require_id_map(ids[0])


@pytest.mark.parametrize("radius", [0.4, 1, 3])
def test_require_id_map_rejects_soft_mask(radius):
    with pytest.raises(InputError, match="soft edges"):
        require_id_map(np.asarray(blur_mask(MASKS_1[0], radius)))


SHADE = 130 + 110 * np.sin(np.arange(160) / 5)[:, None] * (1, 0.8, 0.6)
SPOTS = (
    np.where(np.random.default_rng(0).random((120, 160, 1)) < 0.15, 30, 230)
    + np.arange(160)[:, None] % 9
)
RED_AND_GREEN = np.array([[9, 9, 9, 0], [255, 0, 0, 255], [0, 255, 0, 255]], np.uint8)[IDS]
BLACK_AND_RED = np.array([[9, 9, 9, 0], [0, 0, 0, 255], [255, 0, 0, 255]], np.uint8)[IDS]
AMBIGUOUS = {
    "cut-out": ((SHADE * MASKS_1[..., None]).astype(np.uint8), "nonzero", {1: MASKS_1}),
    "spotted cut-out": (
        (SPOTS * MASKS_1[..., None]).repeat(3, -1).astype(np.uint8),
        "nonzero",
        {1: MASKS_1},
    ),
    "two colors on transparency": (RED_AND_GREEN, "ids", {1: MASKS_2, 2: MASKS_1}),
    "a drawing on transparency": (RED_AND_GREEN, "alpha", {1: MASKS_1 | MASKS_2}),
    "black and red on transparency": (BLACK_AND_RED, "ids", {1: MASKS_1, 2: MASKS_2}),
    "half and full brightness": (
        np.array([0, 127, 255], np.uint8)[IDS],
        "ids",
        {127: MASKS_1, 255: MASKS_2},
    ),
    "0/1 and 0/255 files": ([*WHITE[:2], *MASKS_1[2:].astype(np.uint8)], "binary", {1: MASKS_1}),
    "paletted and 0/255 files": (
        [to_palette_image(MASKS_1[0]), *WHITE[1:]],
        "nonzero",
        {1: MASKS_1},
    ),
    "a color map": (
        np.array([[68, 1, 84], [253, 231, 37]], np.uint8)[MASKS_1 * 1],
        "binary",
        {1: MASKS_1},
    ),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_suggested_mask_kind_decodes_correctly(tmp_path, frames, form):
    images, kind, expected = AMBIGUOUS[form]
    get_error_message(save_images(tmp_path, images), frames, f"--mask-kind {kind}")
    assert_reads(tmp_path, frames, expected, mask_kind=kind)


@pytest.mark.parametrize("second", [(128, 128, 128), (255, 120, 0), (0, 255, 0)])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_two_objects_with_soft_edges_are_not_merged(tmp_path, frames, second, suffix):
    images = [
        np.maximum(tint(blur_mask(one, 1), (255,) * 3), tint(blur_mask(two, 1), second))
        for one, two in zip(MASKS_1, MASKS_2, strict=True)
    ]
    get_error_message(save_images(tmp_path, images, "{:05d}." + suffix), frames, "several colors")


IDS_16_BIT = np.array([0, 1001, 1002], np.uint16)[IDS]
FORMATS_16_BIT = {
    "RGB PNG": lambda x: save_16_bit_pngs(x, IDS_16_BIT[..., None].repeat(3, -1)),
    "red PNG": lambda x: save_16_bit_pngs(x, IDS_16_BIT[..., None] * np.array([1, 0, 0])),
    "gray and alpha PNG": lambda x: save_16_bit_pngs(
        x, np.stack([IDS_16_BIT, IDS_16_BIT | 65535], -1)
    ),
    "RGB TIFF": lambda x: save_with_opencv(x, IDS_16_BIT[..., None].repeat(3, -1), "tif"),
    "PPM": lambda x: save_with_opencv(x, IDS_16_BIT[..., None].repeat(3, -1), "ppm"),
    "PGM": lambda x: save_with_opencv(x, IDS_16_BIT, "pgm"),
    "32-bit TIFF": lambda x: save_images(x, IDS_16_BIT.astype(np.int32), "{:05d}.tif"),
    "float TIFF": lambda x: save_images(x, IDS_16_BIT.astype(np.float32), "{:05d}.tif"),
    "stack": lambda x: save_stack(x / "m.tif", IDS_16_BIT),
    "video": lambda x: save_video(x / "m.mkv", IDS_16_BIT, "ffv1", "gray16le", source="gray16le"),
    "RGB video": lambda x: save_video(
        x / "m.mov", IDS_16_BIT[..., None].repeat(3, -1), "png", "rgb48be", source="rgb48le"
    ),
}


def save_with_opencv(directory, images, suffix):
    for index, image in enumerate(images):
        assert cv2.imwrite(str(directory / f"{index:05d}.{suffix}"), image)
    return directory


@pytest.mark.parametrize("form", FORMATS_16_BIT)
def test_16_bit_ids_in_any_container(tmp_path, frames, form):
    assert_reads(FORMATS_16_BIT[form](tmp_path), frames, {1001: MASKS_1, 1002: MASKS_2})


def test_16_bit_colors(tmp_path, frames):
    assert_reads(
        save_16_bit_pngs(tmp_path, COLORS[IDS] * np.uint16(257)), frames, {1: MASKS_1, 2: MASKS_2}
    )
    get_error_message(
        save_16_bit_pngs(tmp_path, IDS_16_BIT[..., None] * np.array([1, 2, 3])), frames, "16 bits"
    )


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("m.mov", "prores_ks", "yuva444p10le"),
        ("m.mov", "qtrle", "argb"),
        ("m.mov", "png", "rgba"),
        ("m.mkv", "ffv1", "yuva420p"),
        ("m.webm", "libvpx-vp9", "yuva420p"),
    ],
)
@pytest.mark.parametrize(
    "background", [SHADE * MASKS_1[..., None], 0 * FRAMES + 255], ids=["cut", "white"]
)
def test_alpha_in_video(tmp_path, frames, name, codec, pixels, background):
    images = np.concatenate([background.astype(np.uint8), WHITE[..., None]], -1)
    path = save_video(tmp_path / name, images, codec, pixels, source="rgba")
    assert_reads(path, frames, {1: MASKS_1}, 0.01)


@pytest.mark.parametrize("suffix", ["tif", "png", "webp", "gif"])
def test_multi_page_masks(tmp_path, frames, suffix):
    path = save_stack(tmp_path / f"m.{suffix}", COLORS[IDS], lossless=True)
    assert_reads(path, frames, {1: MASKS_1, 2: MASKS_2})
    assert_reads(path, frames, {1: MASKS_1[1::2], 2: MASKS_2[1::2]}, start=1, every=2)
    get_error_message(tmp_path, frames, "stack of 6 images: pass the file")


def test_other_names_pair_by_number_or_in_order(tmp_path, frames):
    assert_reads(save_images(tmp_path / "a", WHITE, "mask_{}.png"), frames, {1: MASKS_1})
    assert_reads(save_images(tmp_path / "b", WHITE, "10{}.png"), frames, {1: MASKS_1})


def test_sparse_masks(tmp_path, frames):
    save_images(tmp_path / "dense", WHITE)
    for t in (0, 2, 4):
        save_images(tmp_path / "sparse", WHITE[t : t + 1], f"{t:05d}.png")
    video = save_video(tmp_path / "v.mp4", FRAMES)
    for source in (frames, video):
        with pytest.raises(InputError, match="--every 2"):
            open_clip(source, tmp_path / "sparse")
        for directory in ("dense", "sparse"):
            assert_reads(tmp_path / directory, source, {1: MASKS_1[::2]}, every=2)
    (tmp_path / "dense" / "00002.png").rename(tmp_path / "dense" / "00006.png")
    with pytest.raises(InputError, match="after 00001 is missing"):
        open_clip(video, tmp_path / "dense")


def test_per_object_directories_may_overlap(tmp_path, frames):
    save_images(tmp_path / "ids" / "000", map(to_palette_image, MASKS_1))
    save_images(tmp_path / "ids" / "012", map(to_palette_image, IDS > 0))
    assert_reads(tmp_path / "ids", frames, {0: MASKS_1, 12: IDS > 0})
    save_images(tmp_path / "names" / "dog", MASKS_2)
    save_images(tmp_path / "names" / "cat", MASKS_1)
    assert_reads(tmp_path / "names", frames, {1: MASKS_1, 2: MASKS_2})


@pytest.mark.parametrize(
    "array",
    [
        MASKS_1,
        WHITE,
        MASKS_1 * 0.8 + 0.1,
        MASKS_1 * 9.0 - 4,
        MASKS_1 * 2 - 1,
        np.where(MASKS_1, 0.501, 0.5),
        np.stack([np.asarray(blur_mask(mask, 0.5)) for mask in MASKS_1]) / 255,
        np.where(MASKS_1, 1, -1024.0) * np.linspace(0.5, 9, 160),
        np.where(MASKS_1, 0.3, np.arange(6)[:, None, None] - 6.0).astype(np.float16),
        np.where(MASKS_1, 1, np.where(MASKS_2, -100, 0)),
        np.where(MASKS_1, np.linspace(0.5, 9, 160), np.where(MASKS_2, -7.5, 0)),
        MASKS_1[:, None],
        MASKS_1[..., None],
        np.asfortranarray(MASKS_1),
    ],
)
def test_arrays_of_one_object(tmp_path, frames, array):
    np.save(tmp_path / "m.npy", array)
    assert_reads(tmp_path / "m.npy", frames, {1: MASKS_1})


def test_arrays_of_several_objects(tmp_path, frames):
    np.savez_compressed(tmp_path / "a.npz", labels=IDS.astype(">i4"), fps=30)
    np.savez(tmp_path / "b.npz", **{"1": MASKS_1, "2": MASKS_2})
    (tmp_path / "each").mkdir()
    for t, ids in enumerate(IDS):
        np.save(tmp_path / "each" / f"{t:05d}.npy", ids.astype(float))
    for name in ("a.npz", "b.npz", "each"):
        assert_reads(tmp_path / name, frames, {1: MASKS_1, 2: MASKS_2})


@pytest.mark.parametrize("white", [1, 5, 255])
def test_floats_that_overshoot_are_not_logits(tmp_path, frames, white):
    masks = [resample(mask * np.float32(white), Image.BICUBIC) for mask in MASKS_1]
    assert np.min(masks) < 0
    np.save(tmp_path / "m.npy", masks)
    assert_reads(tmp_path / "m.npy", frames, {1: MASKS_1}, 0.03)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
def test_negative_backgrounds(tmp_path, frames, dtype):
    path = tmp_path / "m.npy"
    np.save(path, np.array([-1, 1, 2], dtype)[IDS])
    assert_reads(path, frames, {1: MASKS_1, 2: MASKS_2})
    np.save(path, np.array([-1, 0, 1], dtype)[IDS])
    get_error_message(path, frames, "use 0 for the background")
    np.save(path, np.array([-1, 1, 2], dtype)[IDS] - (np.arange(160) == 0))
    get_error_message(path, frames, "use 0 for the background")


def test_ids_divided_by_255_are_not_probabilities(tmp_path, frames):
    np.save(tmp_path / "m.npy", IDS / np.float32(255))
    get_error_message(tmp_path / "m.npy", frames, "--mask-kind ids")
    assert_reads(tmp_path / "m.npy", frames, {1: MASKS_1, 2: MASKS_2}, mask_kind="ids")


def test_object_limit_applies_per_frame(tmp_path, frames):
    cells = np.arange(1, 51, dtype=np.uint16).reshape(5, 10).repeat(24, 0).repeat(16, 1)
    churn = save_images(tmp_path / "churn", [cells + 50 * t for t in range(24)])
    assert open_clip(churn, churn).masks.ids == list(range(1, 1201))
    too_many_ids = np.arange(1, 1201, dtype=np.uint16).reshape(30, 40).repeat(4, 0).repeat(4, 1)
    get_error_message(
        save_images(tmp_path / "crowd", [too_many_ids] * 6), frames, "1200 objects at once"
    )


def test_invalid_arrays_raise(tmp_path, frames):
    np.savez(tmp_path / "two.npz", a=MASKS_1, b=MASKS_2)
    np.save(tmp_path / "stack.npy", [MASKS_1, MASKS_2])
    np.save(tmp_path / "pickle.npy", np.empty((6, 120, 160), object))
    np.save(tmp_path / "short.npy", MASKS_1[:5])
    np.save(tmp_path / "cut.npy", MASKS_1)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    messages = {"two.npz": "a, b", "stack.npy": "id map", "pickle.npy": "object"}
    for name, message in {**messages, "short.npy": "5 masks", "cut.npy": "truncated"}.items():
        with pytest.raises(InputError, match=message):
            open_clip(frames, tmp_path / name)


def test_mask_videos(tmp_path, frames):
    lossy = save_video(tmp_path / "m.mp4", tint(WHITE, (255, 255, 255)), pixels="yuv420p")
    assert_reads(lossy, frames, {1: MASKS_1}, 0.01)
    assert_reads(
        save_video(tmp_path / "m.mkv", COLORS[IDS], "ffv1", "bgr0"),
        frames,
        {1: MASKS_1, 2: MASKS_2},
    )
