"""The refiner's training loop."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from training.optimiser import Muon
from training.refiner.network import RefinerNetwork
from training.refiner.samples import QUANTIZATION_SCALE
from training.render.model import Array

_BATCH_SIZE, _LEARNING_RATE = 128, 6e-3


def _compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return cross-entropy, which calibrates the logits, minus soft amodal and hidden IoU."""
    amodal, visible, inside = labels.unbind(1)
    logits = F.interpolate(logits[:, None], amodal.shape[1:], mode="bilinear")[:, 0]
    loss_mask = inside * (1 - visible)
    probabilities, hidden = logits.sigmoid() * loss_mask, amodal * loss_mask
    intersection = (probabilities * hidden).sum((1, 2))
    union = (probabilities + hidden - probabilities * hidden).sum((1, 2))
    visible_area = visible.sum((1, 2)) + 1
    is_occluded = hidden.sum((1, 2)) > 0.05 * visible_area
    scores = (intersection + visible_area) / (
        union + visible_area
    ) + 0.6 * is_occluded * intersection / (union + 1)
    return 2 * F.binary_cross_entropy_with_logits(logits, amodal, loss_mask) - scores.mean()


def train_refiner(planes: Array, labels: Array, step_count: int) -> RefinerNetwork:
    """Train a new network for `step_count` steps, from a fixed seed.

    `planes` and `labels` are as `collect_samples` returns them.
    """
    torch.manual_seed(0)
    network, rng = RefinerNetwork(), np.random.default_rng(0)
    matrices = [x for x in network.parameters() if x.ndim > 1]
    biases = [x for x in network.parameters() if x.ndim == 1]
    optimizers = (
        Muon(matrices, _LEARNING_RATE, 0.02, torch.float32),
        torch.optim.Adam(biases, _LEARNING_RATE),
    )
    losses = []
    for step in range(1, step_count + 1):
        indices, flip_axes = rng.integers(len(planes), size=_BATCH_SIZE), [3] * int(rng.integers(2))
        inputs = (
            torch.from_numpy(planes[indices])
            .flip(flip_axes)
            .contiguous(memory_format=torch.channels_last)
        )
        batch_labels = torch.from_numpy(np.unpackbits(labels[indices], axis=-1)).flip(flip_axes)
        torch.autograd.backward(
            loss := _compute_loss(network(inputs / QUANTIZATION_SCALE), batch_labels.float())
        )
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
                step / 30, 1 - (step - 1) / step_count
            )
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"step {step}: loss {np.mean(losses[-500:]):.3f}", flush=True)
    return network
