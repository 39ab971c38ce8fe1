"""The training loop. A run resumes from the checkpoint in its directory."""

import json
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from runtime.backends.device import Device
from runtime.errors import InputError, ModelError
from runtime.model.bundle import Bundle
from runtime.model.config import ModelConfig
from training.light.batch_source import BatchSource, DataConfig
from training.light.model import TrainableModel
from training.light.objective import compute_scores, load_held_out
from training.light.train_step import TrainStep
from training.light.weights import load_bundle_state, load_pretrained_state, write_model

_WARM_UP_STEPS = 100
_DECAY_FRACTION = 0.6  # of the run, at its end
_SAVE_SECONDS = 120


@dataclass(frozen=True)
class TrainConfig:
    model: ModelConfig
    data: DataConfig
    license: str | None
    held_out: list[Path]
    start_from: Bundle | None
    interpolation_weight: float  # of the start's weights in the model that is written
    logit_bias: float  # added to that model's logits
    steps: int
    minutes: float
    learning_rate: float
    seed: int
    report_every: int


def select_device() -> tuple[torch.device, torch.dtype]:
    """Return the training device, and the dtype of its matmuls."""
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.device("cuda"), torch.bfloat16 if has_bf16 else torch.float32
    has_bf16 = "bf16" in Device().native_precisions()
    return torch.device("cpu"), torch.bfloat16 if has_bf16 else torch.float32


class Trainer:
    """A run in `directory`. Call `close` to stop its workers."""

    def __init__(self, config: TrainConfig, directory: Path) -> None:
        torch.manual_seed(config.seed)
        self.config, self.directory, (device, dtype) = config, directory, select_device()
        self._initial_state = (
            load_bundle_state(config.start_from, config.model)
            if config.start_from
            else load_pretrained_state(config.model)
        )
        self.model = TrainableModel(config.model, self._initial_state, dtype, device)
        self._held_out = {str(x): load_held_out(x, config.model, device) for x in config.held_out}
        self.step, self.seconds, self.visit_counts = 0, 0.0, Counter[str]()
        self.train_step = TrainStep(
            self.model, lambda: self.batches.build_batch(), config.learning_rate
        )
        if (path := directory / "checkpoint.pt").exists():
            self._load_checkpoint(path, device)
        torch.manual_seed(config.seed + (self.step << 32))
        seed = [config.seed, self.step]
        self.batches = BatchSource(config.data, config.model, self.visit_counts, seed, device)

    def _load_checkpoint(self, path: Path, device: torch.device) -> None:
        saved = torch.load(path, device, weights_only=True)
        if "parameters" not in saved:
            raise InputError(
                f"{path} holds low-rank updates, which cannot be resumed: use a new directory "
                f"with --start-from {self.directory / 'model'}"
            )
        self.step, self.seconds = saved["step"], saved["seconds"]
        self.visit_counts.update(saved["visit_counts"])
        self.model.load_state_dict(self.model.state_dict() | saved["parameters"])
        for optimizer, state in zip(self.train_step.optimizers, saved["optimizers"], strict=True):
            # The groups' settings depend on the device, which may have changed.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def save(self) -> None:
        """Write the checkpoint and the bundle. Raises `ModelError` if a weight is not finite."""
        config, parameters = self.config, self.train_step.parameters
        if not torch.nn.utils.get_total_norm(parameters.values()).isfinite():
            raise ModelError(f"training diverged at --rate {config.learning_rate}: lower it")
        saved = {
            "step": self.step,
            "seconds": self.seconds,
            "visit_counts": dict(self.visit_counts),
            "parameters": parameters,
            "optimizers": [x.state_dict()["state"] for x in self.train_step.optimizers],
        }
        torch.save(saved, temporary := self.directory / "checkpoint.partial")
        temporary.replace(self.directory / "checkpoint.pt")
        state = {name: x.detach().cpu() for name, x in self.model.named_parameters()}
        if config.interpolation_weight:
            # Part of the way back to the start, a model forgets less than it loses of what is new.
            for name, initial in self._initial_state.items():
                state[name] = state[name].lerp(initial, config.interpolation_weight)
        write_model(
            self.directory / "model", config.model, state, config.logit_bias, config.license
        )

    def _get_remaining_fraction(self) -> float:
        return 1 - max(self.step / self.config.steps, self.seconds / 60 / self.config.minutes)

    def _print_report(self, losses: list[Tensor], seconds: float) -> None:
        report = {
            "step": self.step,
            "scenes": len(self.visit_counts),
            "uses": round(self.batches.get_reuse(), 1),
            "loss": round(float(torch.stack(losses).mean()), 3),
            "seconds_a_step": round(seconds / len(losses), 3),
        }
        scores = {
            name: compute_scores(self.model, modes["window"])
            | {"causal": compute_scores(self.model, modes["causal"])}
            for name, modes in self._held_out.items()
        }
        print(json.dumps(report | scores), flush=True)

    def train(self) -> None:
        """Train until the configured steps or minutes are used, and save."""
        start_time, losses = time.monotonic() - self.seconds, list[Tensor]()
        saved_at = reported_at = self.seconds
        while (remaining := self._get_remaining_fraction()) > 0:
            self.batches.prepare_batch()
            factor = min((self.step + 1) / _WARM_UP_STEPS, 1.0, remaining / _DECAY_FRACTION)
            losses.append(self.train_step(factor))
            self.step += 1
            self.seconds = time.monotonic() - start_time
            if self.seconds > saved_at + _SAVE_SECONDS:
                self.save()
                saved_at = self.seconds
            if self._get_remaining_fraction() <= 0 or self.step % self.config.report_every == 0:
                self._print_report(losses, self.seconds - reported_at)
                losses, reported_at = [], self.seconds
        self.save()

    def close(self) -> None:
        """Stop the workers."""
        self.batches.close()


def fit(config: TrainConfig, directory: Path) -> None:
    """Run or resume the training in `directory`, whose `model` gets the bundle."""
    with closing(Trainer(config, directory)) as trainer:
        trainer.train()
