import json
import signal
import sys
from unittest import mock

import numpy as np

from runtime.cli.main import main
from tests.support.files import save_images, to_palette_image
from tests.support.polling import wait_until


def occjepa(capsys, *arguments):
    """Run the command with `arguments` in this process. Return its exit status and output."""
    with (
        mock.patch.object(sys, "argv", ["occjepa", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
    ):
        try:
            main()
        except SystemExit as exit_error:
            captured = capsys.readouterr()
            return exit_error.code, captured.out + captured.err


def save_clip(frames_directory, masks_directory, frames, ids):
    """Save `frames` and the id maps `ids` as PNGs, and return the two directories."""
    return save_images(frames_directory, frames), save_images(
        masks_directory, map(to_palette_image, ids)
    )


def wait_for_first_mask(process, output_directory):
    """Wait until the `occjepa` subprocess has written a temporary mask. Kill it on failure."""

    def has_mask():
        assert process.poll() is None
        return any(output_directory.glob(".occjepa-draft/masks/1/*"))

    try:
        wait_until(has_mask, timeout=300)
    except AssertionError:
        process.kill()  # Otherwise leaving the `Popen` block would wait for it.
        raise


def list_files(directory):
    """Return the sorted relative paths of all files under `directory`."""
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def save_version_1_results(directory, masks, overlay=False, model="vitl-256"):
    """Write `masks` as object 7 in a version 1 output, absent from the last frame."""
    save_images(directory / "masks/7", masks * np.uint8(255))
    visible = {"state": "visible", "box": [1, 2, 3, 4], "visible_fraction": 1.0}
    absent = {"state": "absent", "box": None, "visible_fraction": 0.0}
    frames = [
        {
            "index": t,
            "name": f"{t:05d}",
            "objects": {"7": visible if t + 1 < len(masks) else absent},
        }
        for t in range(len(masks))
    ]
    settings = {"model": model, "recrop": None, "every": 1, "mask_kind": "auto", "overlay": overlay}
    header = {"format": "occjepa-tracks", "version": 1, "ids": [7], "settings": settings}
    size = {"height": masks.shape[1], "width": masks.shape[2]}
    (directory / "tracks.json").write_text(json.dumps({**header, **size, "frames": frames}))
    for name in ("coco.json", "mot.txt"):
        (directory / name).touch()
    return directory
