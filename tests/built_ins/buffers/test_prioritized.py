import numpy as np
import pytest
import torch

from built_ins.buffers.replay_cases import assert_frequencies, assert_same, by_index, draws, episode
from rltrain import UserError
from rltrain_plugins.buffers import PrioritizedBuffer
from rltrain_plugins.buffers.sum_tree import SumTree


def filled(priorities, **settings):
    buffer = PrioritizedBuffer(**{"capacity": len(priorities), "batch_size": 500, "alpha": 1, "beta": 1} | settings)
    buffer.add(episode(len(priorities)))
    buffer.update_priorities(index=np.arange(len(priorities)), priority=priorities)
    return buffer


def weights(buffer):
    return by_index(buffer.sample(), "weights")


@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_draws_and_weights_follow_the_priorities(alpha):
    priorities = np.random.default_rng(0).uniform(0.5, 3, 300)
    buffer = PrioritizedBuffer(capacity=300, batch_size=1000, alpha=alpha, beta=0.4)
    buffer.add(episode(410))
    buffer.update_priorities(index=np.arange(110, 410), priority=priorities)
    probabilities = (priorities + 1e-6) ** alpha / np.sum((priorities + 1e-6) ** alpha)
    assert_frequencies(np.bincount(draws(buffer, 300) - 110), probabilities, 300_000)
    batch = buffer.sample()
    expected = (probabilities[batch["index"] - 110] / probabilities.min()) ** -0.4
    np.testing.assert_allclose(batch["weights"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("priorities", "probabilities", "expected"), [([1, 3], [0.25, 0.75], [1, 1 / 3]), ([0, 0], [0.5, 0.5], [1, 1])]
)
def test_worked_probabilities_and_weights(priorities, probabilities, expected):
    buffer = filled(priorities)
    assert_frequencies(np.bincount(draws(buffer, 20)), probabilities, 10_000)
    assert weights(buffer) == pytest.approx(dict(enumerate(expected)), rel=1e-5)


def test_weights_are_relative_to_the_least_of_all_steps_not_of_the_batch():
    assert weights(filled([0, 1], batch_size=4)) == pytest.approx({1: 1e-6}, rel=1e-4)


def test_a_new_step_gets_the_largest_priority_so_far_raised_to_alpha_once():
    buffer = filled([1, 16, 1], alpha=0.5)
    buffer.update_priorities(index=[1], priority=[4])
    buffer.add(episode(1, id=1))
    assert weights(buffer) == pytest.approx({1: 1 / 2, 2: 1, 3: 1 / 4}, rel=1e-5)


def test_an_update_for_an_overwritten_step_is_dropped():
    buffer = filled([1, 1, 1])
    buffer.add(episode(1, id=1))
    before = buffer.state_dict()
    buffer.update_priorities(index=[0], priority=[9])
    assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_last_of_duplicate_updates_wins(dtype):
    buffer = filled([1, 1])
    priority = torch.tensor([8, 1, 2], dtype=dtype, requires_grad=True)
    buffer.update_priorities(index=torch.tensor([0, 1, 0]), priority=priority)
    assert weights(buffer) == pytest.approx({0: 0.5, 1: 1}, rel=1e-5)


@pytest.mark.parametrize(
    ("index", "priority", "message"),
    [
        ([0, 1], [5, np.nan], "finite"),
        ([0, 1], [5, np.inf], "finite"),
        ([0, 1], [5, -np.inf], "negative"),
        ([0, 1], [5, -1], "negative"),
        ([0, 1], [5], "2 indices but 1 priorities"),
        ([0, 2], [5, 5], "not the id"),
        ([0.5], [5], "not the id"),
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(index, priority, message):
    buffer = filled([1, 3])
    before = buffer.state_dict()
    with pytest.raises(UserError, match=message):
        buffer.update_priorities(index=index, priority=priority)
    assert_same(buffer.state_dict(), before)


def test_the_tree_does_not_drift_and_never_draws_an_empty_place():
    random, tree = np.random.default_rng(0), SumTree(500)
    tree.fill(0, 100, 1.0)
    for _ in range(1000):
        tree.assign(random.integers(100, size=32), 10 ** random.uniform(-8, 8, 32))
        places, _ = tree.find(np.array([0, random.random(), np.nextafter(1, 0), 1]))
        assert places.min() >= 0 and places.max() < 100
    masses = tree.masses(100)
    middles = (masses.cumsum() - masses / 2) / masses.sum()
    heavy = np.flatnonzero(masses > 1e-10 * masses.sum())
    assert tree.find(middles[heavy])[0].tolist() == heavy.tolist()
