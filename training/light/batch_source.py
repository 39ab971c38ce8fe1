"""A training step's batch: replayed examples from scenes, and new collages."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from runtime.model.config import ModelConfig
from training.light.augmentation import augment_batch
from training.light.batch import Batch
from training.light.collage import CollageGenerator
from training.light.data_loader import ChunkLoader, ExampleDataset
from training.light.photographs import load_canvases
from training.light.replay_buffer import ReplayBuffer, plan_lengths
from training.light.sources import Photographs, RenderedScenes, Source

_MAX_COLLAGE_LENGTH = 3
_COLLAGE_SINGLE_FRACTION = 0.5  # a photograph's shape changes little, so most collages are short
_MAX_CHUNKS_PER_STEP = 4  # of those that are ready and not needed yet
_MAX_LEAD_BATCHES = 20  # of unused examples, so that a batch mixes many scenes


@dataclass(frozen=True)
class DataConfig:
    sources: list[tuple[Source, float]]  # and their sampling weights
    tubelets_per_step: int
    max_example_length: int
    wall_probability: float
    reuse_count: int | None  # mean uses of an example; with None, a step never waits for new ones
    worker_count: int


class BatchSource:
    """`prepare_batch` does a step's work on the host, and `build_batch` that on the device.

    `visit_counts`, by scene name, is updated as scenes arrive.
    """

    def __init__(
        self,
        data: DataConfig,
        config: ModelConfig,
        visit_counts: Counter[str],
        seed: list[int],
        device: torch.device,
    ) -> None:
        self._data, self._visit_counts, self._device = data, visit_counts, device
        self._rng = np.random.default_rng(seed)
        photos = [(x.paths, w) for x, w in data.sources if w and isinstance(x, Photographs)]
        scenes = [(x, w) for x, w in data.sources if w and not isinstance(x, Photographs)]
        photo_fraction = sum(w for _, w in photos) / sum(w for _, w in data.sources)
        collage_tubelets = round(photo_fraction * data.tubelets_per_step)
        only_two_frames = all(
            isinstance(x, RenderedScenes) and x.two_frame_fraction == 1 for x, _ in scenes
        )
        max_length = 1 if only_two_frames else data.max_example_length
        self._scene_lengths = plan_lengths(data.tubelets_per_step - collage_tubelets, max_length)
        single_count = int(_COLLAGE_SINGLE_FRACTION * collage_tubelets)
        max_length = min(data.max_example_length, _MAX_COLLAGE_LENGTH)
        collage_lengths = [1] * single_count + plan_lengths(
            collage_tubelets - single_count, max_length
        )
        # Descending and then ascending, so that all examples with one tubelet are adjacent.
        collage_lengths.reverse()
        self.lengths = collage_lengths + self._scene_lengths
        self._example_indices = torch.repeat_interleave(torch.tensor(self.lengths)).to(device)
        is_replayed = torch.arange(data.tubelets_per_step, device=device) >= collage_tubelets
        self._paste_probabilities = data.wall_probability * is_replayed

        self._buffer: ReplayBuffer | None = None
        self._loader: ChunkLoader | None = None
        self._collages: CollageGenerator | None = None
        if collage_lengths:
            canvases = load_canvases([path for paths, _ in photos for path in paths], device)
            weights = [weight / len(paths) for paths, weight in photos for _ in paths]
            self._collages = CollageGenerator(canvases, weights, collage_lengths, config.crop_size)
        if self._scene_lengths:
            dataset = ExampleDataset(
                scenes, config, visit_counts, seed, data.wall_probability, self._scene_lengths
            )
            self._loader = ChunkLoader(dataset, data.worker_count, device)

    def _insert_chunk(self, loader: ChunkLoader, wait: bool) -> bool:
        if (chunk := loader.read_chunk(wait)) is None:
            return False
        self._visit_counts.update(chunk[0])
        if self._buffer:
            self._buffer.insert_chunk(chunk[1])
        else:
            self._buffer = ReplayBuffer(self._scene_lengths, chunk[1], self._device)
        return True

    def _needs_examples(self, buffer: ReplayBuffer) -> bool:
        if not buffer.has_batch():
            return True
        if self._data.reuse_count is None:
            return False
        # The lead starts small, so that training starts early.
        batch_size = sum(self._scene_lengths)
        lead = min(_MAX_LEAD_BATCHES * batch_size, batch_size + buffer.selected_count / 6)
        return buffer.inserted_count < buffer.selected_count / self._data.reuse_count + lead

    def prepare_batch(self) -> None:
        """Store new examples, and select the next batch's."""
        if not self._loader:
            return
        while not self._buffer or self._needs_examples(self._buffer):
            self._insert_chunk(self._loader, wait=True)
        for _ in range(_MAX_CHUNKS_PER_STEP if self._data.reuse_count is None else 0):
            if not self._insert_chunk(self._loader, wait=False):
                break
        self._buffer.select_batch(self._rng)

    @torch.no_grad()
    def build_batch(self) -> Batch:
        """Return the augmented batch. A CUDA graph can capture this."""
        parts = [self._collages.generate_batch()] if self._collages else []
        parts += [self._buffer.gather_batch()] if self._buffer else []
        tensors = {name: torch.cat([x[name] for x in parts]) for name in parts[0]}
        tensors = augment_batch(tensors, self._example_indices, self._paste_probabilities)
        return Batch(tensors, self.lengths)

    def get_reuse(self) -> float:
        """Return the mean number of uses of a scene's example so far."""
        return self._buffer.selected_count / self._buffer.inserted_count if self._buffer else 1.0

    def close(self) -> None:
        """Stop the workers."""
        if self._loader:
            self._loader.close()
