from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from probes import Counter, module_for, sampler_for
from rltrain.policy.noise import ColoredNoise


def drawn(color, ticks=2048, rows=64):
    return ColoredNoise(np.zeros((rows, 2), np.float32), np.random.default_rng(0), color).draw_many(ticks)


@pytest.mark.parametrize("color", [0.5, 1, 1.5])
def test_colored_noise_is_uniform_and_has_its_spectrum(color):
    values = drawn(color)
    assert np.histogram(values, 5, (0, 1))[0] / values.size == pytest.approx([0.2] * 5, abs=0.025)
    power = (np.abs(np.fft.rfft(torch.special.ndtri(torch.from_numpy(values)), axis=0)) ** 2).mean((1, 2))
    band = np.arange(8, 256)
    assert np.polyfit(np.log(band), np.log(power[band]), 1)[0] == pytest.approx(-color, abs=0.15)


def test_a_new_episode_gets_unrelated_noise():
    values = np.zeros((4000, 1), np.float32)
    noise = ColoredNoise(values, np.random.default_rng(0), 2)
    noise.draw()
    before, renewed = values[:, 0].copy(), np.arange(4000) < 2000
    noise.renew(renewed)
    noise.draw()
    assert abs(np.corrcoef(before[renewed], values[renewed, 0])[0, 1]) < 0.06
    assert np.corrcoef(before[~renewed], values[~renewed, 0])[0, 1] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Pendulum-v1", "rltrain_plugins.tensor_envs:Pendulum"])
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_actions_are_smooth_in_time_only_with_a_color(algorithm, env):
    def correlation(color):
        settings = [
            f"algorithm={algorithm}",
            f"env.id={env}",
            "algorithm.noise_hold=1",
            f"algorithm.noise_color={color}",
        ]
        module, source = module_for(None, *settings, *["algorithm.actor_gain=0.01"] * (algorithm == "sac"))
        episodes = sampler_for(module, source, num_envs=8).sample(100).episodes["default"]
        actions = episodes.columns["actions"][episodes.step_rows].reshape(8, 100)
        return np.corrcoef(actions[:, 1:].ravel(), actions[:, :-1].ravel())[0, 1]

    assert abs(correlation(0)) < 0.15
    assert correlation(1) > 0.45


def curious(env, *overrides):
    module, source = module_for(env, "connector=[rnd]", *overrides)
    return module.pipeline.connectors[0], sampler_for(module, source, num_envs=2)


def test_the_bonus_by_hand():
    rnd, sampler = curious(partial(Counter, ((3, "terminated"),)), "connector.rnd.weight=0.5")
    episodes = sampler.sample(6).episodes["default"]
    rows, obs = episodes.step_rows, torch.from_numpy(episodes.columns["obs"]).float()
    rnd.moments.add(obs)
    inputs = ((obs - obs.mean(0)) / obs.std(0, correction=0))[rows + 1]
    with torch.no_grad():
        novelty = (rnd.predictor(inputs) - rnd.target(inputs)).square().mean(1).sqrt().numpy()
    rnd.process(episodes)
    bonus = (novelty - novelty.mean()) / (novelty.std() + 1e-3 * novelty.mean())
    assert episodes.learning_rewards[rows] == pytest.approx(np.tile([1, 2, 3], 4) + 0.5 * 2 * bonus, abs=1e-3)


def test_what_was_seen_often_pays_less_than_what_is_new():
    rnd, sampler = curious(partial(Counter, ((6, "terminated"),)), "connector.rnd.share=1", "connector.rnd.lr=3e-3")
    whole = sampler.sample(6).episodes["default"]
    early = type(whole).from_episodes([episode[:3] for episode in whole])
    for _ in range(100):
        early.columns.pop("shaped_rewards", None)
        rnd.process(early)
    rnd.process(whole)
    bonus = (whole.learning_rewards - whole.columns["rewards"])[whole.step_rows].reshape(2, 6)
    assert bonus[:, 3:].min() > bonus[:, :3].max() + 0.1


class LateReward(gym.Wrapper):
    def __init__(self, size):
        super().__init__(gym.make("CartPole-v1"))
        self.size, self.steps = size, 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.steps += 1
        return obs, self.size * (self.steps > 40), *rest


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
@pytest.mark.one_in(2)
def test_curiosity_is_free_of_units_and_the_envs_own_return_is_reported(train, algorithm):
    overrides = [f"algorithm={algorithm}", "connector=[rnd]", "runner.num_envs=1", "runner.fragment_length=32"]
    overrides += ["stop.env_steps=256", *["algorithm.learning_starts=32"] * (algorithm == "dqn")]
    small, large = (train(*overrides, env=partial(LateReward, size)).metrics for size in (2.0**-10, 2.0**10))
    loss = "q_loss" if algorithm == "dqn" else "value_loss"
    assert small[loss] == pytest.approx(large[loss], rel=1e-4)
    assert large["episode_return_mean"] == small["episode_return_mean"] * 2**20
    if algorithm == "dqn":
        assert large["q_mean"] == pytest.approx(small["q_mean"] * 2**20, rel=1e-4)
