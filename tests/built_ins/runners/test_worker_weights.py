import copy

import gymnasium as gym
import pytest
import torch

from rltrain import PolicyModule
from rltrain.accelerate import Accelerator
from rltrain.config import compose, typed
from rltrain.spaces import Spaces
from rltrain_plugins.runners.worker_weights import Weights, load_weights


@pytest.fixture(scope="module")
def config():
    return typed.from_composed(compose.compose(["algorithm=sac", "connector=[normalize_obs]"]))


def policy(config, name):
    spaces = Spaces(gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(-1, 1, (1,)))
    return PolicyModule(name, config, spaces, Accelerator(compile=False))


def greedy(module):
    with torch.no_grad():
        return module.act(module.batches.observations({"obs": torch.ones(1, 3)}), None)["actions"]


def size(module):
    return 4 * sum(weight.numel() for weight in module.parameters())


def test_workers_get_what_acting_reads_and_only_when_it_changes(config):
    ours = {name: policy(config, name) for name in ("trained", "frozen")}
    theirs = {name: policy(config, "another seed") for name in ours}
    weights = Weights(ours, share=copy.copy)
    weights.update()
    first = weights.since(0)
    load_weights(theirs, first)
    assert all(torch.equal(greedy(ours[name]), greedy(theirs[name])) for name in ours)
    assert len(first) < 2 * size(ours["trained"]) / 4  # of five like networks, only the actor acts

    with torch.no_grad():
        for weight in ours["trained"].parameters():
            weight.mul_(0.5)
    ours["trained"].pipeline.connectors[0].moments.mean.fill_(3)
    weights.update()
    changes = weights.since(1)
    load_weights(theirs, changes)
    assert torch.equal(greedy(ours["trained"]), greedy(theirs["trained"]))
    assert len(changes) < 0.51 * len(first)
    assert weights.since(1) is changes  # shared once for all workers
    assert weights.since(2) is None
    assert len(weights.since(0)) == len(first)  # a replacement needs the frozen policy too


def test_a_policy_that_branches_on_its_data_is_sent_whole(config):
    module = policy(config, "branching")
    act = module.algorithm.act
    module.algorithm.act = lambda obs, noise: act(obs, noise if obs.values.sum() > 0 else None)
    weights = Weights({"branching": module}, share=copy.copy)
    weights.update()
    assert len(weights.since(0)) > size(module)
