"""Assertions on the results and errors of `open_clip`."""

import re

import pytest

import runtime


def assert_reads(masks, frames, expected, tolerance=0.0, **options):
    """Assert that `masks` decode to `expected`, {object id: bool [T, H, W]}, and return the clip.

    `tolerance` is the fraction of each object's pixels that may differ.
    """
    clip = runtime.open_clip(frames, masks, **options)
    _, actual = clip.arrays()
    assert list(actual) == sorted(expected)
    for object_id, truth in expected.items():
        assert actual[object_id].shape == truth.shape
        assert (actual[object_id] != truth).sum() <= tolerance * truth.sum()
    return clip


def get_error_message(masks, frames, match="", **options):
    """Assert that reading raises an `InputError` that matches `match`, and return its message."""
    with pytest.raises(runtime.InputError, match=match or None) as caught:
        runtime.open_clip(frames, masks, **options).arrays()
    return str(caught.value)


def parse_suggested_options(message):
    """Return the flags that `message` suggests, as keyword arguments of `open_clip`."""
    options = {}
    for name, value in re.findall(r"--(every|first-frame) (-?\d+)", message):
        options[name.replace("-", "_")] = int(value)
    if frame_range := re.search(r"--frames (\S+)", message):
        numbers = zip(("start", "stop", "every"), frame_range[1].split(":"), strict=False)
        options |= {name: int(text) for name, text in numbers if text}
    assert options, message
    return options
