"""The pinned sources of the assets, and how they are fetched into a download directory."""

import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from runtime.atomic import create_directory_atomically
from runtime.errors import InputError


def _run_command(*command: str | Path, directory: Path | None = None) -> bytes:
    arguments = [str(argument) for argument in command]
    try:
        return subprocess.run(arguments, cwd=directory, capture_output=True, check=True).stdout
    except FileNotFoundError as error:
        raise InputError(f"fetching assets needs the program {arguments[0]}") from error
    except subprocess.CalledProcessError as error:
        raise InputError(
            f"`{' '.join(arguments)}` failed: {error.stderr.decode().strip()}"
        ) from error


@dataclass(frozen=True)
class Source:
    """A third-party package or repository `name`, pinned to `version`."""

    name: str
    version: str

    @property
    def origin(self) -> str:
        """The source and its version, as the manifest states them."""
        raise NotImplementedError

    def _unpack(self, download_directory: Path, output_directory: Path) -> None:
        raise NotImplementedError

    def fetch(self, download_directory: Path) -> Path:
        """Return the directory of the unpacked files, reusing what `download_directory` has.

        Raises `InputError` if a download command is missing or fails.
        """
        directory = (
            download_directory / f"{Path(self.name).name}-{self.version.replace(':', '-')[:16]}"
        )
        if not directory.exists():
            with create_directory_atomically(directory) as temporary:
                self._unpack(download_directory.resolve(), temporary)
        return directory


def _download_once(path: Path, *command: str) -> Path:
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary:
            _run_command(*command, directory=Path(temporary))
            next(Path(temporary).iterdir()).replace(path)
    return path


class DebianPackage(Source):
    """A package that is fetched with `apt-get download`."""

    @property
    def origin(self) -> str:
        """The source and its version, as the manifest states them."""
        return f"Debian {self.name} {self.version}"

    def _unpack(self, download_directory: Path, output_directory: Path) -> None:
        path = download_directory / f"{self.name}_{self.version.replace(':', '%3a')}_all.deb"
        _download_once(path, "apt-get", "download", f"{self.name}={self.version}")
        _run_command("dpkg-deb", "--extract", path, output_directory)


class Wheel(Source):
    """A pure Python wheel that is fetched with `pip download`."""

    @property
    def origin(self) -> str:
        """The source and its version, as the manifest states them."""
        return f"PyPI {self.name} {self.version}"

    def _unpack(self, download_directory: Path, output_directory: Path) -> None:
        path = download_directory / f"{self.name}-{self.version}-py3-none-any.whl"
        pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:")
        with zipfile.ZipFile(_download_once(path, *pip, f"{self.name}=={self.version}")) as wheel:
            wheel.extractall(output_directory)


@dataclass(frozen=True)
class Repository(Source):
    """A git repository whose URL is `name` and whose commit is `version`."""

    path_pattern: str  # a regular expression for the paths to extract

    @property
    def origin(self) -> str:
        """The source and its version, as the manifest states them."""
        return f"{self.name} {self.version}"

    def _unpack(self, download_directory: Path, output_directory: Path) -> None:
        clone = download_directory / f"{Path(self.name).name}.git"
        if not clone.exists():
            with create_directory_atomically(clone) as temporary:
                _run_command("git", "clone", "--bare", "--filter=blob:none", self.name, temporary)
        listing = _run_command("git", "-C", clone, "ls-tree", "-rz", "--name-only", self.version)
        for name in listing.decode().split("\0"):
            if re.fullmatch(self.path_pattern, name):
                (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
                content = _run_command(
                    "git", "-C", clone, "cat-file", "blob", f"{self.version}:{name}"
                )
                (output_directory / name).write_bytes(content)


def _pin_github_repository(name: str, commit: str, path_pattern: str) -> Repository:
    return Repository(f"https://github.com/{name}", commit, path_pattern)


FURNITURE = DebianPackage("sweethome3d-furniture", "1.8-1")
ZERO_AD = DebianPackage("0ad-data", "0.0.26-1")
STAMPS = DebianPackage("tuxpaint-stamps-default", "2022.06.04-1")
PHOTOS = {  # and a regular expression for those of its JPEG files that are photographs
    DebianPackage("tuxpaint-data", "1:0.9.28-sdl2-1"): "/templates/",
    DebianPackage("lomiri-wallpapers-16.04", "20.04.0-2"): "_by_",
    DebianPackage("mate-backgrounds", "1.26.0-1"): "/nature/",
    DebianPackage("plasma-workspace-wallpapers", "4:5.27.5-2"): "/images/2560x1600",
}
BODY = Wheel("anny", "0.6.2")
CLOTHES = _pin_github_repository(
    "makehumancommunity/makehuman-assets",
    "8cf9645b975a98eea056b140df11a1d278da0d10",
    r"base/(clothes|hair|eyebrows)/.*\.(obj|mhclo)",
)
MOTIONS = [
    _pin_github_repository(
        "Mesh2Motion/mesh2motion-app", commit, rf"static/animations/human-{name}-.*\.glb"
    )
    for name, commit in (
        ("base", "5222701954f39613f9341fb267af2e048ff8bf03"),
        ("addon", "8b0c86a3687c24fe3049b0a39e8ad41f5c3a2a12"),
    )
]
CAPTURES = _pin_github_repository(
    "jutanke/mocap",
    "3a74f918767a88e2df1057c5500f755c7e7e079d",
    r"mocap/data/cmu_eval/(train/basketball_signal|.*/(basketball|jumping|running|soccer"
    r"|walking|walking_extra))/.*\.txt",
)
SCANS = _pin_github_repository(
    "elpis-lab/YCB_Dataset",
    "b7d8884aff05a801df77486fbc87ebdc7716b309",
    r"ycb/[^/]+/(textured\.(obj|mtl)|texture_map\.png)",
)
PANORAMAS = [
    _pin_github_repository(
        "gkjohnson/3d-demo-data", "a79b5400ba8ed5bdeffebc10ce5adeecda7c3ebc", r"hdri/.*_1k\.hdr"
    ),
    _pin_github_repository(
        "pmndrs/assets", "d8709a9b11247dc51b72bb32fade56048807d868", r"src/hdri/.*\.hdr"
    ),
]
FOOTAGE = _pin_github_repository(
    "intel-iot-devkit/sample-videos",
    "57978890822836f2b4743852f04f62fc511757e4",
    r"(bottle|car|one-by-one-person)-detection\.mp4|asl_gestures/(book|walk)\.mkv",
)
