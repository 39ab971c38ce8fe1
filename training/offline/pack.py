"""Packs the code, weights, data and missing packages for a GPU machine that has no network."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from runtime.atomic import create_directory_atomically
from runtime.errors import InputError, OccJepaError
from training.material import load_material
from training.photos.packing import pack_photographs
from training.render.library import Library
from training.render.packing import pack_assets

_ROOT = Path(__file__).parents[2]
_CODE = "runtime", "kernels", "export", "csrc", "training", "bench", "tests/reference"
# What a PyTorch image with OpenCV, SciPy, Typer and pybind11 lacks. Later MuJoCo is far larger.
_WHEELS = "av", "mujoco==3.3.*", "moderngl", "glcontext", "pycocotools"
_PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64"
_OPENGL_LOADERS = "libegl1", "libglvnd0", "libopengl0", "libgl1", "libglx0"


def _run_command(*command: str, directory: Path) -> str:
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout


def download_packages(directory: Path, python_version: str) -> None:
    """Download the wheels for `python_version` on x86-64 Linux, and Debian's OpenGL loaders."""
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"
    targets = f"--python-version={python_version}", *(f"--platform={x}" for x in _PLATFORMS)
    _run_command(*pip, *targets, *_WHEELS, directory=directory)
    _run_command("apt-get", "download", *_OPENGL_LOADERS, directory=directory)


def main(
    output: Annotated[Path, typer.Argument(help="A new directory for run.sh and the parts.")],
    assets: Path,
    free_photos: Annotated[
        Path | None, typer.Option(help="Masked photographs that allow commercial use.")
    ] = None,
    photos: Annotated[Path | None, typer.Option(help="Masked photographs for base alone.")] = None,
    clips: Annotated[Path | None, typer.Option(help="Unoccluded clips for base alone.")] = None,
    python: Annotated[str, typer.Option(help="The GPU machine's Python version.")] = "3.12",
    part_size: Annotated[int, typer.Option(min=1, help="The largest part, in MB.")] = 50,
) -> None:
    library = Library(assets)
    with create_directory_atomically(output) as parts, tempfile.TemporaryDirectory() as temporary:
        (payload := Path(temporary) / "payload").mkdir()
        if clips:
            load_material(clips)  # a bad clip must fail here, and not on the GPU's time
            shutil.copytree(clips, payload / "clips")
        for name, directory in {"free-photos": free_photos, "photos": photos}.items():
            if directory:
                pack_photographs(directory, payload / f"{name}.zip")
        (payload / "packages").mkdir()
        download_packages(payload / "packages", python)
        pack_assets(library, payload / "assets.tar.xz")
        exclusion = ":!runtime/models/vitl-*/*.safetensors"  # their backbone does not travel
        tracked = _run_command("git", "ls-files", "-z", *_CODE, exclusion, directory=_ROOT)
        with tarfile.open(archive_path := Path(temporary) / "payload.tar", "w") as archive:
            archive.add(payload, ".")
            for name in filter(None, tracked.split("\0")):
                archive.add(_ROOT / name, f"code/{name}")
        _run_command("split", f"--bytes={part_size}MB", str(archive_path), "part-", directory=parts)
        shutil.copy(Path(__file__).with_name("run.sh"), parts)


if __name__ == "__main__":
    try:
        typer.run(main)
    except OccJepaError as error:
        sys.exit(f"error: {error}")
