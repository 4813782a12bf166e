"""A run that has not learned says why, and a healthy one says nothing."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import rltrain
from probes import Match, Steady
from rltrain.training.history import History

QUICK = [
    "model.hidden=[8]",
    "runner.num_envs=4",
    "runner.fragment_length=32",
    "stop.env_steps=1500",
    "eval.episodes=40",
]


class Blindfolded(Match):
    def reset(self, **options):
        super().reset(**options)
        return 0, {}


class Scripted(gym.Env):
    """Pays `pay(share of 1500 steps)`, whatever the action."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, pay):
        self.pay, self.steps = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.steps += 4
        return 0, self.pay(self.steps / 1500) + 0.01 * self.np_random.normal(), True, False, {}


@pytest.mark.one_in(11)
@pytest.mark.parametrize(
    ("env", "overrides", "said"),
    [
        (Match, ["algorithm.lr=0.02"], []),
        (Match, ["algorithm.lr=0.02", "eval.episodes=0"], []),
        (
            Steady,
            [],
            ["no better than random play: it returns 1 against 1", "reward never varied: every episode returned 1"],
        ),
        (Steady, ["eval.episodes=0"], ["no better than random", "reward never varied"]),
        (Blindfolded, [], ["no better than random", "critic explains nothing"]),
        (
            Blindfolded,
            ["algorithm.lr=3", "algorithm.clip=99"],
            ["no better than random", "critic", "Exploration collapsed"],
        ),
        (Blindfolded, ["normalize=false"], ["no better than random", "critic", "normalize=true"]),
        (partial(Scripted, lambda t: t), [], ["still rising"]),
        (partial(Scripted, lambda t: min(t, 0.5)), [], []),
        (partial(Scripted, lambda t: t * (t < 0.7)), ["algorithm.value_weight=1"], ["return fell", "critic"]),
        (Steady, ["stop.env_steps=500"], []),
    ],
)
def test_what_a_run_says_at_its_end(train, warnings, env, overrides, said):
    found = train(*QUICK, *overrides, env=env).metrics["diagnosis"]
    assert [words in line for words, line in zip(said, found, strict=True)] == [True] * len(said), found
    assert warnings == ["\n".join(found)] * bool(said)


@pytest.mark.slow
def test_the_advice_to_train_on_can_be_run(train):
    env = partial(Scripted, lambda t: min(t, 1))
    result = train(*QUICK, env=env)
    *_, run_dir, override = result.metrics["diagnosis"][0].split()
    longer = rltrain.resume(run_dir, [override], env=env)
    assert (longer.env_steps, longer.metrics["diagnosis"]) == (3 * result.env_steps, [])


@pytest.mark.slow
def test_a_policy_that_was_good_from_its_start_is_healthy(train):
    first = train(*QUICK, "algorithm.lr=0.02", env=Match)
    assert train(*QUICK, f"init_from={first.run_dir}", env=Match).metrics["diagnosis"] == []


def test_the_history_stays_small_and_keeps_its_means():
    history = History()
    for step in range(20_000):
        history.add(step, np.array([step // 10_000 * 5.0]))
    assert len(history.state_dict()["bins"]) <= 256
    assert [history.level(0, 9000).mean, history.level(10_000, 20_000).mean, history.level(0, 20_000).mean] == [
        0,
        5,
        2.5,
    ]
