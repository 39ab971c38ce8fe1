"""The replay buffer, with examples whose values identify them."""

from collections import Counter
from itertools import count

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from training.light.batch import Batch
from training.light.replay_buffer import ReplayBuffer, plan_lengths

CPU = torch.device("cpu")


def create_chunk(lengths, identifiers):
    return Batch.from_examples(
        [{"tubelets": torch.arange(n), "id": torch.full((n,), next(identifiers))} for n in lengths]
    )


@given(st.integers(0, 600), st.integers(1, 20))
def test_planned_lengths_fill_the_batch(tubelet_count, max_length):
    lengths = plan_lengths(tubelet_count, max_length)
    assert sum(lengths) == tubelet_count and all(1 <= x <= max_length for x in lengths)


def test_a_large_batch_has_every_length():
    assert Counter(plan_lengths(256, 12)) == {12: 4, 6: 9, 3: 21, 1: 91}


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_batches_hold_whole_distinct_examples_while_the_ring_wraps(seed):
    rng, identifiers, lengths = np.random.default_rng(seed), count(), [1, 1, 3, 6]
    buffer = ReplayBuffer(lengths, create_chunk(lengths, identifiers), CPU)
    while buffer.inserted_count < 2000:
        buffer.insert_chunk(create_chunk(rng.choice([1, 3, 6], 9).tolist(), identifiers))
        buffer.select_batch(rng)
        batch = buffer.gather_batch()
        assert batch["tubelets"].tolist() == [t for n in lengths for t in range(n)]
        assert list(Counter(batch["id"].tolist()).values()) == lengths


def test_every_example_is_used_before_any_is_repeated():
    rng, identifiers, used = np.random.default_rng(0), count(), []
    buffer = ReplayBuffer([1, 1], create_chunk([1], identifiers), CPU)
    assert not buffer.has_batch()
    for chunk_size in (19, 10):
        buffer.insert_chunk(create_chunk([1] * chunk_size, identifiers))
        while len(used) < buffer.inserted_count:
            buffer.select_batch(rng)
            used += buffer.gather_batch()["id"].tolist()
    assert sorted(used) == list(range(30)) != used
