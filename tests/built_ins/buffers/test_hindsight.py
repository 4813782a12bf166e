import collections
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from probes import Keep
from rltrain import SingleAgentEpisode, UserError, View
from rltrain_plugins.buffers import HindsightBuffer
from rltrain_plugins.envs.bit_flip import BitFlip

BITS = ["algorithm=dqn", "buffer=hindsight", "env.id=rltrain_plugins.envs.bit_flip:BitFlip"]
GAMMA = 0.5


def reward(achieved, desired, info):
    return -np.abs(achieved - desired).sum(-1)


def terminated(achieved, desired, info):
    return bool(np.abs(achieved - desired).sum() == 0)  # for single goals only, as PointMaze's


def open_env():
    rules = {"compute_reward": reward, "compute_terminated": terminated}
    return SimpleNamespace(call=lambda name, *arguments: [rules[name](*arguments)], close=lambda: None)


def walk(number, steps, end):
    """At time t it achieves 100 * number + t. Its goal is its last place, or else out of reach."""
    goal = np.array([100.0 * number + (steps if end == "success" else 50)])
    seen = [{"achieved_goal": np.array([100.0 * number + t]), "desired_goal": goal} for t in range(steps + 1)]
    episode = SingleAgentEpisode(number)
    episode.add_env_reset(seen[0])
    for t, obs in enumerate(seen[1:], 1):
        flags = {"terminated": t == steps and end in ("success", "crash"), "truncated": t == steps and end == "limit"}
        episode.add_env_step(obs, action=0, reward=reward(obs["achieved_goal"], goal, {}), **flags)
    return episode


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.sampled_from(["success", "crash", "limit", "open"])), min_size=1, max_size=5
    ),
    st.integers(1, 3),
    st.sampled_from([None, 3]),
    st.sampled_from([7, 100]),
)
def test_a_batch_is_what_the_env_would_have_given_for_its_goal(walks, n_step, seq_len, capacity):
    views = {"obs": View("obs"), "frames": View("obs", "-1:0")}
    sizes = {"n_step": n_step, "seq_len": seq_len, "capacity": capacity}
    buffer = HindsightBuffer(batch_size=40, gamma=GAMMA, views=views, open_env=open_env, **sizes)
    episodes = [walk(number, *plan) for number, plan in enumerate(walks, 1)]
    for start in range(0, 8, 2):  # side by side, as several envs deliver them
        for episode in (episode for episode in episodes if start < len(episode)):
            buffer.add(episode.slice(slice(start, start + 2), len_lookback_buffer=1))
    batch = buffer.sample()
    rewards, discounts = (batch[name].view(40, -1).numpy() for name in ("rewards", "discounts"))
    for row in range(40):
        first, goal = (batch["obs"][key][row].flatten()[0].item() for key in ("achieved_goal", "desired_goal"))
        (number, start), at = divmod(int(first), 100), goal % 100
        steps, end = walks[number - 1]
        assert goal // 100 == number
        assert start < at <= steps or at == 50
        for name in {"obs", "next_obs", "frames", "next_frames"} & set(batch):
            np.testing.assert_array_equal(
                batch[name]["desired_goal"][row], goal * (batch[name]["achieved_goal"][row] > 0)
            )
        for place, t in enumerate(range(start, min(start + (seq_len or 1), steps))):
            total, discount = 0, 1
            for now in range(t + 1, min(t + n_step, steps) + 1):
                total -= discount * abs(now - at)
                discount *= GAMMA * (now != at and not (now == steps and end == "crash"))
            assert (rewards[row, place], discounts[row, place]) == (total, discount)


@pytest.mark.parametrize(("reach", "wanted"), [(1000, {1: 0.2, 2: 0.2, 3: 0.2, 4: 0.2}), (2, {1: 0.4, 2: 0.4})])
def test_four_of_five_goals_are_drawn_evenly_from_the_future(reach, wanted):
    buffer = HindsightBuffer(batch_size=20_000, open_env=open_env, reach=reach)
    buffer.add(walk(0, 4, "limit"))
    obs = buffer.sample()["obs"]
    goals = obs["desired_goal"][obs["achieved_goal"] == 0].tolist()
    shares = {goal: count / len(goals) for goal, count in collections.Counter(goals).items()}
    assert shares == pytest.approx(wanted | {50: 0.2}, abs=0.02)


def test_priorities_count():
    buffer = HindsightBuffer(batch_size=1000, open_env=open_env, alpha=1)
    buffer.add(walk(0, 2, "limit"))
    buffer.update_priorities(index=[0, 1], priority=[9.0, 1.0])
    assert buffer.prioritized
    assert (buffer.sample()["index"] == 0).float().mean() == pytest.approx(0.9, abs=0.03)


@pytest.mark.slow
def test_it_learns_to_flip_bits_that_random_play_rarely_meets(train):
    quick = ["env.kwargs.bits=7", "model.hidden=[64]", "algorithm.lr=0.01", "stop.env_steps=4000", "eval.episodes=50"]
    assert train(*BITS, *quick).eval_return_mean > -3.2  # the best is about -2.5, and failing is -7


class FarGoal(gym.Env):
    """Its one goal is never reached, and only a goal pays."""

    observation_space = Dict(achieved_goal=Box(0, 99), desired_goal=Box(0, 99))
    action_space = Box(-1, 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.step(None)[0], {}

    def step(self, action):
        self.t += 1
        return {"achieved_goal": np.float32([self.t]), "desired_goal": np.float32([99])}, 0.0, False, self.t == 6, {}

    def compute_reward(self, achieved, desired, info):
        return 5.0 * (achieved == desired).all(-1)


@pytest.mark.parametrize("algorithm", ["sac", "xqc"])
def test_normalising_hides_neither_new_goals_nor_their_rewards(train, algorithm):
    overrides = [f"algorithm={algorithm}", "buffer=hindsight", "algorithm.gamma=0.9", "buffer.n_step=1"]
    train(*overrides, "algorithm.learning_starts=60", "stop.env_steps=64", env=FarGoal, callbacks=[keep := Keep()])
    learner = keep.run.learners["default"]
    module = learner.module
    raw = {"achieved_goal": np.float32([[2], [3]]), "desired_goal": np.float32([[3], [2]])}
    seen = module.pipeline.forward(module.accelerator.tensors({"obs": raw}))[0]
    assert seen["achieved_goal"][1] == seen["desired_goal"][0] != seen["desired_goal"][1]
    assert module.pipeline.scaler.factor().item() * 5 / (1 - 0.9) == pytest.approx(10)


class Doubled(BitFlip):
    def step(self, action):
        obs, paid, *rest = super().step(action)
        return obs, 2 * paid, *rest


class ReadsInfo(BitFlip):
    def compute_reward(self, achieved, desired, info):
        return info["bonus"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=CartPole-v1", "needs a Dict observation"),
        (f"env.id={__file__}:Doubled", "paid -2 where its compute_reward gives -1"),
        (f"env.id={__file__}:ReadsInfo", "empty info, but it reads 'bonus'"),
        ("connector=[prev_action_reward]", "past rewards"),
        ("connector=[rnd]", "no connector may change them"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(train, override, message):
    with pytest.raises(rltrain.UserError, match=message):
        train(*BITS, override, "stop.env_steps=64")


def test_it_needs_an_env():
    with pytest.raises(UserError, match="compute_reward"):
        HindsightBuffer(batch_size=1)
