"""The kernels, with Triton's interpreted, against their twins; and those against other code."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import runtime
from runtime import _native
from runtime.backends.cpu_library import instruction_sets
from runtime.backends.cpu_stages import compiled_stages
from runtime.backends.device import Device
from runtime.kernels import crop, extent, gelu, resize, select
from runtime.kernels.attention import attend_in_triton, attend_plainly
from runtime.kernels.ops import TRITON_LAYERS, TRITON_STAGES, TWIN_LAYERS, TWIN_STAGES
from runtime.model.config import Calibration
from runtime.pipeline.boxes import Box, BoxedMask
from runtime.pipeline.estimate import Estimate, Prediction
from runtime.pipeline.paster import Paster

# The interpreter has no working bf16; that type is covered by the ahead-of-time compile.
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
COMPILED = {build: compiled_stages(build) for build in instruction_sets()}
STAGES = {"triton": TRITON_STAGES, "twin": TWIN_STAGES, **COMPILED}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_agree(name, *arguments):
    ops = (
        (TRITON_STAGES, TWIN_STAGES) if hasattr(TWIN_STAGES, name) else (TRITON_LAYERS, TWIN_LAYERS)
    )
    got, wanted = (
        getattr(kind, name)(*(x.clone() if torch.is_tensor(x) else x for x in arguments))
        for kind in ops
    )
    half = any(torch.is_tensor(x) and x.dtype == torch.float16 for x in arguments)
    torch.testing.assert_close(
        got, wanted, atol=4e-3 if half else 2e-5, rtol=2e-3 if half else 2e-5
    )


def slots_of(rows):
    table = [[row.get(name, 0) for name in _native.SLOT_FIELDS] for row in rows]
    return torch.tensor(table, dtype=torch.int32)


@pytest.mark.parametrize(
    ("full", "working"),
    [((53, 91), (20, 35)), ((31, 7), (30, 7)), ((9, 11), (9, 11)), ((3, 400), (1, 37))],
)
@pytest.mark.parametrize("swap", [False, True])
def test_resize_is_pillows(full, working, swap):
    frames = torch.randint(0, 256, (2, *full, 3), dtype=torch.uint8)
    resized = [Image.fromarray(f.numpy()).resize(working[::-1], Image.BILINEAR) for f in frames]
    wanted = np.stack(resized)[..., :: -1 if swap else 1].astype(int)
    for function in (resize.resize, resize.resize_twin):
        out = torch.zeros(2, *working, 3, dtype=torch.uint8)
        function(frames, swap, out)
        assert np.abs(out.numpy() - wanted).max() <= 1
        assert (out.numpy() != wanted).mean() < 0.05


def staged_window(masks, windows=2):
    """Frames of 37 x 53, crops that leave them on every side, and masks stored as patches."""
    count = len(masks)
    frames = torch.randint(0, 256, (count, 37, 53, 3), dtype=torch.uint8)
    crops = [(-9, -13, 55), (5, 7, 19), (20, 30, 33), (3, 4, 7)] * count
    rows = [
        {"frame_offset": t * 37 * 53 * 3, "height": 37, "width": 53}
        | dict(zip(("crop_y", "crop_x", "crop_side"), crops[t], strict=True))
        | {"mask_offset": frames.numel() + t * 30 * 41, "mask_y": 2, "mask_x": 3}
        | ({"mask_height": 30, "mask_width": 41} if masks[t].any() else {})
        for t in range(count)
    ]
    staged = torch.cat([frames.flatten(), masks.flatten().byte()])
    return staged, slots_of(rows).unflatten(0, (windows, -1)), frames, crops[:count]


def sampled(image, square, size):
    y, x, side = square
    steps = (torch.arange(size, dtype=torch.float64) + 0.5) * side / size
    grid = torch.stack(torch.meshgrid((x + steps) / 53, (y + steps) / 37, indexing="xy"), dim=-1)
    return F.grid_sample(image[None].double(), 2 * grid[None] - 1, align_corners=False)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_crop(dtype):
    staged, slots, frames, squares = staged_window(torch.zeros(8, 30, 41))
    colours = torch.stack(
        [sampled(f.permute(2, 0, 1), s, 48) for f, s in zip(frames, squares, strict=True)]
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    video = ((colours / 255 - mean) / deviation).view(2, 4, 3, 48, 48).transpose(1, 2)
    wanted = (
        video.unfold(2, 2, 2).unfold(3, 16, 16).unfold(4, 16, 16).movedim(1, 4).reshape(2, 18, -1)
    )
    rounding = {torch.float32: 0, torch.float16: 1e-3, torch.bfloat16: 2**-7}[dtype]
    for ops in (COMPILED if dtype == torch.bfloat16 else STAGES).values():
        rows = torch.zeros(2, 18, 1536, dtype=dtype)
        ops.crop(staged, slots, 48, rows)
        torch.testing.assert_close(rows, wanted.to(dtype), atol=1e-5, rtol=rounding)


def selections(staged, slots, pitch=16):
    windows, frames, _ = slots.shape
    for ops in STAGES.values():
        masks = [
            torch.full((windows, frames, size, size), 7.0) for size in (3 * pitch, 3 * pitch // 2)
        ]
        lists = [torch.full((windows, frames // 2 * 9), 7, dtype=torch.int32) for _ in range(3)]
        out = select.Selection(*masks, *lists, torch.zeros(windows, dtype=torch.int32))
        ops.select(staged, slots, out)
        yield out


@pytest.mark.parametrize("pitch", [16, 32])
def test_select(pitch):
    masks = F.avg_pool2d(torch.rand(8, 36, 47), 7, 1) > 0.52
    masks[1] = False
    staged, slots, _, squares = staged_window(masks)
    triton, twin, *compiled = selections(staged, slots, pitch)
    for got in (triton, *compiled):
        torch.testing.assert_close(got, twin, atol=0, rtol=0)
    for drawn, size in ((twin.mask, 3 * pitch), (twin.half, 3 * pitch // 2)):
        values = torch.cat(
            [
                sampled(F.pad(m[None], (3, 9, 2, 5)), s, size)
                for m, s in zip(masks, squares, strict=True)
            ]
        )
        assert ((drawn.flatten(0, 1) == (values > 0.5)) | ((values - 0.5).abs() < 1e-9)).all()
    coverage = F.avg_pool3d(twin.mask[:, None], (2, pitch, pitch)).flatten(1)
    for window, share in enumerate(coverage):
        kept = (share >= 0.25).nonzero()[:, 0].tolist()
        assert 0 < len(kept) == twin.counts[window] < 18
        assert twin.kept[window].tolist() == kept + [-1] * (18 - len(kept))
        assert twin.rank[window].tolist() == [kept.index(t) if t in kept else -1 for t in range(18)]


@pytest.mark.parametrize(
    ("filled", "kept"), [("none", [0]), ("speck", [4]), ("all", list(range(1, 9)))]
)
def test_select_keeps_one_and_drops_one(filled, kept):
    masks = torch.full((2, 30, 41), filled == "all")
    masks[:, 12, 13] = filled != "none"
    staged, slots, _, _ = staged_window(masks, windows=1)
    slots[..., 3:6] = torch.tensor([5, 7, 19])
    for out in selections(staged, slots):
        assert out.kept[0, : out.counts[0]].tolist() == kept


@dtypes
@pytest.mark.parametrize(("tokens", "bucket", "width"), [(37, 5, 600), (3, 1, 7), (20, 20, 64)])
def test_gather_scatter_and_fill(dtype, tokens, bucket, width):
    kept = torch.full((2, bucket), -1, dtype=torch.int32)
    rank = torch.full((2, tokens), -1, dtype=torch.int32)
    for window, count in enumerate((bucket, max(1, bucket // 2))):
        kept[window, :count] = torch.randperm(tokens)[:count].sort().values
        rank[window, kept[window, :count]] = torch.arange(count, dtype=torch.int32)
    rows, predicted = torch.randn(2, 2, tokens, width, dtype=dtype) + 3
    context = torch.randn(2, bucket, width, dtype=dtype).masked_fill(kept[..., None] < 0, torch.nan)
    assert_agree("gather", rows, kept)
    assert_agree("scatter", context, rank, torch.randn(width, dtype=dtype))
    assert_agree("fill", rows, predicted, rank)


@dtypes
def test_gather_halved_takes_the_rows_of_the_crop_at_half_its_size(dtype):
    colours = 255 * torch.rand(2, 4, 3, 96, 96)
    halved = crop.tubelet_rows(F.avg_pool3d(colours, (1, 2, 2))).to(dtype)
    kept = torch.tensor([[0, 5, 9, 13, 17], [2, 16, -1, -1, -1]], dtype=torch.int32)
    for ops in (TRITON_STAGES, TWIN_STAGES):
        got = ops.gather_halved(crop.tubelet_rows(colours).to(dtype), kept, 3)
        torch.testing.assert_close(
            got,
            TWIN_STAGES.gather(halved, kept),
            atol=1e-3 if dtype.itemsize == 2 else 1e-5,
            rtol=1e-3,
        )


def blobs(count, size, level):
    return F.interpolate(torch.randn(count, 1, 5, 5), size, mode="bicubic")[:, 0] - level


def box_of(mask):
    if not mask.any():
        return Box()
    (y0, x0), (y1, x1) = mask.nonzero().amin(0).tolist(), (mask.nonzero().amax(0) + 1).tolist()
    return Box(y0, x0, y1, x1)


def enlarged(logits, side):
    return F.interpolate(logits[None, None], (side, side), mode="bilinear")[0, 0] > 0


def assert_extents(function, logits, sides):
    out = torch.zeros(len(logits), 2, 4, dtype=torch.int32)
    function(logits, slots_of([{"crop_side": a, "full_side": b} for a, b in sides]), out)
    for image, pair, boxes in zip(logits, sides, out.tolist(), strict=True):
        assert [Box(*box) or Box() for box in boxes] == [box_of(enlarged(image, s)) for s in pair]


def test_extent():
    logits = torch.cat([blobs(3, 48, 1.2), -torch.ones(2, 48, 48), torch.ones(1, 48, 48)])
    logits[3, 47, 0] = 0.7
    sides = [(1, 5), (33, 48), (65, 131), (48, 97), (20, 20), (31, 64)]
    for function in (partial(extent.extent, programs=3), *(x.extent for x in COMPILED.values())):
        assert_extents(function, logits, sides)


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(1, 100), st.integers(1, 1500), st.booleans())
def test_extent_on_a_cpu_finds_every_positive_pixel(seed, side, full_side, specks):
    torch.manual_seed(seed)
    logits = torch.randn(2, 32, 32) - 2.6 if specks else blobs(2, 32, 1.0)
    for ops in (TWIN_STAGES, *COMPILED.values()):
        assert_extents(ops.extent, logits, [(side, full_side)] * 2)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 150))
def test_extent_skips_no_column_that_a_speck_reaches(seed, side, full_side):
    torch.manual_seed(seed)
    logits = torch.full((1, 24, 24), -0.0137)
    logits[0][tuple(torch.randint(24, (2, 2)))] = 9.1
    kernel = partial(extent.extent, lines=32, block=2, programs=1)
    for function in (kernel, *(x.extent for x in COMPILED.values())):
        assert_extents(function, logits, [(side, full_side)])


@pytest.mark.parametrize("ops", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize("shape", [(41, 57), (97, 1031)])
@pytest.mark.parametrize("together", [1, 4])
def test_paste_is_the_papers_canvas(ops, shape, together):
    geometry = _native.Geometry(*shape)
    height, width = geometry.shape
    logits, visible = blobs(1, 32, 0.3)[0], torch.zeros(shape, dtype=torch.bool)
    visible[10:30, 8:41] = torch.rand(20, 33) > 0.3
    y, x, side = square = geometry.fit_crop(12, 6, 45)
    positive = enlarged(logits, side)
    prediction = Prediction(square, box_of(positive).shifted(y, x), Box(), logits[None], 0)
    seen = BoxedMask(Box(10, 8, 30, 41), visible[10:30, 8:41].clone())
    estimates = [Estimate(seen, prediction), Estimate(), Estimate(None, prediction), Estimate(seen)]
    paster = Paster(Device(), ops, geometry, Calibration())
    paster.masks_a_paste = together
    track = runtime.Track(estimates, paster)

    def nearest(mask, size):
        return np.array(Image.fromarray(np.asarray(mask)).resize(size[::-1], Image.NEAREST)) > 0

    canvas = F.pad(positive, (x, width - x - side, y, height - y - side))
    predicted = nearest(canvas, shape)
    shown = nearest(nearest(visible, (height, width)), shape) | visible.numpy()
    np.testing.assert_array_equal(track.masks, [predicted | shown, 0 * shown, predicted, shown])


@dtypes
@pytest.mark.parametrize(("rows", "heads", "size"), [(7, 3, 64), (33, 1, 32)])
def test_rotary(dtype, rows, heads, size):
    qkv = torch.randn(2, rows, 3, heads, size, dtype=dtype)
    assert_agree("rotary", qkv, *torch.rand(2, 2, rows, size))


@pytest.mark.parametrize(("rows", "heads", "size"), [(1, 1, 64), (70, 3, 64), (130, 2, 32)])
def test_attention_ignores_padding_wherever_it_lies(rows, heads, size):
    q, k, v = (2 * torch.randn(3, rows, 3, heads, size)).half().unbind(2)
    places = torch.arange(rows)
    real_keys = torch.stack([places <= rows // 3, places == rows - 1, places % 3 == 0])
    for mask in (real_keys, None):
        got, wanted = (f(q, k.clone(), v, mask) for f in (attend_in_triton, attend_plainly))
        torch.testing.assert_close(got, wanted, atol=4e-3, rtol=2e-3)


@dtypes
@pytest.mark.parametrize(("rows", "width"), [(5, 1664), (37, 96), (1, 64)])
def test_add_norm_and_linear_gelu(dtype, rows, width):
    x = torch.randn(2, rows, width, dtype=dtype)
    assert_agree("add_norm", 5 + torch.randn(2, rows, width), x, *torch.randn(2, width))
    weight = torch.randn(75, width, dtype=dtype) / width**0.5
    assert_agree("linear_gelu", x, weight, bias := torch.randn(75, dtype=dtype))
    wanted = TWIN_LAYERS.linear_gelu(x, weight, bias)
    torch.testing.assert_close(gelu.linear_tanh_gelu(x, weight, bias), wanted, atol=4e-3, rtol=2e-3)


@dtypes
@pytest.mark.parametrize(("channels", "groups", "side"), [(48, 8, 19), (16, 4, 5), (128, 8, 13)])
def test_group_norm_gelu(dtype, channels, groups, side):
    x = torch.randn(2, channels, side, side + 1) + torch.linspace(0, 9, side)[:, None]
    assert_agree("group_norm_gelu", x.to(dtype), groups, *torch.randn(2, channels), None)
    shift = 3 * torch.randn(channels, dtype=dtype)
    assert_agree("group_norm_gelu", x.to(dtype), groups, *torch.randn(2, channels), shift)


@pytest.mark.parametrize("after_gelu", [False, True])
def test_quantize(after_gelu):
    """On values that FP8 holds exactly, or that saturate: the interpreter rounds others wrongly."""
    x = torch.tensor([0.0, 16.0, 24.0, 208.0, 9000.0, -9000.0]).repeat(701)
    wanted = torch.tensor([0, 32, 48, 416, 448, 0 if after_gelu else -448]).repeat(701)
    for ops in (TRITON_LAYERS, TWIN_LAYERS):
        assert ops.quantize(x, torch.tensor(0.5), after_gelu).float().tolist() == wanted.tolist()
