"""The stepping loop against a slow model of what an env went through."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from probes import Counter, Noise, module_for, sampler_for
from rltrain import UserError
from rltrain.errors import NonFiniteError
from rltrain_plugins.envs.native import NativeEnv


def transitions(episodes):
    """(episode, step) of both observations, the reward and the flags, for each step in order."""
    for chunk in episodes:
        observations = [tuple(map(int, obs)) for obs in chunk.get_observations()]
        for i, reward in enumerate(chunk.get_rewards()):
            last = i == len(chunk) - 1
            yield *observations[i : i + 2], reward, last and chunk.is_terminated, last and chunk.is_truncated


def modelled(script, horizon, no_done_at_end):
    for episode, (length, kind) in enumerate(itertools.cycle(script)):
        stop = min(length, horizon or length)
        for t in range(stop):
            terminated = t + 1 == length and kind == "terminated" and not no_done_at_end
            yield (episode, t), (episode, t + 1), t + 1, terminated, t + 1 == stop and not terminated


def use_vector_env(source, make, mode):
    def copying():  # Gymnasium's own vector env does not copy a final observation before it resets
        return gym.wrappers.TransformObservation(make(), np.copy, None)

    source.make = lambda request: NativeEnv(SyncVectorEnv([copying] * request.num_envs, autoreset_mode=mode))


@pytest.mark.one_in(6)
@pytest.mark.parametrize("seed", range(60))
def test_fragments_hold_exactly_what_happened(seed):
    rng = np.random.default_rng(seed)
    script = [(int(rng.integers(1, 9)), str(rng.choice(["terminated", "truncated"]))) for _ in range(4)]
    frames, num_envs, no_done = int(rng.choice([1, 4])), int(rng.integers(1, 4)), bool(rng.integers(2))
    horizon, soft = [(None, False), (3, False), (3, True), (1, True)][seed % 4]
    make = partial(Counter, script)
    module, source = module_for(make, "connector=[frame_stack]", f"connector.frame_stack.frames={frames}")
    if (soft or not horizon) and seed % 5 < 3:
        use_vector_env(source, make, list(AutoresetMode)[seed % 5])
    sampler = sampler_for(module, source, num_envs=num_envs, horizon=horizon, soft_horizon=soft, no_done_at_end=no_done)

    chunks, reported, steps = {}, [], 0
    for ticks in rng.choice([1, 1, 1, 2, 7], 25):
        sample = sampler.sample(ticks)
        steps += sample.env_steps
        assert sample.env_steps == sample.episodes["default"].steps
        for chunk in sample.episodes["default"]:
            chunks.setdefault(chunk.id_ % num_envs, []).append(chunk)
        for finished in sample.finished.values():
            reported += zip(finished["env"], finished["return"], finished["length"], strict=True)

    assert steps == sum(len(chunk) for own in chunks.values() for chunk in own)
    for env, own in chunks.items():
        seen = list(transitions(own))
        expected = list(itertools.islice(modelled(script, None if soft else horizon, no_done), len(seen)))
        assert seen == expected
        for chunk in own:
            episode, t = map(int, chunk.get_observations(0))
            assert chunk.t_started == t
            lookback = chunk.get_observations(slice(-9, 0), neg_index_as_lookback=True)
            assert [tuple(obs) for obs in lookback] == [(episode, s) for s in range(max(0, t - frames + 1), t)]
            assert not soft or t // horizon == (t + len(chunk) - 1) // horizon
        assert len({chunk.id_ for chunk in own}) == len({step[0][0] for step in seen})
        episodes, total, length = [], 0, 0
        for _, (_, t), reward, terminated, truncated in expected:
            total, length = total + reward, length + 1
            if terminated or truncated or (soft and t % horizon == 0):
                episodes.append((env, total, length))
                total = length = 0
        assert [entry for entry in reported if entry[0] == env] == episodes


def test_a_soft_horizon_changes_no_step():
    def actions(**settings):
        module, source = module_for(None, "connector=[frame_stack]")
        sampler = sampler_for(module, source, num_envs=4, **settings)
        fragments = [sampler.sample(20).episodes["default"] for _ in range(3)]
        return np.concatenate([part.columns["logp"][part.step_rows] for part in fragments])

    np.testing.assert_array_equal(actions(), actions(horizon=3, soft_horizon=True))


def test_handed_out_arrays_are_never_overwritten():
    sampler = sampler_for(*module_for(partial(Counter, [(50, "truncated")])), num_envs=1)
    first = sampler.sample(1).episodes["default"]
    for _ in range(5):
        sampler.sample(1)
    assert first.columns["obs"].tolist() == [[0, 0], [0, 1]]
    assert first.t_started.tolist() == [0]


def test_a_reused_array_inside_a_dict_is_copied():
    class Nested(gym.ObservationWrapper):
        observation_space = Dict({"count": Box(0, 1e6, (2,))})

        def observation(self, observation):
            return {"count": observation}

    episodes = sampler_for(*module_for(lambda: Nested(Counter())), num_envs=1).sample(4).episodes["default"]
    assert episodes.columns["obs"]["count"][:, 1].tolist() == [0, 1, 2, 0, 1, 2]


class Reporting(Counter):
    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"nested": {"t": self.t}} | (
            {"is_success": self.t == 4} if self.episode % 2 and self.t in (2, 4) else {}
        )


@pytest.mark.parametrize("ticks", [1, 3, 10])
@pytest.mark.parametrize(("reduction", "nested", "sparse"), [("last", 5, 1), ("sum", 15, 1), ("mean", 3, 0.5)])
def test_info_metrics(ticks, reduction, nested, sparse):
    module, source = module_for(partial(Reporting, [(5, "terminated")]))
    sampler = sampler_for(
        module, source, num_envs=2, info_metrics={"nested": {"t": reduction}, "is_success": reduction}
    )
    samples = [sampler.sample(ticks) for _ in range(-(-10 // ticks))]
    finished = [part for sample in samples for part in sample.finished.values()]
    missing = 0 if reduction == "sum" else np.nan
    np.testing.assert_array_equal(np.concatenate([part["nested.t"] for part in finished]), [nested] * 4)
    np.testing.assert_array_equal(
        np.concatenate([part["is_success"] for part in finished]), [missing] * 2 + [sparse] * 2
    )
    assert set(samples[0].episodes["default"].columns) == {"obs", "actions", "rewards", "logp"}


def test_info_metrics_reach_training_and_evaluation(train):
    overrides = ["metrics.info.nested.t=sum", "metrics.info.is_success=last", "eval.episodes=20", "stop.env_steps=1"]
    metrics = train(*overrides, env=partial(Reporting, [(5, "terminated")])).metrics
    assert (metrics["episode_nested.t_mean"], metrics["eval_nested.t_mean"]) == (15, 15)
    assert (metrics["episode_is_success_mean"], metrics["eval_is_success_mean"]) == (1, 1)


def test_an_info_key_that_never_comes_is_named(train, notices):
    train("metrics.info.is_sucess=last", "stop.env_steps=1", env=partial(Reporting, [(5, "terminated")]))
    assert any("is_sucess" in notice for notice in notices)


@pytest.mark.parametrize("value", [np.zeros(1, np.float32), 0.0, np.zeros((1, 2)), {"a": 1}, None, ["a", "b"]])
def test_an_observation_of_the_wrong_shape_is_named_with_its_space(value):
    class Wrong(Counter):
        def step(self, action):
            return value, 0.0, False, False, {}

    with pytest.raises(UserError, match=r"does not fit the observation space Box\(0.0, .*\(2,\)"):
        sampler_for(*module_for(Wrong), num_envs=1).sample(1)


@pytest.mark.parametrize("action_space", [Discrete(2), Box(-1, 1, (1,))])
@pytest.mark.parametrize("noun", ["observation", "reward"])
@pytest.mark.one_in(4)
def test_a_nan_from_the_env_is_named(train, noun, action_space):
    class Broken(Noise):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return (obs * np.nan, reward, *rest) if noun == "observation" else (obs, np.nan, *rest)

    with pytest.raises(NonFiniteError, match=f"The env .* returned a NaN or infinite {noun}"):
        train(env=partial(Broken, Box(-1, 1, (2,)), action_space))


def test_an_env_that_never_ends_trains_and_evaluates(train):
    overrides = ["runner.horizon=10", "runner.soft_horizon=true", "eval.episodes=2", "stop.env_steps=1"]
    metrics = train(*overrides, "runner.fragment_length=20", env=partial(Counter, [(0, "never")])).metrics
    assert metrics["episode_return_mean"] == (55 + 155) / 2
    assert metrics["eval_return_mean"] == 55


def test_evaluation_takes_an_equal_share_from_each_env(train):
    class Flat(Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 1.0, *rest

    lengths = itertools.cycle([1, 10])
    result = train(
        "eval.episodes=4", "eval.num_envs=2", "stop.env_steps=1", env=lambda: Flat([(next(lengths), "terminated")])
    )
    assert result.eval_return_mean == 5.5
