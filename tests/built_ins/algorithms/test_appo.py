import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from probes import Keep, Match, Noise, Steady, constant_outputs, module_for, sampler_for
from rltrain import Episodes, SingleAgentEpisode
from rltrain.episodes.returns import running_returns
from rltrain.testing import check_algorithm
from rltrain_plugins.algorithms.advantages import advantages_of, vtrace

APPO = ["algorithm=appo", "runner=local"]
SMALL = ["runner.num_envs=4", "runner.fragment_length=8", "algorithm.batch_size=16", "model.hidden=[8]"]


def chunk(rewards, lookback=0, **fields):
    rows = {"observations": [0.0] * (len(rewards) + 1), "actions": [0] * len(rewards), "rewards": list(rewards)}
    return SingleAgentEpisode(**rows, len_lookback_buffer=lookback, **fields)


def random_chunks(rng):
    ends = [{}, {"terminated": True}, {"truncated": True}]
    return [chunk(rng.normal(size=rng.integers(2, 20)), rng.integers(3), **rng.choice(ends)) for _ in range(6)]


@pytest.mark.parametrize(
    ("flags", "returns", "advantages"),
    [
        ({"truncated": True}, [2.125, 2.25, 4], [1.125, 2, 3]),
        ({}, [2.125, 2.25, 4], [1.125, 2, 3]),
        ({"terminated": True}, [2.109375, 2.21875, 3.5], [1.109375, 1.75, 1]),
    ],
)
def test_vtrace_by_hand(flags, returns, advantages):
    """Ratios 2, 1/8 and 1/4 clip to 1, 1/8 and 1/4. With gamma 1/2 the errors are 1, 1.625 and 3, or 1 if it ended.

    From the end, v - V is 3/4, then (1.625 + 0.75 / 2) / 8 = 1/4, then 1 + 0.25 / 2 = 1.125.
    """
    episodes = Episodes.from_episodes([chunk([1.0, 2, 4.25], **flags), chunk([100.0])])
    values, ratios = np.array([1, 2, 3.25, 4, 50, 50]), np.array([2, 1 / 8, 1 / 4, 7, 1, 7])
    result = vtrace(episodes, values, np.log(ratios), gamma=0.5)
    assert result.returns[:3] == pytest.approx(returns)
    assert result.advantages[:3] == pytest.approx(advantages)


@pytest.mark.parametrize("seed", range(10))
def test_vtrace_equals_the_papers_sum(seed):
    rng = np.random.default_rng(seed)
    gamma, lam, (c_bar, rho_bar) = rng.choice([0.9, 1]), rng.choice([0.7, 1]), np.sort(rng.uniform(0.5, 2, 2))
    episodes = Episodes.from_episodes(chunks := random_chunks(rng))
    values, log_ratios = rng.normal(size=(2, episodes.offsets[-1]))
    returns, advantages = [], []
    for part, start in zip(chunks, episodes.starts, strict=True):
        n, r, ratios = len(part), part.get_rewards(), np.exp(log_ratios[start:])
        v = [*values[start : start + n], 0 if part.is_terminated else values[start + n]]
        deltas = [min(rho_bar, ratios[t]) * (r[t] + gamma * v[t + 1] - v[t]) for t in range(n)]
        traces = gamma * lam * np.minimum(c_bar, ratios)
        vs = [v[s] + sum(traces[s:t].prod() * deltas[t] for t in range(s, n)) for s in range(n + 1)]
        returns += vs[:n]
        advantages += [r[s] + gamma * (lam * vs[s + 1] + (1 - lam) * v[s + 1]) - v[s] for s in range(n)]
    result = vtrace(episodes, values, log_ratios, gamma=gamma, gae_lambda=lam, rho_clip=rho_bar, trace_clip=c_bar)
    assert result.returns[episodes.step_rows] == pytest.approx(returns)
    assert result.advantages[episodes.step_rows] == pytest.approx(advantages)


@pytest.mark.parametrize("seed", range(10))
def test_without_lag_vtrace_is_the_on_policy_return(seed):
    rng = np.random.default_rng(seed)
    episodes = Episodes.from_episodes(chunks := random_chunks(rng))
    values, rows, expected = rng.normal(size=episodes.offsets[-1]), episodes.step_rows, []
    for part, last in zip(chunks, episodes.last_rows, strict=True):
        paid = [*part.get_rewards(), 0 if part.is_terminated else values[last]]
        expected += [sum(0.9**k * reward for k, reward in enumerate(paid[t:])) for t in range(len(part))]
    assert vtrace(episodes, values, np.zeros_like(values), gamma=0.9).returns[rows] == pytest.approx(expected)
    traced = vtrace(episodes, values, np.zeros_like(values), gamma=0.9, gae_lambda=0.8).advantages
    assert traced[rows] == pytest.approx(advantages_of(episodes, values, gamma=0.9, gae_lambda=0.8)[rows])


@pytest.mark.parametrize(
    ("loss", "policy_loss", "gradient"),
    [
        # Row 0: weight 0.5 / 1, ratio 1.5, clipped at 1.2. Row 1: weight 0.5 / 0.25 clipped at 1, ratio 0.5, A > 0.
        ("ppo", -(0.5 * 1.2 * 2 + 0.5) / 2, 0.5 * 0.75 / 2),
        # The weights are 0.75 / 1 and 0.25 / 0.25, and no gradient flows through them.
        ("impala", -(0.75 * 2 * math.log(0.75) + math.log(0.25)) / 2, (0.75 - 0.75 * 2 * 0.25) / 2),
    ],
)
def test_the_losses_by_hand(loss, policy_loss, gradient):
    module, _ = module_for(Steady, *APPO, f"algorithm.loss={loss}", "algorithm.normalize_advantages=false")
    constant_outputs(module.algorithm.actor, [0.0, math.log(3)])  # probabilities 0.25 and 0.75
    constant_outputs(module.algorithm.critic, [1.0])
    columns = {"actions": [1, 0, 0], "advantages": [2.0, 1, 9], "returns": [3.0, 1, 9], "mask": [1.0, 1, 0]}
    batch = {name: torch.tensor(values) for name, values in columns.items()}
    batch |= {"logp": torch.tensor([1, 0.25, 0.1]).log(), "start_logp": torch.tensor([0.5, 0.5, 0.9]).log()}
    metrics = module.algorithm.loss(batch | {"obs": rltrain.Observations(torch.ones(3, 1))}).metrics
    assert (metrics["policy_loss"].item(), metrics["value_loss"].item()) == pytest.approx((policy_loss, 2))
    (slopes,) = torch.autograd.grad(metrics["policy_loss"], module.algorithm.actor.output.bias)
    assert slopes.tolist() == pytest.approx([-gradient, gradient])


def test_targets_are_those_of_the_learners_policy_and_not_of_the_one_that_acted():
    """The policy that acted was right half of the time. The learner's is right on cue 1, and 1 time in 10 on cue 0."""
    module, source = module_for(Match, *APPO, "algorithm.rho_clip=2")
    constant_outputs(module.algorithm.actor, [0.0, 0.0])
    episodes = sampler_for(module, source, num_envs=64).sample(64).episodes["default"]
    constant_outputs(module.algorithm.actor, [0.0, math.log(9)])
    constant_outputs(module.algorithm.critic, [0.0])
    module.algorithm.process(episodes)
    cues, returns = (episodes.columns[name][episodes.step_rows] for name in ("obs", "returns"))
    assert [returns[cues == cue].mean() for cue in (0, 1)] == pytest.approx([0.1, 0.9], abs=0.06)


@pytest.mark.parametrize("model", ["model=mlp", "model=lstm model.burn_in_len=2 model.prev_action=true", "model=gtrxl"])
def test_the_loss_starts_from_the_policy_that_the_targets_are_for(model):
    """Weights and statistics change between acting and learning. Chunks are ragged, and some actions are illegal."""

    class Masked(Noise):
        def observe(self):
            return super().observe() | {"action_mask": np.roll(np.int8([1, 1, 0]), self.np_random.integers(3))}

    space = gym.spaces.Dict(x=gym.spaces.Box(-1, 1, (3,)), action_mask=gym.spaces.MultiBinary(3))
    memory = [] if "mlp" in model else ["model.max_seq_len=3", "model.width=8", "algorithm.batch_size=300"]
    overrides = [*APPO, *model.split(), *memory, "model.hidden=[8]", "connector=[normalize_obs]"]
    module, source = module_for(partial(Masked, space, gym.spaces.Discrete(3)), *overrides)
    sampler = sampler_for(module, source, num_envs=3)
    first, _, episodes = (sampler.sample(11).episodes["default"] for _ in range(3))
    rows, acted = episodes.step_rows, dict(episodes.columns)
    module.algorithm.process(episodes)
    np.testing.assert_allclose(episodes.columns["start_logp"][rows], acted["logp"][rows], atol=1e-5)

    module.pipeline.observe(first, module.accelerator.tensors)
    with torch.no_grad():
        for weight in module.algorithm.parameters():
            weight.add_(0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    module.algorithm.process(episodes)
    assert np.abs(episodes.columns["start_logp"] - acted["logp"])[rows].mean() > 0.05
    assert episodes.columns["logp"] is acted["logp"]
    buffer = module.config.buffer.build(module.batch_spec())
    buffer.add(episodes)
    batch = module.batches.prepare(buffer.sample())
    distribution, values = module.algorithm.distribution_and_values(batch["obs"])
    real = batch["mask"] > 0
    assert real.sum() == 33
    torch.testing.assert_close(distribution.log_prob(batch["actions"])[real], batch["start_logp"][real])
    torch.testing.assert_close(values[real], batch["values"][real])


def test_without_lag_it_is_ppo(train):
    ours, theirs = Keep(), Keep()
    overrides = [*SMALL, "env.id=Pendulum-v1", "runner.horizon=11", "normalize=false", "stop.env_steps=96"]
    assert train(*APPO, *overrides, callbacks=[ours]).metrics["rho"] == pytest.approx(1, abs=1e-5)
    train("algorithm=ppo", *overrides, callbacks=[theirs])
    torch.testing.assert_close(list(ours.module.parameters()), list(theirs.module.parameters()), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [["compile=true"], ["device=cuda"]])
def test_with_memory_a_recorded_run_equals_an_eager_one(elsewhere, train, interpreted, gpu, warnings):
    eager, recorded = Keep(), Keep()
    overrides = [*APPO, *SMALL, "model=gru", "model.width=4", "model.max_seq_len=2", "stop.env_steps=64"]
    expected = train(*overrides, "algorithm.loss=impala", callbacks=[eager])
    found = train(*overrides, "algorithm.loss=impala", *elsewhere, callbacks=[recorded])
    assert not [warning for warning in warnings if "eagerly" in warning]
    assert found.metrics["rho"] == pytest.approx(expected.metrics["rho"], abs=0.01)
    if "compile=true" in elsewhere:  # a GPU draws other weights
        torch.testing.assert_close(list(recorded.module.parameters()), list(eager.module.parameters()))


@pytest.mark.slow
def test_conformance():
    check_algorithm("appo", ["runner=local", "algorithm.loss=impala"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=appo", "algorithm.trace_clip=2"], "trace_clip=2 to be at most algorithm.rho_clip=1"),
        (["algorithm=appo", "runner.overlap=true"], "Pass runner.asynchronous=false"),
    ],
)
def test_refusals(overrides, message, train):
    with pytest.raises(rltrain.UserError, match=message):
        train(*overrides)


def test_episodes_whose_end_never_comes_are_forgotten():
    carried = {f"lost {i}": 1.0 for i in range(10_000)}
    running_returns(Episodes.from_episodes([chunk([3.0], id_="open")]), 0.5, carried)
    assert len(carried) < 5000
    assert running_returns(Episodes.from_episodes([chunk([1.0], id_="open", t_started=1)]), 0.5, carried) == [2.5]
