"""The native refiner against its PyTorch reference, and its training."""

import cv2
import numpy as np
import pytest
import torch

from runtime import _native
from training.refiner.fit import train_refiner
from training.refiner.mask_sequences import synthesize_sequence
from training.refiner.network import RefinerNetwork
from training.refiner.samples import QUANTIZATION_SCALE, record_samples

GEOMETRY = _native.Geometry(100, 200)


def create_disc_shape(radius):
    mask = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    return _native.SignedDistanceField(
        GEOMETRY, ((20, 10, 21 + 2 * radius, 11 + 2 * radius), mask), None
    )


def test_native_network_matches_torch_reference():
    torch.manual_seed(0)
    network, rng, visible_shape = RefinerNetwork(), np.random.default_rng(0), create_disc_shape(15)
    alignment = _native.ShapeAlignment(
        [(create_disc_shape(25), (0, 0), (1, 1), 1)], (45, 35), visible_shape
    )
    others = [(create_disc_shape(10 + k), tuple(rng.normal(0, 9, 2))) for k in range(7)]
    refiner_input = _native.RefinerInput(
        GEOMETRY, alignment, [(visible_shape, (0, 0)), *others, (None, (0, 0))], rng.random(5)
    )
    *_, logits = _native.Refiner(network.export_weights())(GEOMETRY, refiner_input)
    expected = network(torch.from_numpy(refiner_input.planes)[None]).detach()
    assert (expected - 2 * torch.from_numpy(refiner_input.planes[0])).std() > 0.05
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    with pytest.raises(ValueError, match="weights must have 32052 values, got 32051"):
        _native.Refiner(network.export_weights()[1:])


def test_training_beats_propagated_shape_on_held_out_sequences():
    silhouette = np.zeros((24, 80, 80), np.uint8)
    for t, mask in enumerate(silhouette):
        cv2.ellipse(mask, (40, 40), (35, 10 + t), 4 * t, 0, 360, 1, -1)
    rng = np.random.default_rng(0)
    samples = [
        x for _ in range(40) for x in record_samples(synthesize_sequence([silhouette], rng), rng)
    ]
    planes, labels = map(np.stack, zip(*samples, strict=True))
    network = train_refiner(planes[80:], np.packbits(labels[80:], axis=-1), 40)
    amodal, visible, inside = labels[:80, :, ::2, ::2].swapaxes(0, 1)
    refined = network(torch.from_numpy(planes[:80]) / QUANTIZATION_SCALE).detach().numpy()
    before, after = (
        ((x > 0) != amodal)[inside & ~visible].mean() for x in (planes[:80, 0], refined)
    )
    assert after < 0.9 * before
