"""Which steps the uniform, reservoir and mix-in buffers draw."""

import numpy as np
import pytest

from built_ins.buffers.replay_cases import Chunk, assert_frequencies, counting, draws, episode, pack
from rltrain_plugins.buffers import MixinBuffer, PrioritizedBuffer, ReservoirBuffer, UniformBuffer


@pytest.mark.parametrize("kind", [UniformBuffer, ReservoirBuffer])
def test_stored_steps_are_equally_likely(kind):
    buffer = kind(capacity=10, batch_size=100)
    buffer.add(episode(27))
    ids, counts = np.unique(draws(buffer, 200), return_counts=True)
    assert len(ids) == 10
    assert_frequencies(counts, 0.1, 20_000)


def test_each_pass_without_replacement_visits_every_step_once():
    buffer = UniformBuffer(capacity=10, batch_size=4, replacement=False)
    buffer.add(episode(10))
    next(iter(buffer))  # an abandoned pass takes nothing from the next
    passes = [list(buffer), list(buffer), [buffer.sample() for _ in range(3)], [buffer.sample() for _ in range(3)]]
    orders = [tuple(i for batch in batches for i in batch["index"].tolist()) for batches in passes]
    assert [[len(batch["obs"]) for batch in batches] for batches in passes] == [[4, 4, 2]] * 4
    assert [sorted(order) for order in orders] == [list(range(10))] * 4
    assert len(set(orders)) == 4


def test_a_pass_skips_steps_that_are_overwritten_during_it():
    buffer = UniformBuffer(capacity=10, batch_size=2, replacement=False)
    buffer.add(episode(10))
    batches = iter(buffer)
    first = set(next(batches)["index"].tolist())
    buffer.add(episode(5, id=1))
    assert sorted(i for batch in batches for i in batch["index"].tolist()) == sorted(set(range(5, 10)) - first)


@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer, ReservoirBuffer, MixinBuffer])
def test_a_second_pass_is_as_long_as_the_first(kind):
    buffer = kind(capacity=10, batch_size=4)
    assert list(buffer) == []
    buffer.add(episode(10))
    assert [[len(batch["index"]) for batch in buffer] for _ in range(2)] == [[4, 4, 4]] * 2


@pytest.mark.parametrize("kind", [UniformBuffer, ReservoirBuffer, MixinBuffer])
def test_buffers_without_priorities_ignore_them(kind, recwarn):
    buffer, twin = kind(capacity=5, batch_size=4), kind(capacity=5, batch_size=4)
    buffer.add(episode(5))
    twin.add(episode(5))
    buffer.update_priorities(index=[0], priority=[1e9])
    assert draws(buffer, 3).tolist() == draws(twin, 3).tolist()
    assert not buffer.prioritized and not recwarn


def test_the_reservoir_keeps_every_step_with_the_same_probability():
    counts, columns = np.zeros(20), counting(20)
    chunks = [pack(Chunk(columns, start, stop)) for start, stop in [(0, 3), (3, 6), (6, 7), (7, 20)]]
    for seed in range(1000):
        buffer = ReservoirBuffer(capacity=5, batch_size=128, seed=seed)
        for chunk in chunks:
            buffer.add(chunk)
        counts[np.unique(draws(buffer, 1))] += 1
    assert counts.sum() == 5000
    assert_frequencies(counts, 5 / 20, 1000)


def test_mixin_serves_fresh_steps_once_in_order_and_rounds_without_bias():
    buffer = MixinBuffer(capacity=100_000, batch_size=10, replay_ratio=0.66)
    buffer.add(episode(100_000))
    served, shares = 0, []
    for _ in range(2000):
        ids = buffer.sample()["index"].tolist()
        fresh = 4 if ids[3] == served + 3 else 3
        assert len(ids) == 10 and ids[:fresh] == list(range(served, served + fresh))
        served += fresh
        shares.append(fresh)
    assert_frequencies(shares.count(4), 0.4, 2000)


@pytest.mark.parametrize(("ratio", "sizes"), [(0.75, [16, 8, 0]), (0, [6, 0, 0]), (1, [16, 16, 16])])
def test_a_mixin_batch_shrinks_to_keep_its_ratio(ratio, sizes):
    buffer = MixinBuffer(capacity=10, batch_size=16, replay_ratio=ratio)
    buffer.add(episode(6))
    assert [len(buffer.sample()["obs"]) for _ in sizes] == sizes


def test_mixin_skips_fresh_steps_that_were_overwritten():
    buffer = MixinBuffer(capacity=3, batch_size=8, replay_ratio=0)
    buffer.add(episode(7))
    assert buffer.sample()["index"].tolist() == [4, 5, 6]
