"""Steps are dealt to learners with none lost, doubled or changed."""

import numpy as np
import pytest
import torch

from built_ins.buffers.replay_cases import Chunk, pack
from rltrain import View
from rltrain.training.crew import dealing
from rltrain_plugins.buffers import MixinBuffer, PrioritizedBuffer, ReservoirBuffer, UniformBuffer

VIEWS = {"obs": View("obs", "-2:0"), "paid": View("rewards", -1)}


def test_owners_are_even():
    for total, learners in np.random.default_rng(0).integers(1, [3000, 9], (200, 2)):
        counts = np.bincount(dealing.owners(np.arange(total), total, learners), minlength=learners)
        assert len(counts) == learners
        assert np.ptp(counts) <= 1


def filled(buffer, rng, first):
    """Three envs' fragments. A step's action is its own number, and its observation and rewards follow from that."""
    numbers, times = [first + 1000 * i for i in range(3)], [0, 0, 0]
    for _ in range(rng.integers(5, 30)):
        for env in range(3):
            count, steps = numbers[env] + np.arange(200), int(rng.integers(1, 6))
            columns = {"obs": count * 1.0, "actions": count, "rewards": -1.0 * count, "shaped_rewards": 2.0 * count}
            end = rng.choice(["", "terminated", "truncated"], p=[0.7, 0.2, 0.1])
            buffer.add(
                pack(Chunk(columns, times[env], times[env] + steps, numbers[env], None, min(times[env], 2), end))
            )
            numbers[env], times[env] = (numbers[env] + 3000, 0) if end else (numbers[env], times[env] + steps)
    if buffer.prioritized:
        for batch in (buffer.sample() for _ in range(3)):
            buffer.update_priorities(index=batch["index"], priority=batch["actions"] % 7)
    return buffer


def steps_of(buffer):
    """All that a batch says of each step that can be drawn."""
    ring = buffer._ring
    if isinstance(buffer, ReservoirBuffer):
        batch = buffer._gather(ring.kept, places := np.arange(len(buffer)), places, np.ones(len(buffer)))
    else:
        batch = buffer._batch(ids := np.arange(ring.oldest, ring.added), np.ones(len(buffer)))
        batch["mass"] = buffer._tree.masses(len(buffer))[ids % buffer.capacity] if buffer.prioritized else ids * 0
    del batch["index"]
    return [repr({name: torch.as_tensor(batch[name][i]).tolist() for name in batch}) for i in range(len(buffer))]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", [UniformBuffer, PrioritizedBuffer, ReservoirBuffer, MixinBuffer])
@pytest.mark.parametrize("seed", range(3))
def test_replay_is_dealt_out_whole(kind, seed):
    rng = np.random.default_rng(seed)
    before, after = rng.integers(1, 5, 2)

    def buffers(count):
        return [kind(capacity=240 // count, batch_size=240, views=VIEWS, seed=seed) for _ in range(count)]

    old, new = [filled(buffer, rng, 500_000 * i + 1) for i, buffer in enumerate(buffers(before))], buffers(after)
    everything = dealing.pooled([buffer.contents() for buffer in old])
    for rank, buffer in enumerate(new):
        buffer.refill(dealing.hand(everything, rank, after, lookback=2))
    expected = sorted(step for buffer in old for step in steps_of(buffer))
    assert sorted(step for buffer in new for step in steps_of(buffer)) == expected
    assert np.ptp(list(map(len, new))) <= 1
    if kind is ReservoirBuffer and len(expected) == 240:
        assert sum(b._ring.added for b in new) == pytest.approx(sum(b._ring.added for b in old), abs=4)
    for buffer in new:  # and they go on
        assert len(set(steps_of(filled(buffer, rng, 3_000_001)))) == len(buffer)
