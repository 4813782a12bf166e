"""These need the extra `envpool`, which is too large for `dev`."""

import numpy as np
import pytest

from probes import module_for, sampler_for
from rltrain import UserError

envpool = pytest.importorskip("envpool")
POOL = ["env=envpool", "env.kwargs.num_threads=1"]


def episodes_of(*overrides, seed=0, ticks=40, **settings):
    sampler = sampler_for(*module_for(None, *POOL, *overrides), seed, num_envs=3, **settings)
    return [episode for episode in sampler.sample(ticks).episodes["default"] if episode.is_done]


def test_an_episode_ends_where_cartpole_falls_or_at_the_horizon():
    episodes = episodes_of(horizon=15, ticks=200)
    for episode in episodes:
        obs = episode.get_observations()
        fallen = np.abs(obs[:, 2]) > np.radians(12)
        assert np.abs(obs[0]).max() <= 0.05 and not fallen[:-1].any()
        assert episode.get_return() == len(episode) <= 15
        assert len(episode) == 15 or (fallen[-1] and episode.is_terminated)
        assert fallen[-1] or episode.is_truncated
    assert {episode.is_terminated for episode in episodes} == {True, False}


def test_the_runs_seed_decides_the_episodes():
    first, again, other = (episodes_of(seed=seed)[0].get_observations(0).tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_cartpole_learns(train):
    assert train(*POOL, "stop.env_steps=16000", "eval.episodes=4").eval_return_mean > 100


def test_a_pool_of_the_users_own(train, warnings):
    pool = envpool.make("CartPole-v1", "gymnasium", num_envs=3, max_episode_steps=5, num_threads=1)
    assert train("stop.env_steps=100", "eval.episodes=3", env=pool).eval_return_mean == 5
    assert "keeps the seed" in warnings[0]
    with pytest.raises(UserError, match="2 of its 4 envs at a time"):
        train(env=envpool.make("CartPole-v1", "gymnasium", num_envs=4, batch_size=2, num_threads=1))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=Cartpol-v1", "Did you mean 'CartPole-v1'"),
        ("env.kwargs.seed=1", "Set the run's seed"),
        ("env.kwargs.num_thread=1", "Did you mean 'num_threads'"),
        ("env.kwargs.reward_threshold=high", "does not take"),
    ],
)
def test_bad_input_is_named(train, override, message):
    with pytest.raises(UserError, match=message):
        train("env=envpool", override)
