"""A rendered scene and its file format. Reading one needs neither OpenGL nor the assets."""

import json
import os
import zipfile
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from training.render.camera_effects import decode_video
from training.render.model import Array


def get_image_window(height: int, width: int) -> tuple[slice, slice, slice]:
    """Return the slices that select a `height` x `width` image in a canvas [T, 1.5 H, 1.5 W]."""
    return np.s_[:, height // 4 : height * 5 // 4, width // 4 : width * 5 // 4]


@dataclass(frozen=True)
class RunLengthArray:
    """A run-length encoded uint8 array, in C order."""

    shape: tuple[int, ...]
    values: Array
    lengths: Array

    @staticmethod
    def from_array(array: Array) -> "RunLengthArray":
        """Encode the uint8 `array`."""
        flat = array.ravel()
        starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
        return RunLengthArray(
            array.shape, flat[starts], np.diff(starts, append=flat.size).astype(np.uint32)
        )

    def decode(self, values: Array | None = None) -> Array:
        """Return the array.

        `values`, one per run, replace the runs' own, which is much faster than mapping every pixel.
        """
        return np.repeat(self.values if values is None else values, self.lengths).reshape(
            self.shape
        )

    def count_pixels(self, is_selected: Array) -> Array:
        """Return each frame's pixel count [T] in the runs where `is_selected` is true."""
        ends, frame_size = np.cumsum(self.lengths, dtype=np.int64), int(np.prod(self.shape[1:]))
        totals = np.cumsum(self.lengths * is_selected, dtype=np.int64)
        edges = np.arange(self.shape[0] + 1) * frame_size
        return np.diff(np.interp(edges, np.r_[0, ends], np.r_[0, totals])).round().astype(int)


@dataclass(frozen=True)
class Target:
    """An object with an amodal mask, which is stored in bit `bit` of `Scene.amodal_runs`."""

    id: int
    bit: int
    visible_area: list[int]  # pixels, in each frame
    inside_area: list[int]  # of the amodal mask, within the image
    complete_area: list[int]  # of the amodal mask, on the canvas

    @property
    def covered(self) -> float:
        """The fraction of its area within the image that other objects occlude, over all frames."""
        return 1 - sum(self.visible_area) / sum(self.inside_area)

    @property
    def hidden(self) -> Array:
        """The fraction [T] that is occluded or outside the image; NaN when it is off the canvas."""
        amodal_area = np.array(self.complete_area, float)
        return np.asarray(1 - self.visible_area / np.where(amodal_area > 0, amodal_area, np.nan))


@dataclass(frozen=True)
class Scene:
    """A video of T frames of H x W pixels, with object ids and the amodal masks of its targets."""

    layout: str
    rate: float  # frames per second
    kinds: list[str]  # of the object with id 1, 2, ...
    assets: list[str]  # by id too: the manifest's `file`, or "" for a procedural shape
    targets: list[Target]
    video: bytes
    id_runs: RunLengthArray
    amodal_runs: RunLengthArray

    @cached_property
    def frames(self) -> Array:
        """RGB uint8 [T, H, W, 3]."""
        return decode_video(self.video)

    @cached_property
    def ids(self) -> Array:
        """The visible object's id at each pixel, uint8 [T, H, W]; 0 for the floor and backdrop."""
        return self.id_runs.decode()

    @property
    def window(self) -> tuple[slice, slice, slice]:
        """The slices that select the image within an amodal mask."""
        return get_image_window(*self.id_runs.shape[1:])

    def visible(self, target: Target) -> Array:
        """Return the visible mask of `target`, bool [T, H, W]."""
        return self.id_runs.decode(self.id_runs.values == target.id)

    def complete(self, target: Target) -> Array:
        """Return the amodal mask of `target`, bool [T, 1.5 H, 1.5 W], centered on the image."""
        return self.amodal_runs.decode(self.amodal_runs.values >> target.bit & 1 > 0)

    def occluders(self, target: Target) -> Array:
        """Return bool [T, H, W]: the visible masks of each frame's occluders of `target`."""
        hidden = self.complete(target)[self.window] & ~self.visible(target)
        is_occluder = np.zeros((len(hidden), 256), bool)
        for frame, (ids, mask) in enumerate(zip(self.ids, hidden, strict=True)):
            is_occluder[frame, ids[mask]] = True
        is_occluder[:, 0] = False
        return np.stack([row[ids] for row, ids in zip(is_occluder, self.ids, strict=True)])

    def save(self, path: Path) -> None:
        """Write the scene to the zip file `path`, atomically."""
        metadata = {name: getattr(self, name) for name in ("layout", "rate", "kinds", "assets")}
        metadata["targets"] = [asdict(target) for target in self.targets]
        members = {"video.h264": self.video}
        for name, runs in (("ids", self.id_runs), ("covers", self.amodal_runs)):
            metadata[name] = runs.shape
            # Store the lengths as byte planes: the upper three are nearly all zeros.
            planes = runs.lengths.astype("<u4").view(np.uint8).reshape(-1, 4).T
            members[name] = runs.values.tobytes() + planes.tobytes()
        members["scene.json"] = json.dumps(metadata).encode()
        temporary = path.with_name(f".{path.name}.partial")
        with temporary.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in members.items():
                    compression = (
                        zipfile.ZIP_STORED if content is self.video else zipfile.ZIP_DEFLATED
                    )
                    archive.writestr(zipfile.ZipInfo(name), content, compression, 3)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)

    @staticmethod
    def load(path: Path) -> "Scene":
        """Read the scene at `path`. Raises `InputError` if it is missing or corrupt."""
        try:
            with zipfile.ZipFile(path) as archive:
                metadata, runs = json.loads(archive.read("scene.json")), []
                for name in ("ids", "covers"):
                    planes = np.frombuffer(archive.read(name), np.uint8).reshape(5, -1)
                    lengths = np.ascontiguousarray(planes[1:].T).view("<u4")[:, 0]
                    runs.append(RunLengthArray(tuple(metadata.pop(name)), planes[0], lengths))
                metadata["targets"] = [Target(**target) for target in metadata["targets"]]
                video = archive.read("video.h264")
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"cannot read the scene {path}: {error}") from error
        return Scene(**metadata, video=video, id_runs=runs[0], amodal_runs=runs[1])


def get_scene_path(directory: Path, scene_index: int) -> Path:
    """Return the path of scene `scene_index` in `directory`."""
    return directory / f"{scene_index // 1000:03}" / f"{scene_index:06}.zip"


def scene_paths(directory: Path) -> list[Path]:
    """Return the sorted scene files in `directory`. Raises `InputError` if there are none."""
    if paths := sorted(directory.glob("[0-9]*/[0-9]*.zip")):
        return paths
    raise InputError(f"{directory} has no rendered scenes")
