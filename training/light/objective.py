"""What a light model's training minimises, and the scores that it reports."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.config import ModelConfig
from training.light.batch import Batch
from training.light.examples import CAUSAL, make_example
from training.light.fast_layers import compile_on_gpu
from training.light.model import Logits, TrainableModel
from training.light.track_samples import list_scene_paths, read_track_samples
from training.loss import COARSE_SHARE, coarse_loss, final_loss, outline_of
from training.student import Example

_BEYOND_THE_IMAGE = 0.25  # the weight of what lies there
_HELD_OUT_EXAMPLES, _HELD_OUT_BATCH = 120, 8
_LABELS = "complete", "visible", "inside", "drawn", "occluders", "occluders_known"


@compile_on_gpu
def _compute_loss(
    final: Tensor, base: Tensor, probe: Tensor, occluders: Tensor, frames: dict[str, Tensor]
) -> Tensor:
    complete, visible = frames["complete"], frames["visible"]
    known = torch.where(frames["inside"], 1, _BEYOND_THE_IMAGE * frames["drawn"])
    planes = torch.stack([complete.float(), visible.float(), known])
    cells = F.avg_pool2d(planes, 4)
    weight = cells[2] * frames["occluders_known"][:, None, None]
    entropy = F.binary_cross_entropy_with_logits(occluders, frames["occluders"].float(), weight)
    coarse = coarse_loss(base, cells) + coarse_loss(probe, cells) + 2 * entropy
    return final_loss(final, planes, outline_of(complete, visible).float()) + COARSE_SHARE * coarse


def compute_loss(logits: Logits, batch: Batch) -> Tensor:
    """Return the scalar training loss."""
    return _compute_loss(*logits, {name: batch.get_frames(name) for name in _LABELS})


def load_held_out(
    directory: Path, config: ModelConfig, device: torch.device
) -> dict[str, list[Batch]]:
    """Return the same batches every time: "window" with three tubelets an example, and "causal"."""
    rng = np.random.default_rng(0)
    examples: dict[str, list[Example]] = {"window": [], "causal": []}
    for path in list_scene_paths(directory):
        for sample in (
            read_track_samples(path, rng) if len(examples["window"]) < _HELD_OUT_EXAMPLES else ()
        ):
            examples["window"].append(make_example(sample, config, rng, 3))
            examples["causal"].append(make_example(sample, config, rng, CAUSAL))
    starts = range(0, len(examples["window"]), _HELD_OUT_BATCH)
    return {
        mode: [
            Batch.from_examples(x[start : start + _HELD_OUT_BATCH]).to(device) for start in starts
        ]
        for mode, x in examples.items()
    }


@torch.no_grad()
def compute_scores(model: TrainableModel, batches: list[Batch]) -> dict[str, float]:
    """In crop space and without the objects' memory, so lower than the runtime's."""
    parts: dict[str, list[Tensor]] = {"miou": [], "hidden_iou": []}
    for batch in batches:
        visible, inside = batch.get_frames("visible"), batch.get_frames("inside")
        with torch.compiler.set_stance("force_eager"):  # these shapes are not worth compiling
            mask = (model(batch).final > 0) & inside | visible
        truth = batch.get_frames("complete") & inside
        hidden = (truth & ~visible).sum((1, 2)) / truth.sum((1, 2))
        for name, a, b, counted in (
            ("miou", mask, truth, hidden >= 0),
            ("hidden_iou", mask & ~visible, truth & ~visible, hidden >= 0.05),
        ):
            parts[name].append(((a & b).sum((1, 2)) / (a | b).sum((1, 2)))[counted])
    return {name: round(100 * float(torch.cat(x).mean()), 1) for name, x in parts.items()}
