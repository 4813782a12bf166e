from functools import partial

import numpy as np
import pytest
import torch

import rltrain
from probes import Counter, Match, Steady, constant_outputs, module_for, sampler_for

QUICK = ["algorithm=pqn", "model.hidden=[16]", "runner.num_envs=4", "runner.fragment_length=8", "algorithm.lr=0.02"]


def test_the_lambda_returns_and_the_loss_by_hand():
    env = partial(Counter, ((3, "terminated"), (2, "truncated")))
    module, source = module_for(env, "algorithm=pqn", "algorithm.gamma=0.5", "algorithm.q_lambda=0.25")
    constant_outputs(module.algorithm.q[1], [8.0] + [2.0] * (module.spaces.action.n - 1))
    episodes = sampler_for(module, source, num_envs=1).sample(6).episodes["default"]
    module.algorithm.process(episodes)
    # R = r + (R' / 4 + 3 / 4 * 8) / 2, from r alone at a termination, and from r + 8 / 2 at any other end.
    returns = [1 + (5.375 / 4 + 6) / 2, 2 + (3 / 4 + 6) / 2, 3, 1 + (6 / 4 + 6) / 2, 2 + 4, 1 + 4]
    assert episodes.columns["returns"][episodes.step_rows] == pytest.approx(returns)
    batch = {"obs": torch.from_numpy(episodes.columns["obs"][:2]), "actions": torch.tensor([0, 1])}
    batch |= {"returns": torch.tensor([5.0, 6.0]), "rewards": torch.zeros(2)}
    assert module.measure(batch)["q_loss"] == pytest.approx((3**2 + 4**2) / 4)


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2), ("never", 2)])
@pytest.mark.one_in(2)
def test_it_finds_the_known_value(train, end, value):
    result = train(
        *QUICK,
        "algorithm.gamma=0.5",
        "stop.env_steps=1280",
        "normalize=false",
        "metrics.every_steps=32",
        env=partial(Steady, end),
    )
    assert result.metrics["q_mean"] == pytest.approx(value, abs=0.05)


def test_it_finds_the_known_action(train):
    policy = rltrain.load_policy(train(*QUICK, "stop.env_steps=640", env=Match).run_dir)
    assert np.ravel([policy.act(0), policy.act(1)]).tolist() == [0, 1]
