"""Examples from scenes, made in this process or by worker processes."""

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue
from threading import Event, Thread

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from runtime.errors import InputError
from runtime.model.config import ModelConfig
from training.light.batch import Batch, count_tubelets
from training.light.examples import CAUSAL, STILL, make_example
from training.light.mask_errors import add_leak, add_specks
from training.light.sources import SceneSource
from training.light.track_samples import TrackSample
from training.light.wall_occluder import add_wall_occluder
from training.render.model import Array
from training.student import Example

_CHUNK_TUBELETS = 48  # a worker sends at least this many together
_CAUSAL_PROBABILITY = 0.75  # of an example with one tubelet; the others are stills
_SPECK_PROBABILITY, _LEAK_PROBABILITY = 0.12, 0.04
_MAX_EMPTY_SCENES = 1000
_QUEUE_CHUNKS = 64
_POLL_SECONDS = 0.1

Chunk = tuple[list[str], Batch]  # the names of the scenes that gave examples, and those examples


@dataclass
class ExampleDataset(IterableDataset[Chunk]):
    """An endless stream of chunks."""

    sources: list[tuple[SceneSource, float]]  # and their sampling weights
    config: ModelConfig
    visit_counts: Counter[str]  # by scene name
    seed: list[int]
    wall_probability: float
    lengths: list[int]  # each example's tubelet count is drawn from these

    def __iter__(self) -> Iterator[Chunk]:
        cv2.setNumThreads(1)
        worker = get_worker_info()
        if worker:
            os.nice(5)  # the training process must not wait for a core
        index, count = (worker.id, worker.num_workers) if worker else (0, 1)
        rng = np.random.default_rng([*self.seed, index + 1])
        streams = [
            x.iter_scenes(self.visit_counts, np.s_[index::count], rng) for x, _ in self.sources
        ]
        weights = np.array([weight for _, weight in self.sources])
        textures = deque[Array](maxlen=1)  # an image of the previous scene, for walls

        def build_example(sample: TrackSample) -> Example:
            if textures and rng.random() < self.wall_probability:
                sample = add_wall_occluder(sample, textures[0], rng)
            if rng.random() < _SPECK_PROBABILITY:
                sample = add_specks(sample, rng)
            if rng.random() < _LEAK_PROBABILITY:
                sample = add_leak(sample, rng)
            if (length := int(rng.choice(self.lengths))) == 1:
                length = CAUSAL if rng.random() < _CAUSAL_PROBABILITY else STILL
            return make_example(sample, self.config, rng, length)

        while True:
            names, examples, empty_count = [], list[Example](), 0
            while sum(map(count_tubelets, examples)) < _CHUNK_TUBELETS:
                name, samples = next(streams[rng.choice(len(streams), p=weights / weights.sum())])
                names += [name] if samples else []
                empty_count += not samples
                examples += map(build_example, samples)
                textures.extend(sample.frames[0].copy() for sample in samples[:1])
                if empty_count > _MAX_EMPTY_SCENES:
                    raise InputError("the scenes show no object that is large enough to learn from")
            yield names, Batch.from_examples(examples)


class ChunkLoader:
    """Reads `dataset` in `worker_count` processes, or with 0 in the calling thread."""

    def __init__(self, dataset: ExampleDataset, worker_count: int, device: torch.device) -> None:
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            multiprocessing_context="spawn" if worker_count else None,  # no driver survives a fork
            in_order=not worker_count,
        )
        self._chunks: Iterator[Chunk] = iter(loader)
        self._queue: Queue[Chunk | Exception] = Queue(_QUEUE_CHUNKS if device.type == "cuda" else 1)
        self._closed = Event()
        self._thread = Thread(target=self._fill_queue, daemon=True) if worker_count else None
        if self._thread:
            self._thread.start()

    def _fill_queue(self) -> None:
        item: Chunk | Exception | None = None
        while not self._closed.is_set():
            try:
                item = item or next(self._chunks)
            except Exception as error:  # `read_chunk` raises it in the training thread
                item = error
            with suppress(Full):
                self._queue.put(item, timeout=_POLL_SECONDS)
                item = None

    def read_chunk(self, wait: bool = True) -> Chunk | None:
        """Return the next chunk. Without `wait`, return None unless a worker has one ready."""
        if not self._thread:
            return next(self._chunks) if wait else None
        try:
            item = self._queue.get(block=wait)
        except Empty:
            return None
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        """Stop the workers."""
        self._closed.set()
        if self._thread:
            self._thread.join()
        del self._chunks
