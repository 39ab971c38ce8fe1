"""Records the refiner's inputs from `ObjectMemory` over mask sequences, with their labels."""

from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.random import Generator

from runtime import _native
from runtime.backends.device import Device
from runtime.memory.object_memory import ObjectMemory
from runtime.pipeline.boxes import Box, BoxedMask
from runtime.pipeline.estimate import Prediction
from runtime.pipeline.frame_record import FrameRecord, Sighting, VisibleMasks
from training.light.track_samples import estimate_camera_motion
from training.refiner.mask_sequences import (
    MaskSequence,
    extract_sequence,
    extract_silhouettes,
    synthesize_sequence,
)
from training.render.model import Array
from training.render.scene import Scene

QUANTIZATION_SCALE = 60  # input planes are stored as int8, multiplied by this
_SYNTHETIC_SEQUENCES_PER_SCENE = 20
_MASK_SIZE = 64  # the side of a simulated prediction, and of a label


def _compute_box(mask: Array) -> Box:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return Box(y, x, y + height, x + width)


def _crop_mask(mask: Array, square: tuple[int, int, int]) -> Array:
    y, x, step = *square[:2], square[2] / _MASK_SIZE
    matrix = np.array([[step, 0, x + step / 2 - 0.5], [0, step, y + step / 2 - 0.5]])
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return np.asarray(
        cv2.warpAffine(mask.view(np.uint8), matrix, (_MASK_SIZE, _MASK_SIZE), flags=flags)
    )


def _compute_distance(mask: Array) -> Array:
    return np.asarray(cv2.distanceTransform(1 - mask, cv2.DIST_L2, 3)).clip(max=_MASK_SIZE)


def _simulate_prediction(
    visible: Array, amodal: Array, error_field: Array, max_distance: float
) -> Prediction:
    """Simulate a model's prediction, whose error grows with distance from the visible mask.

    It ends `max_distance` cells from that mask.
    """
    y0, x0, y1, x1 = _compute_box(amodal)
    side = max(y1 - y0, x1 - x0) * 3 // 2 + 2
    square = (y0 + y1 - side) // 2, (x0 + x1 - side) // 2, side
    amodal_crop = _crop_mask(amodal, square)
    visible_distance = _compute_distance(_crop_mask(visible, square))
    signed_distance = _compute_distance(1 - amodal_crop) - _compute_distance(amodal_crop)
    logits = np.minimum(
        signed_distance + error_field * np.minimum(visible_distance, 10),
        max_distance - visible_distance,
    ).astype(np.float32)
    predicted_box = Box(
        *(round(edge * side / _MASK_SIZE) for edge in _compute_box(logits > 0))
    ).shifted(*square[:2])
    return Prediction(square, predicted_box, predicted_box, torch.from_numpy(logits)[None], 0)


def record_samples(sequence: MaskSequence, rng: Generator) -> list[tuple[Array, Array]]:
    """Return the refiner's inputs and labels for about half of the frames of `sequence`.

    An input is int8 [16, 32, 32]. A label is bool [3, 64, 64]: amodal, visible, and inside the
    image.
    """
    requests: list[_native.RefinerInput] = []

    def record_request(
        _: _native.Geometry, refiner_input: _native.RefinerInput
    ) -> "_native.FusedMask":
        requests.append(refiner_input)
        return refiner_input.region, Box(), Box(), np.zeros((1, 1, 1), np.float32)

    memory = ObjectMemory(_native.Geometry(*sequence.visible.shape[1:]), record_request)
    device = Device()
    lag, stride = int(rng.choice([0, 2, 4, 8, 8, 12])), int(rng.choice([1, 2, 4, 8, 8]))
    error_field = cv2.resize(
        rng.normal(0, rng.uniform(0.05, 0.5), (6, 6)), (_MASK_SIZE, _MASK_SIZE)
    )
    max_distance = rng.uniform(2, 45) * (rng.random() < 0.75)  # 0: the model completes nothing
    predicted_count, samples = 0, []
    for t, (visible, amodal) in enumerate(zip(sequence.visible, sequence.amodal, strict=True)):
        frame = FrameRecord(t, (sequence.camera[t, 0], sequence.camera[t, 1]), VisibleMasks(device))
        if box := _compute_box(visible):
            pixels = visible[box.y0 : box.y1, box.x0 : box.x1].copy()
            frame.visible[1] = BoxedMask(box, torch.from_numpy(pixels))
            frame.sightings[1] = Sighting(box, int(pixels.sum()))
        memory.see(frame, 1)
        while predicted_count < min(t - lag, t // stride * stride):
            if sequence.visible[predicted_count].any():
                masks = sequence.visible[predicted_count], sequence.amodal[predicted_count]
                memory.complete(
                    predicted_count, _simulate_prediction(*masks, error_field, max_distance)
                )
            predicted_count += 1
        if rng.random() < 0.5:  # adjacent frames are redundant
            memory.recall(frame, 1, t + 1, live=True)
        if requests:
            refiner_input = requests.pop()
            label = [
                _crop_mask(x, refiner_input.region) > 0
                for x in (amodal, visible, np.ones_like(visible))
            ]
            planes = np.rint(refiner_input.planes * QUANTIZATION_SCALE).astype(np.int8)
            samples.append((planes, np.stack(label)))
    return samples


def collect_samples(paths: list[Path], seed: int) -> tuple[Array, Array]:
    """Return inputs, int8 [N, 16, 32, 32], and bit-packed labels, uint8 [N, 3, 64, 8].

    They come from the scene files `paths` and from sequences synthesized with `seed`. Raises
    `InputError` if a scene is unreadable.
    """
    cv2.setNumThreads(1)
    rng, silhouettes, samples = np.random.default_rng(seed), [], []
    for scene in map(Scene.load, paths):
        silhouettes += extract_silhouettes(scene)
        camera = np.array(estimate_camera_motion(scene.frames))
        targets = [x for x in scene.targets if x.covered > 0.05 or rng.random() < 0.3]
        sequences = [extract_sequence(scene, target, camera) for target in targets]
        for sequence in sequences + [
            synthesize_sequence(silhouettes, rng)
            for _ in range(_SYNTHETIC_SEQUENCES_PER_SCENE)
            if silhouettes
        ]:
            samples += record_samples(sequence, rng)
    planes, labels = map(np.stack, zip(*samples, strict=True))
    return planes, np.packbits(labels, axis=-1)
