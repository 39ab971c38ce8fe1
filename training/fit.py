"""Fits an adapter to cached scenes. A run resumes from its folder's checkpoint."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from safetensors import safe_open
from safetensors.torch import load_file

from runtime.atomic import create_directory_atomically
from runtime.errors import InputError
from runtime.model.backbone import VJEPA2_LARGE
from runtime.model.bundle import write_bundle
from runtime.model.catalog import find_bundle
from runtime.model.config import PUBLISHED_SIZES
from training.loss import loss_of
from training.optimiser import optimisers_for
from training.student import Example, Student, pretrained_network

TUBELETS_A_STEP = 16  # and half as many of the larger crops
WARM_UP = 50


class Sampler:
    """Prefers the scenes seen least, and finds new ones, so caching can go on beside fitting."""

    def __init__(self, cache: Path, hold_out: list[str]) -> None:
        self.cache, self.hold_out = cache, hold_out
        self.usable: dict[str, bool] = {}
        self.visits: Counter[str] = Counter()

    def scan(self) -> list[str]:
        for path in sorted(self.cache.glob("*.safetensors")):
            if path.name not in self.usable:
                with safe_open(path, "pt") as file:
                    self.usable[path.name] = file.metadata()["source"] not in self.hold_out
        return [name for name, usable in self.usable.items() if usable]

    def batches(self, names: list[str], size: int, rng: np.random.Generator) -> list[list[Example]]:
        """One step's scenes, of about `size` tubelets in all, grouped by length."""
        groups: dict[int, list[Example]] = {}
        tubelets = 0
        for index in np.argsort([self.visits[name] for name in names] + 3 * rng.random(len(names))):
            example = load_file(self.cache / names[index])
            self.visits[names[index]] += 1
            groups.setdefault(len(example["half"]), []).append(example)
            # A long scene's frames are alike, so it counts for less than its length.
            tubelets += min(len(example["half"]) // 2, 6)
            if tubelets >= size:
                break
        return list(groups.values())


@torch.no_grad()
def validate(student: Student, folder: Path) -> dict[str, float]:
    """Mean IoU in crop space, by scene length, of whole masks and of their hidden parts."""
    scores: dict[str, list[float]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        example = load_file(path)
        visible, truth = example["visible"], example["complete"]
        mask = ((student.eval()([example]).final > 0) & example["known"]) | visible
        counted = (truth & ~visible).sum((1, 2)) >= 0.05 * truth.sum((1, 2))
        parts = {
            "miou": (mask, truth),
            "hidden": ((mask & ~visible)[counted], (truth & ~visible)[counted]),
        }
        for name, (a, b) in parts.items():
            iou = (a & b).sum((1, 2)) / (a | b).sum((1, 2)).clamp(min=1)
            scores.setdefault(f"{name}@{len(mask)}", []).extend(iou.tolist())
    return {name: round(100 * float(np.mean(values)), 1) for name, values in scores.items()}


def main(
    cache: Path,
    run: Annotated[Path, typer.Argument(help="Gets checkpoint.pt and the bundle, in model/.")],
    model: str = "vitl-128",
    start_from: Annotated[str | None, typer.Option(help="A model of either crop size.")] = None,
    steps: int = 900,
    rate: float = 2e-3,
    dropout: float = 0.15,
    validation: Annotated[Path | None, typer.Option(help="A cache to score on.")] = None,
    hold_out: Annotated[list[str] | None, typer.Option(help="Clips not to train on.")] = None,
    report_every: int = 200,
    seed: int = 0,
) -> None:
    torch.manual_seed(seed)
    student = Student(pretrained_network(PUBLISHED_SIZES[model]), dropout)
    optimisers = optimisers_for(student, rate)
    sampler = Sampler(cache, hold_out or [])
    names = sampler.scan()
    if not names:
        raise InputError(f"{cache} has no scenes to train on")
    checkpoint = run / "checkpoint.pt"
    run.mkdir(parents=True, exist_ok=True)
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        done, sampler.visits = saved["step"], Counter(saved["visits"])
        student.load_state_dict(saved["student"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
    else:
        adapter = dict(find_bundle(start_from).own_weights()) if start_from else None
        student.eval().start([load_file(cache / name) for name in names[:32]], adapter)

    losses, step_size = (
        [],
        TUBELETS_A_STEP if student.config.crop_size <= 128 else TUBELETS_A_STEP // 2,
    )
    for step in range(done + 1, steps + 1):
        rng = np.random.default_rng([seed, step])
        torch.manual_seed(int(rng.integers(2**31)))
        batches = sampler.batches(names, step_size, rng)
        scenes = sum(map(len, batches))
        student.train().zero_grad()
        for batch in batches:
            loss = loss_of(student(batch), batch)
            torch.autograd.backward(loss * len(batch) / scenes)
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        for optimiser in optimisers:
            ramp = min(step / WARM_UP, 1.0, 2 * (steps + 1 - step) / steps)
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * ramp
            optimiser.step()

        if step % 25 == 0 or step == steps:
            names = sampler.scan()
            saved = {
                "step": step,
                "visits": dict(sampler.visits),
                "student": student.state_dict(),
                "optimisers": [optimiser.state_dict() for optimiser in optimisers],
            }
            torch.save(saved, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
        if step % report_every == 0 or step == steps:
            with create_directory_atomically(run / "model", replace=True) as draft:
                write_bundle(
                    draft,
                    replace(student.config, crop_rule="remembered", steadying="aligned"),
                    student.adapter(),
                    VJEPA2_LARGE,
                )
            report = {"step": step, "scenes": len(names), "loss": round(float(np.mean(losses)), 3)}
            scores = validate(student, validation) if validation else {}
            print(json.dumps(report | scores), flush=True)
            losses.clear()


if __name__ == "__main__":
    typer.run(main)
