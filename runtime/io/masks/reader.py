"""Reads the visible masks of a sequence from any supported format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from runtime.choices import MaskKind
from runtime.errors import InputError
from runtime.io.annotations import rle
from runtime.io.annotations.coco_json import read_json_annotations
from runtime.io.annotations.mot_text import read_mots
from runtime.io.annotations.records import Annotation, Annotations, assign_ids
from runtime.io.background import read_ahead
from runtime.io.frames import Frames
from runtime.io.frames.images import ImageFile, Raster, read_image
from runtime.io.frames.reader import open_multi_frame_file
from runtime.io.frames.video import VideoFile
from runtime.io.listing import (
    ARRAY_SUFFIXES,
    MASK_SUFFIXES,
    list_files_by_stem,
    list_subdirectories,
)
from runtime.io.masks.arrays import ArrayFile, open_arrays
from runtime.io.masks.mask_image import RasterFactory, make_image_factory
from runtime.io.masks.mask_kind import select_decoder
from runtime.io.masks.statistics import MaskStatistics
from runtime.io.pairing import pair_by_count, pair_by_name
from runtime.io.regions import EMPTY_REGION, Region, Regions, Shape
from runtime.io.stored_run import StoredRun, find_run_for_masks, get_mask_path
from runtime.pipeline import inputs

_MAX_THIN_BOX_WIDTH = 2  # pixels


@dataclass(frozen=True)
class Masks:
    """The visible masks of a clip: a `description` of their format, and the sorted object `ids`.

    `read()` iterates over {object id: region} for each selected frame.
    """

    description: str
    ids: list[int]
    read: Callable[[], Iterator[Regions]]
    annotations: Annotations = field(default_factory=Annotations)


# The indices of the selected frames that contain an object, and its masks in those frames.
_ObjectMasks: TypeAlias = tuple[Sequence[int], Masks]


def open_masks(
    path: Path, frames: Frames, kind: MaskKind = MaskKind.AUTO, first_frame: int | None = None
) -> Masks:
    """Open the masks at `path` for the selected `frames`, and decode images as `kind`.

    `first_frame` is the masks' number for frame 0; None infers it. Every mask is read once, so that
    `InputError` is raised before inference for unreadable, ambiguous, mismatched or entirely empty
    masks.
    """
    masks = _MaskReader(frames, kind, first_frame).open(path)
    if not masks.ids:
        raise InputError(f"the masks in {path} are empty in every frame: there is no object")
    for value in masks.ids:
        inputs.object_id(value)
    return masks


def open_mask_files(files: list[Path], frames: Frames, kind: MaskKind) -> Masks:
    """Open `files`, one for each of `frames`, as `kind`. Unlike `open_masks`, all may be empty."""
    return _MaskReader(frames, kind, None).open_files(files, files[0].parent)


@dataclass(frozen=True)
class _MaskReader:
    frames: Frames
    kind: MaskKind
    first_frame: int | None

    def open(self, path: Path) -> Masks:
        suffix = path.suffix.lower()
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            return self._open_directory(path)
        if suffix == ".json":
            return decode_annotations(
                read_json_annotations(path, self.frames, self.first_frame), self.frames, path
            )
        if suffix in (".txt", ".csv"):
            return decode_annotations(
                read_mots(path, self.frames, self.first_frame), self.frames, path
            )
        if suffix not in ARRAY_SUFFIXES:
            return self._open_stack(open_multi_frame_file(path))
        arrays = open_arrays(path)
        if isinstance(arrays, ArrayFile):
            return self._open_stack(arrays)
        inputs.check_object_count(len(arrays))
        frame_indices = range(len(self.frames))
        object_masks = {
            object_id: (frame_indices, self._open_stack(array))
            for object_id, array in arrays.items()
        }
        return self._merge_objects("per-object arrays", object_masks, path)

    def open_files(self, paths: list[Path], source: Path) -> Masks:
        def read(path: Path) -> Raster:
            raster = _read_file(path)
            self.frames.require_shape(raster.pixels.shape, str(path))
            return raster

        return self._infer_and_decode(lambda: map(read, paths), source)

    def _open_directory(self, path: Path) -> Masks:
        if files := list_files_by_stem(path, MASK_SUFFIXES):
            if run := find_run_for_masks(path.resolve().parent):
                return self._merge_objects(
                    "binary masks", {1: self._make_result_opener(run, path)(path)}, path
                )
            return self._open_file_sequence(path, files)
        directories = {
            x: files
            for x in list_subdirectories(path)
            if (files := list_files_by_stem(x, MASK_SUFFIXES))
        }
        if not directories:
            raise InputError(f"{path} has no mask files, and no subdirectories of mask files")
        ids, names = assign_ids(directory.name for directory in directories)
        if len(set(ids.values())) < len(directories):
            raise InputError(f"two directories in {path} are named by the same id")
        if run := find_run_for_masks(path):
            object_masks = list(map(self._make_result_opener(run, path), directories))
        else:
            inputs.check_object_count(len(directories))
            object_masks = [
                (range(len(self.frames)), self._open_file_sequence(*item))
                for item in directories.items()
            ]
        by_id = {
            ids[directory.name]: entry
            for directory, entry in zip(directories, object_masks, strict=True)
        }
        masks = self._merge_objects("per-object directories", by_id, path)
        return replace(masks, annotations=Annotations(object_names=names))

    def _open_file_sequence(self, directory: Path, files: dict[str, Path]) -> Masks:
        paths = list(files.values())
        if len(paths) == 1 < len(self.frames):
            _read_file(paths[0])  # Reports a stack as such, rather than as too few masks.
        indices = pair_by_name(self.frames, list(files), directory, self.first_frame)
        return self.open_files([paths[index] for index in indices if index is not None], directory)

    def _make_result_opener(self, run: StoredRun, source: Path) -> Callable[[Path], _ObjectMasks]:
        """Open `run`'s masks, which have no file where tracks.json lists an object as absent."""
        indices = pair_by_name(self.frames, run.stems, source, self.first_frame)
        stems = [run.stems[index] for index in indices if index is not None]

        def open_object(directory: Path) -> _ObjectMasks:
            object_name = directory.resolve().name
            existing_files = list_files_by_stem(directory, {".png"})
            frame_indices = [
                index
                for index, stem in enumerate(stems)
                if stem in existing_files or get_mask_path(object_name, stem) in run.files
            ]
            return frame_indices, self.open_files(
                [directory / f"{stems[index]}.png" for index in frame_indices], directory
            )

        return open_object

    def _merge_objects(
        self, description: str, object_masks: Mapping[int, _ObjectMasks], source: Path
    ) -> Masks:
        ids_by_frame: list[list[int]] = [[] for _ in self.frames.stems]
        for object_id, (frame_indices, masks) in object_masks.items():
            if len(masks.ids) > 1:
                raise InputError(
                    f"the masks of object {object_id} in {source} hold several objects: pass "
                    "them alone as the masks or, to merge them, pass --mask-kind binary"
                )
            for frame_index in frame_indices if masks.ids else ():
                ids_by_frame[frame_index].append(object_id)

        def read() -> Iterator[Regions]:
            readers = {object_id: masks.read() for object_id, (_, masks) in object_masks.items()}
            for object_ids in ids_by_frame:
                yield {
                    object_id: region
                    for object_id in object_ids
                    for region in next(readers[object_id]).values()
                }

        return Masks(description, sorted(object_masks) if any(ids_by_frame) else [], read)

    def _open_stack(self, stack: ArrayFile | ImageFile | VideoFile) -> Masks:
        indices = pair_by_count(self.frames, stack.count, stack.path)
        read = partial(stack.read, as_masks=True) if isinstance(stack, VideoFile) else stack.read

        def read_rasters() -> Iterator[Raster]:
            for index, raster in zip(indices, read(indices), strict=True):
                self.frames.require_shape(raster.pixels.shape, f"mask {index} of {stack.path}")
                yield raster

        return self._infer_and_decode(read_rasters, stack.path)

    def _infer_and_decode(self, read_rasters: RasterFactory, source: Path) -> Masks:
        images = make_image_factory(read_rasters, source)
        with read_ahead(images()) as prefetched:
            statistics = MaskStatistics(prefetched, exact=self.kind is MaskKind.IDS)
        decoder = select_decoder(statistics, self.kind, source)
        return Masks(decoder.description, decoder.ids, lambda: map(decoder.decode, images()))


def decode_annotations(annotations: Annotations, frames: Frames, path: Path) -> Masks:
    """Return the masks in `annotations` for `frames`.

    Raises an `InputError` that names `path` if a segmentation is missing or malformed.
    """

    def read() -> Iterator[Regions]:
        for stem, objects in zip(frames.stems, annotations.frames, strict=True):
            inputs.check_object_count(len(objects))
            try:
                regions = {
                    object_id: _decode_region(x, frames.shape) for object_id, x in objects.items()
                }
            except InputError as error:
                raise InputError(f"cannot read {path} at frame {stem}: {error}") from None
            yield {object_id: region for object_id, region in regions.items() if region.mask.size}

    ids = {object_id for regions in read() for object_id in regions}
    return Masks(annotations.description, sorted(ids), read, annotations)


def _read_file(path: Path) -> Raster:
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return read_image(path)
    if isinstance(array := open_arrays(path), ArrayFile) and array.count == 1:
        return next(array.read(range(1)))
    raise InputError(f"{path} holds several masks: pass the file, not its directory")


def _decode_region(annotation: Annotation, shape: Shape) -> Region:
    segmentation = annotation.segmentation
    if annotation.box and not rle.has_area(segmentation):
        # Polygon tracers write nothing for a very thin object, so its box is used as its mask.
        x0, y0, x1, y1 = annotation.box
        if min(x1 - x0, y1 - y0) > _MAX_THIN_BOX_WIDTH:
            raise InputError(
                "an object has a box but no segmentation. Give it one or, for a file of boxes, "
                "use occjepa track --boxes"
            )
        segmentation = [[x0, y0, x1, y0, x1, y1, x0, y1]]
    return rle.decode(segmentation, shape) if segmentation else EMPTY_REGION
