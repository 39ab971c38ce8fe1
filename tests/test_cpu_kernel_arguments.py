"""The CPU kernels give the reference's result or a clear error, whatever their arguments."""

from dataclasses import replace

import pytest
import torch

import runtime
from bench.models import RandomModel
from runtime.backends import cpu
from runtime.backends.cpu_kernels import Kernels
from runtime.backends.cpu_library import instruction_sets
from runtime.backends.cpu_stages import compiled_stages
from runtime.kernels.ops import TWIN_LAYERS
from runtime.kernels.paste import PasteRecord
from runtime.kernels.slot import make_slots
from runtime.model.bundle import Bundle
from tests.support import assert_same_track, moving_discs

KERNELS, STAGES = Kernels(instruction_sets()[-1]), compiled_stages(instruction_sets()[-1])
ones = torch.ones


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("width", [2, 6, 12, 20, 24, 40, 80])
@pytest.mark.parametrize("name", ["rotary", "attend", "add_norm", "group_norm_gelu"])
def test_layer_kernel_matches_reference_at_any_width(instruction_set, width, name):
    torch.manual_seed(0)
    arguments = {
        "rotary": (torch.randn(2, 5, 3, 2, width), *torch.rand(2, 2, 5, width)),
        "attend": (*torch.randn(3, 2, 70, 2, width), None),
        "add_norm": (*torch.randn(2, 2, 5, width), *torch.randn(2, width)),
        "group_norm_gelu": (torch.randn(2, width, 5, 3), 2, *torch.randn(2, width), None),
    }[name]
    expected = getattr(TWIN_LAYERS, name)(*arguments)
    actual = getattr(Kernels(instruction_set), name)(*arguments)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_model_with_head_widths_24_and_40_matches_reference(light_bundle, monkeypatch):
    config = Bundle.open(light_bundle).config
    config = replace(config, observer=replace(config.observer, head_widths=(24, 40, 24)))
    model, clip = RandomModel(config, "random"), moving_discs(4)
    monkeypatch.setattr(Kernels, "lane_count", property(lambda _: 16))  # as under AVX-512
    with runtime.Engine(model, "cpu", "fp32") as engine:
        actual = engine.segment(*clip)[1]
    monkeypatch.setattr(cpu, "cpu_layers", lambda _: TWIN_LAYERS)
    with runtime.Engine(model, "cpu", "fp32") as engine:
        assert_same_track(actual, engine.segment(*clip)[1], 0.99)


def call_crop(size=16, frame_count=2, token_count=1, **fields):
    slots = make_slots(frame_count, **{"height": 4, "width": 4, "crop_side": 4, **fields})
    STAGES.crop(ones(48, dtype=torch.uint8), slots[None], size, ones(1, token_count, 1536))


def call_crop_masks(**fields):
    crop_masks = STAGES.select.keywords["crop_masks"]
    crop_masks(ones(48, dtype=torch.uint8), make_slots(2, **fields)[None], 16)


def call_paste(**fields):
    record = PasteRecord(0, 0, 0, 4, 4, 0, 0, 0, 4, 0, 0, 0, 2, 2)._replace(**fields)
    visible, out = ones(4, dtype=torch.uint8), ones(16, dtype=torch.uint8)
    STAGES.paste(ones(1, 8, 8), visible, torch.tensor([record]), *ones(2, 4, 2).int(), out)


def call_add_norm(**replacements):
    tensors = {"stream": ones(2, 16), "update": ones(2, 16), "weight": ones(16), "bias": ones(16)}
    KERNELS.add_norm(**tensors | replacements)


INVALID_CALLS = {
    r"weight must be torch.float32 \[16\] on cpu, got .* \[8\]": lambda: call_add_norm(
        weight=ones(8)
    ),
    "bias must be .*, got torch.bfloat16": lambda: call_add_norm(bias=ones(16).bfloat16()),
    r"bias must be contiguous, got strides \(0,\)": lambda: call_add_norm(bias=ones(1).expand(16)),
    "stream must be .* on meta": lambda: call_add_norm(stream=ones(2, 16, device="meta")),
    "update must be .*, got torch.float16": lambda: call_add_norm(update=ones(2, 16).half()),
    r"cos must be .* \[2, 5, 16\]": lambda: KERNELS.rotary(
        ones(2, 5, 3, 1, 16), *ones(2, 1, 5, 16)
    ),
    "k must be .*, got torch.bfloat16": lambda: KERNELS.attend(
        ones(1, 4, 1, 32), *ones(2, 1, 4, 1, 32).bfloat16(), None
    ),
    r"real_keys must be torch.bool \[1, 4\]": lambda: KERNELS.attend(
        *ones(3, 1, 4, 1, 32), ones(1, 3).bool()
    ),
    "multiple of 5, got 16": lambda: KERNELS.group_norm_gelu(
        ones(1, 16, 2, 2), 5, *ones(2, 16), None
    ),
    "multiple of 128, got 96": lambda: KERNELS.quantize_rows(ones(2, 96), False),
    "width of x must be .*, got 6": lambda: KERNELS.apply_int8_epilogue(
        ones(2, 6), ones(2), ones(6), False
    ),
    r"scales must be .* \[2\]": lambda: KERNELS.apply_int8_epilogue(
        ones(2, 16), ones(1), ones(16), False
    ),
    "size must be a positive multiple of 16, got 24": lambda: call_crop(size=24),
    r"size must be in \[1, 1024\], got 2048": lambda: call_crop(size=2048),
    "frame count of slots must be .* of 2, got 3": lambda: call_crop(frame_count=3),
    r"rows must be .* \[4, 1536\]": lambda: call_crop(size=32),
    r"48 bytes of staged, got \(1, 4, 4\)": lambda: call_crop(frame_offset=1),
    r"48 bytes of staged, got \(0, 7, 7\)": lambda: call_crop_masks(mask_height=7, mask_width=7),
    r"slots must be torch.int32 \[2, 13\]": lambda: STAGES.extent(
        ones(2, 8, 8), make_slots(1), ones(2, 2, 4).int()
    ),
    r"index out within \[0, 16\), got \[1, 17\)": lambda: call_paste(offset=1),
    "index rows within": lambda: call_paste(y=-1),
    "index columns within": lambda: call_paste(x=1),
    "index logits within": lambda: call_paste(image=1),
    "index visible within": lambda: call_paste(visible_offset=1),
    "index its own columns within": lambda: call_paste(visible_x=3),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_kernel_rejects_invalid_argument(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()
