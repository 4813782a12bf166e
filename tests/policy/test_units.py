"""Learning is the same in any units, and what comes out is in the env's."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from probes import Keep, Noise, Steady, module_for
from rltrain import Episodes, Moments, SingleAgentEpisode
from rltrain.episodes.returns import running_returns
from rltrain.training.learner import Learner

SCALES, OFFSETS = np.array([1e-3, 3e3, 1, 40]), np.array([5, -2e4, 0, 1e3])
SMALL = ["model.hidden=[16]", "algorithm.batch_size=16", "runner.num_envs=2", "runner.fragment_length=12"]
REPLAY = ["algorithm.learning_starts=30", "algorithm.replay_ratio=0.5"]


class InUnits(gym.Wrapper):
    def __init__(self, name, reward=1.0):
        super().__init__(gym.make(name, max_episode_steps=15))
        size, other = self.env.observation_space.shape[0], reward != 1
        self.scales, self.offsets = (SCALES[:size], OFFSETS[:size]) if other else (1, 0)
        self.observation_space, self.reward = Box(-np.inf, np.inf, (size,), np.float64), reward

    def convert(self, obs):
        return np.asarray(obs, np.float64) * self.scales + self.offsets

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return self.convert(obs), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return self.convert(obs), reward * self.reward, *rest


def assert_same_learning(results, reward):
    own, other = (
        torch.cat([w.flatten() for w in rltrain.load_policy(r.run_dir).modules["default"].parameters()])
        for r in results
    )
    assert results[0].updates > 8
    assert (own - other).abs().max() < 2e-3 and (own - other).abs().mean() < 2e-5  # Adam magnifies rounding
    for name in {"episode_return_mean", "q_mean", "td_error", "conservative_gap"} & set(results[0].metrics):
        assert results[1].metrics[name] == pytest.approx(reward * results[0].metrics[name], rel=2e-3), name


@pytest.mark.parametrize(
    ("env", "reward", "overrides"),
    [
        ("CartPole-v1", 5e-4, "algorithm=ppo"),
        ("Pendulum-v1", 2e3, "algorithm=ppo algorithm.value_clip=0.1"),
        ("CartPole-v1", 2e3, "algorithm=dqn buffer=prioritized"),
        ("Pendulum-v1", 5e-4, "algorithm=sac"),
        ("CartPole-v1", 2e3, "algorithm=sac"),
        ("Pendulum-v1", 2e3, "algorithm=td3"),
        ("Pendulum-v1", 5e-4, "algorithm=ppo connector=[frame_stack,prev_action_reward]"),
        ("CartPole-v1", 5e-4, "algorithm=dqn connector=[normalize_obs,normalize_reward]"),
        ("Pendulum-v1", 2e3, "algorithm=ppo model=lstm model.max_seq_len=4 model.prev_reward=true"),
        ("Pendulum-v1", 2e3, "algorithm=ppo runner=subprocess runner.workers=1"),
    ],
)
@pytest.mark.one_in(10)
def test_the_first_updates_are_the_same_in_any_units(train, env, reward, overrides):
    overrides = [*overrides.split(), *SMALL, *([] if "ppo" in overrides else REPLAY), "stop.env_steps=72"]
    assert_same_learning([train(*overrides, env=partial(InUnits, env, unit)) for unit in (1, reward)], reward)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("algorithm", ["bc", "iql", "cql"])
def test_so_are_those_from_a_dataset(train, tmp_path, env, algorithm):
    results = []
    for unit in (1, 2e3):
        world, steps = InUnits(env, unit), []
        world.action_space.seed(0)
        for episode in range(8):
            (obs, _), over = world.reset(seed=episode), False
            while not over:
                after, reward, terminated, truncated, _ = world.step(action := world.action_space.sample())
                steps.append((obs, action, reward, after, terminated, truncated))
                obs, over = after, terminated or truncated
        names = "obs", "actions", "rewards", "next_obs", "terminals", "timeouts"
        np.savez(tmp_path / f"{unit}.npz", **dict(zip(names, zip(*steps, strict=True), strict=True)))
        overrides = [f"algorithm={algorithm}", f"dataset.path={tmp_path}/{unit}.npz", *SMALL[:2], "stop.updates=20"]
        results.append(train(*overrides, env=partial(InUnits, env, unit)))
    assert_same_learning(results, 2e3)


def test_so_are_those_of_several_agents(train):
    from mpe2 import simple_spread_v4

    def game(unit):
        env = simple_spread_v4.parallel_env()
        world, observation, reward = env.unwrapped, env.unwrapped.scenario.observation, env.unwrapped.scenario.reward
        world.local_ratio = 1
        world.scenario.observation = lambda *arguments: observation(*arguments) * unit
        world.scenario.reward = lambda agent, state: (reward(agent, state) - agent.state.p_pos[0]) * unit
        return env

    results = [train("env=pettingzoo", *SMALL, "stop.env_steps=72", env=partial(game, unit)) for unit in (1, 1024)]
    assert_same_learning(results, 1024)


def test_without_normalising_the_units_matter(train):
    results = [
        train(*SMALL, "normalize=false", "stop.env_steps=72", env=partial(InUnits, "CartPole-v1", u)) for u in (1, 9)
    ]
    with pytest.raises(AssertionError):
        assert_same_learning(results, 9)


@pytest.mark.slow
def test_a_loaded_and_an_exported_policy_carry_the_statistics(train):
    import onnxruntime

    from rltrain.serving.onnx_file import export

    envs = [partial(InUnits, "Pendulum-v1", unit) for unit in (1, 9)]
    runs = [train(*SMALL, "stop.env_steps=240", env=env).run_dir for env in envs]
    own, other = map(rltrain.load_policy, runs)
    seen = np.float64([[1, 0, 0], [0, 1, 3], [-1, 0, -2]])
    expected, converted = np.stack(list(map(own.act, seen))), envs[1]().convert(seen)
    assert np.ptp(expected) > 0.05
    assert np.stack(list(map(other.act, converted))) == pytest.approx(expected, abs=1e-3)
    export(other.modules["default"], runs[1] / "policy.onnx")
    (actions,) = onnxruntime.InferenceSession(runs[1] / "policy.onnx").run(None, {"obs": converted})
    assert actions == pytest.approx(expected, abs=1e-3)


def episode(observations, rewards, **options):
    observations = [np.float32([value]) for value in observations]
    return SingleAgentEpisode(
        observations=observations, actions=[0] * len(rewards), rewards=rewards, len_lookback_buffer=0, **options
    )


@pytest.mark.parametrize("overrides", [["normalize=true"], ["connector=[normalize_obs]"]])
def test_large_entries_of_the_first_rollout_are_told_apart(overrides):
    module, _ = module_for(Steady, *overrides)
    Learner(module).process(Episodes.from_episodes([episode([50, 900, 0], [0.0, 0.0])]))
    assert module.pipeline({"obs": torch.tensor([[50.0], [900.0]])})[0].flatten().tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize("overrides", [["normalize=true"], ["connector=[normalize_reward]"]])
def test_a_first_sparse_reward_and_a_later_one_replay_as_the_same_number(overrides):
    module, _ = module_for(
        Steady, "algorithm=dqn", "buffer.n_step=3", "algorithm.gamma=1", "algorithm.batch_size=999", *overrides
    )
    learner = Learner(module)
    for rewards in ([0.0] * 300 + [1.0], *[[0.0, 1.0]] * 40):
        episodes = Episodes.from_episodes([episode([0] * (len(rewards) + 1), rewards, terminated=True)])
        learner.process(episodes)
        learner.buffer.add(episodes)
    raw = learner.buffer.sample()
    replayed = module.batches.prepare(raw)["rewards"][raw["discounts"] == 0]
    assert raw["index"][raw["discounts"] == 0].min() <= 300
    assert replayed.min() == replayed.max() > 1


def test_a_users_connector_sees_the_envs_units_and_padding_spoils_no_statistic(train, tmp_path):
    (tmp_path / "before.py").write_text(
        """if True:
        import rltrain

        class Before(rltrain.Connector):
            views = {"before": rltrain.View("obs", -1)}

            def forward(self, before):
                assert ((before == 0) | (before >= 1000)).all()
                return before

        @rltrain.hookimpl
        def rltrain_register(register):
            register("connector", "before", Before)
        """
    )
    keep, env = Keep(), partial(Noise, Box(1000, 1001, (1,)), Discrete(2))
    train(f"plugins=[{tmp_path}/before.py]", "connector=[before]", "stop.env_steps=1", env=env, callbacks=[keep])
    moments = keep.module.pipeline.standardizer.moments
    assert (moments.mean.item(), moments.variance.item()) == pytest.approx((1000.5, 1 / 12), abs=0.03)


def test_what_has_no_units_is_left_alone_and_pixels_share_their_channels_statistics():
    space = Dict(
        bytes=Box(0, 255, (6, 6, 3), np.uint8),
        depth=Box(0, 9, (6, 6, 2)),
        door=Discrete(2),
        flags=Box(0, 1, (2,), bool),
    )
    moments = module_for(partial(Noise, space, Discrete(2)), "normalize=true")[0].pipeline.standardizer.moments
    assert {name: item.mean.shape for name, item in moments.items() if item} == {"depth": (2,)}


def test_an_entry_that_never_varied_is_ignored():
    moments = Moments((2,))
    for values in torch.tensor([[[0.1, 1.0]], [[0.1, 3.0]]]):
        moments.add(values)
    assert moments.standardize(torch.tensor([[7.0, 3.0]]), 10).tolist() == [[0, 1]]


@pytest.mark.parametrize("overrides", [[], ["normalize=false", "model.activation=tanh", "model.layer_norm=false"]])
@pytest.mark.one_in(2)
def test_init_from_acts_as_its_source_whatever_the_defaults_are(train, overrides):
    base = ["env.id=Pendulum-v1", "stop.env_steps=1"]
    first = train(*base, *overrides, "model.hidden=[8]")
    second = train(
        *base, f"init_from={first.run_dir}", "algorithm.lr=0", "runner.fragment_length=1", "runner.num_envs=1"
    )
    old, new = (rltrain.load_policy(run.run_dir).act([0, 1, 4]) for run in (first, second))
    assert new == pytest.approx(old, rel=0.02)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=12), min_size=1, max_size=4),
    st.integers(1, 5),
    st.sampled_from([0, 0.5, 1]),
)
def test_running_returns_equal_the_recurrence_wherever_episodes_are_cut(rewards, cut, gamma):
    whole = [episode([0] * (len(row) + 1), list(map(float, row)), terminated=True) for row in rewards]
    chunks = [part[start : start + cut] for part in whole for start in range(0, len(part), cut)]
    carried, expected = {}, []
    found = [
        running_returns(Episodes.from_episodes(chunks[i : i + 3]), gamma, carried) for i in range(0, len(chunks), 3)
    ]
    for row in rewards:
        expected += [sum(gamma**k * reward for k, reward in enumerate(row[t::-1])) for t in range(len(row))]
    assert np.concatenate(found).tolist() == pytest.approx(expected)
    assert carried == {}
