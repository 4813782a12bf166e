import math
import textwrap
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from probes import Keep, Match, Steady, constant_outputs, module_for, sampler_for
from rltrain import Episodes, Observations, SingleAgentEpisode
from rltrain.errors import NonFiniteError
from rltrain_plugins.algorithms.ppo import advantages_of, clipped_policy_loss, clipped_value_loss, standardized


def chunk(rewards, lookback=0, **flags):
    steps = len(rewards)
    return SingleAgentEpisode(
        observations=[0.0] * (steps + 1),
        actions=[0] * steps,
        rewards=list(rewards),
        len_lookback_buffer=lookback,
        **flags,
    )


@pytest.mark.parametrize(("flags", "target"), [({"truncated": True}, 10), ({}, 10), ({"terminated": True}, 1)])
def test_the_target_bootstraps_from_the_final_observation(flags, target):
    episodes = Episodes.from_episodes([chunk([1.0], **flags), chunk([0.0])])
    assert advantages_of(episodes, np.array([0.0, 10, 3, 3]), gamma=0.9, gae_lambda=0.95)[0] == pytest.approx(target)


def test_the_trace_stops_at_a_truncation():
    episodes = Episodes.from_episodes([chunk([1.0, 1.0], truncated=True), chunk([100.0])])
    advantages = advantages_of(episodes, np.array([0.5, 0.5, 2, 0, 0]), gamma=0.9, gae_lambda=0.5)
    assert advantages[:2] == pytest.approx([1.985, 2.3])


@pytest.mark.parametrize("seed", range(20))
def test_advantages_equal_the_papers_sum(seed):
    rng = np.random.default_rng(seed)
    gamma, lam = rng.choice([0, 0.9, 1], 2)
    chunks = [
        chunk(rng.normal(size=rng.integers(3, 40)), rng.integers(3), terminated=rng.random() < 0.5) for _ in range(5)
    ]
    episodes = Episodes.from_episodes(chunks)
    values, expected = rng.normal(size=episodes.offsets[-1]), []
    for part, start in zip(chunks, episodes.starts, strict=True):
        v = [*values[start : start + len(part)], 0 if part.is_terminated else values[start + len(part)]]
        deltas = [reward + gamma * v[t + 1] - v[t] for t, reward in enumerate(part.get_rewards())]
        expected += [sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(len(part))]
    assert advantages_of(episodes, values, gamma=gamma, gae_lambda=lam)[episodes.step_rows] == pytest.approx(expected)


def test_loss_terms():
    log_ratio, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]).log(), torch.tensor([2.0, -2, 2, -2])
    assert clipped_policy_loss(log_ratio, advantages, clip=0.2).tolist() == pytest.approx([-2.4, 3, -1, 1.6])
    values, old, returns = torch.tensor([[3.0], [1.0], [4.0]])
    assert clipped_value_loss(values, old, returns, clip=None).item() == 1
    assert clipped_value_loss(values, old, returns, clip=0.5).item() == 6.25
    assert standardized(torch.tensor([1.0, 3, 99]), torch.tensor([1.0, 1, 0]))[:2].tolist() == pytest.approx([-1, 1])


def test_the_whole_loss_by_hand():
    module, _ = module_for(Steady, "algorithm.entropy_weight=0.1", "algorithm.normalize_advantages=false")
    constant_outputs(module.algorithm.actor, [0.0, math.log(3)])  # probabilities 0.25 and 0.75
    constant_outputs(module.algorithm.critic, [1.0])
    columns = {"actions": [1, 0, 0], "advantages": [2.0, 1, 9], "values": [1.0, 1, 9], "mask": [1.0, 1, 0]}
    batch = {name: torch.tensor(values) for name, values in columns.items()}
    metrics = module.measure(batch | {"obs": torch.ones(3, 1), "logp": torch.tensor([0.5, 0.25, 1e-40]).log()})
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    expected = {"policy_loss": -1.7, "value_loss": 2.5, "entropy": entropy, "kl": (0.5 - math.log(1.5)) / 2}
    assert metrics == pytest.approx(
        expected | {"clip_fraction": 0.5, "total_loss": -1.7 + 1.25 - 0.1 * entropy}, abs=1e-6
    )


@pytest.mark.parametrize(
    ("end", "overrides", "value"),
    [
        ("terminated", [], 1),
        ("truncated", [], 2),
        ("terminated", ["runner.no_done_at_end=true"], 2),
        ("never", ["runner.horizon=1"], 2),
        ("never", ["runner.horizon=1", "runner.soft_horizon=true"], 2),
        ("never", ["runner.fragment_length=1"], 2),
        ("truncated", ["algorithm.share_encoder=true"], 2),
    ],
)
def test_the_critic_finds_the_known_value(train, end, overrides, value):
    keep, small = Keep(), ["runner.num_envs=4", "runner.fragment_length=2", "model.hidden=[]", "algorithm.batch_size=8"]
    quick = ["algorithm.gamma=0.5", "algorithm.lr=0.3", "algorithm.epochs=4", "stop.updates=160"]
    train(*small, *quick, *overrides, env=partial(Steady, end), callbacks=[keep])
    seen, _ = keep.module.pipeline({"obs": torch.ones(1, 1)})
    found = keep.module.algorithm.critic(seen) / keep.module.pipeline.scaler.factor()
    assert found.item() == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.one_in(2)
def test_the_actor_finds_the_known_action(train, continuous):
    result = train(
        "stop.updates=250", "algorithm.log_std=-1.5", "runner.fragment_length=16", env=partial(Match, continuous)
    )
    policy = rltrain.load_policy(result.run_dir)
    assert np.ravel([policy.act(0), policy.act(1)]) == pytest.approx([2, 8] if continuous else [0, 1], abs=0.5)
    assert {"kl", "clip_fraction", "explained_variance"} <= set(result.metrics)


def test_the_kl_stop_ends_an_iteration(train):
    overrides = ["stop.env_steps=1", "algorithm.epochs=4", "algorithm.lr=0.01"]
    full, stopped = (train(*overrides, f"algorithm.target_kl={kl}") for kl in (1e9, 1e-4))
    assert (full.updates, stopped.updates) == (16, 2)


def test_schedules_follow_the_budget(train, rows):
    overrides = [
        "algorithm.lr=2e-3",
        "algorithm.clip_schedule=cosine",
        "runner.num_envs=1",
        "runner.fragment_length=25",
        "metrics.every_steps=1",
    ]
    logged = rows(train("stop.env_steps=100", *overrides).run_dir)
    assert [row["lr"] for row in logged] == pytest.approx([1.5e-3, 1e-3, 5e-4, 0])
    assert [row["clip"] for row in logged] == pytest.approx([0.1707, 0.1, 0.0293, 0], abs=1e-4)


def test_no_schedule_decays_in_a_run_without_a_budget(train):
    result = train("algorithm.lr=2e-3", "stop.episode_return=30", "stop.default_steps=1")
    assert (result.stop_reason, result.metrics["lr"]) == ("episode_return", 2e-3)


def test_a_nan_loss_is_named(train):
    class Poison(Keep):
        def on_iteration_end(self, run):
            run.set("value_weight", math.nan)

    with pytest.raises(NonFiniteError, match="total loss became NaN"):
        train(callbacks=[Poison()])


PLUGIN = """
    import rltrain
    from rltrain_plugins.algorithms.ppo import PPO, PPOConfig


    class Unclipped(PPO):
        def policy_loss(self, log_ratio, advantages):
            return 7 - log_ratio.exp() * advantages


    @rltrain.hookimpl
    def rltrain_register(register):
        register("algorithm", "unclipped", Unclipped, PPOConfig)
"""


def test_a_short_plugin_replaces_a_term_and_stays_fused(train, tmp_path):
    (tmp_path / "unclipped.py").write_text(textwrap.dedent(PLUGIN))
    overrides = [f"plugins=[{tmp_path}/unclipped.py]", "algorithm=unclipped", "stop.env_steps=1", "model.hidden=[8]"]
    eager, fused = train(*overrides), train(*overrides, "compile=true")  # which refuses to fall back
    assert fused.metrics["policy_loss"] == pytest.approx(7, abs=0.1)
    for name in ("env_steps", "episode_return_mean", "value_loss", "kl", "explained_variance"):
        assert fused.metrics[name] == pytest.approx(eager.metrics[name], rel=1e-2, abs=1e-6)


@pytest.mark.parametrize("model", ["mlp", "lstm"])
def test_values_taken_while_acting_are_those_of_a_whole_pass(model):
    module, source = module_for(partial(gym.make, "CartPole-v1"), "algorithm.share_encoder=true", f"model={model}")
    sampler, ppo = sampler_for(module, source, num_envs=3), module.algorithm
    whole_pass = module.setup.on_rows(lambda obs: ppo.critic(ppo.encoder(obs)).squeeze(1))
    for _ in range(2):
        episodes = sampler.sample(200).episodes["default"]
        ppo.process(episodes)
        assert len(episodes) > 16  # more than one block of final observations
        np.testing.assert_allclose(episodes.columns["values"], whole_pass(episodes), atol=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_policy_refuses_an_observation_that_is_not_finite(train, value):
    policy = rltrain.load_policy(train("stop.env_steps=1", "runner.fragment_length=2").run_dir)
    with pytest.raises(NonFiniteError, match="observation"):
        policy.act([0, value, 0, 0])
    assert policy.act([0, 0, 0, 0]) in (0, 1)


def test_a_shared_encoder_is_one_encoder():
    module, _ = module_for(Steady, "algorithm.share_encoder=true")
    assert len(module.setup.encoders) == 1
    assert module.algorithm.critic_encoder(Observations(torch.ones(2, 1))).shape == (2, 1)
