"""Each loss against its formula, worked out row by row with `torch.distributions`."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rltrain import Observations, PolicyModule, UserError
from rltrain.accelerate import Accelerator
from rltrain.config import compose, typed
from rltrain.spaces import Spaces

ROWS = 5
TORQUES, CHOICES = Box(-1, 1, (2,)), Discrete(3)


def build(overrides, actions):
    config = typed.from_composed(compose.compose(f"model.hidden=[8] normalize=false {overrides}".split()))
    module = PolicyModule("default", config, Spaces(Box(-9, 9, (3,)), actions), Accelerator(compile=False))
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():  # the targets must differ from the critics
        weight.data.add_(0.1 * torch.randn(weight.shape, generator=generator) * (weight.ndim > 0))
    actions.seed(0)
    batch = {name: torch.randn(ROWS, 3, generator=generator) for name in ("obs", "next_obs")}
    batch |= {name: torch.rand(ROWS, generator=generator) for name in ("rewards", "discounts", "weights")}
    batch["actions"] = torch.tensor(np.array([actions.sample() for _ in range(ROWS)]))
    return module, module.algorithm, module.algorithm.with_noise(batch)


def draw(algorithm, obs, z):
    mean, log_std = algorithm.actor(Observations(obs[None]))[0].double().chunk(2)
    normal = Normal(mean, log_std.exp())
    policy = TransformedDistribution(normal, TanhTransform())
    action = (mean + log_std.exp() * z).tanh()
    return action.float(), policy.log_prob(action).sum(), policy


def q_values(critics, obs, action):
    return critics(Observations(obs[None]), action[None])[:, 0]


@torch.no_grad()
def continuous_terms(algorithm, batch, *, temperature=1.0, entropy=0.0):
    """The TD loss, and the unweighted penalty of each critic."""
    td, gaps, errors = 0, 0, []
    for i in range(ROWS):
        obs, next_obs, noise = batch["obs"][i], batch["next_obs"][i], batch["noise"][i]
        action, log_prob, _ = draw(algorithm, next_obs, noise[0])
        value = q_values(algorithm.targets, next_obs, action).min() - entropy * log_prob
        logged = q_values(algorithm.critics, obs, batch["actions"][i])
        errors.append(logged - batch["rewards"][i] - batch["discounts"][i] * value)
        td += batch["weights"][i] * errors[-1].square().sum() / ROWS
        box, now, later = noise[2:].chunk(3)
        proposals = [(2 * Normal(0, 1).cdf(z) - 1, math.log(0.25)) for z in box]
        proposals += [draw(algorithm, obs, u)[:2] for u in now] + [draw(algorithm, next_obs, u)[:2] for u in later]
        total = sum(((q_values(algorithm.critics, obs, a) - density) / temperature).exp() for a, density in proposals)
        gaps += (temperature * total.log() - logged) / ROWS
    return td, gaps, torch.stack(errors).abs().mean(1)


@pytest.mark.parametrize(("weight", "deterministic"), [(3, True), (3, False), (0, True)])
def test_continuous_cql_critics(weight, deterministic):
    settings = f"algorithm.min_q_weight={weight} algorithm.deterministic_backup={deterministic}"
    module, cql, batch = build(f"algorithm=cql algorithm.temperature=2 algorithm.initial_alpha=0.5 {settings}", TORQUES)
    td, gaps, errors = continuous_terms(cql, batch, temperature=2, entropy=0 if deterministic else 0.5)
    loss = cql.critic_loss(module.batches.prepare(batch))
    assert loss.value.item() == pytest.approx((td + weight * gaps.sum()).item(), rel=1e-4)
    assert loss.priority.tolist() == pytest.approx(errors.tolist(), rel=1e-4)


@pytest.mark.parametrize(("threshold", "direction"), [(0.1, 1), (100, -1)])
def test_the_multiplier_follows_the_excess_penalty(threshold, direction):
    module, cql, batch = build(
        f"algorithm=cql algorithm.lagrangian=true algorithm.lagrangian_thresh={threshold}", TORQUES
    )
    cql.log_multiplier.data.fill_(math.log(2))
    td, gaps, _ = continuous_terms(cql, batch)
    excess = cql.config.min_q_weight * gaps - threshold
    loss = cql.critic_loss(module.batches.prepare(batch)).value
    assert loss.item() == pytest.approx((td + 2 * excess.sum()).item(), rel=1e-4)
    assert torch.autograd.grad(loss, cql.log_multiplier)[0].item() == pytest.approx(-2 * excess.mean().item(), rel=1e-4)
    cql.update(batch)
    assert cql.log_multiplier.item() - math.log(2) == pytest.approx(direction * cql.config.critic_lr, rel=1e-3)


def test_the_actor_clones_until_bc_iters():
    frozen = "algorithm.actor_lr=0 algorithm.critic_lr=0 algorithm.alpha_lr=0 algorithm.initial_alpha=0.5"
    _, cql, batch = build(f"algorithm=cql algorithm.bc_iters=3 {frozen}", TORQUES)
    cql.with_noise = lambda batch: batch
    cloning = improving = temperature = 0
    for obs, logged, noise in zip(batch["obs"], batch["actions"], batch["noise"], strict=True):
        action, log_prob, policy = draw(cql, obs, noise[1])
        cloning += (0.5 * log_prob - policy.log_prob(logged.double()).sum()).item() / ROWS
        improving += (0.5 * log_prob - q_values(cql.critics, obs, action).min()).item() / ROWS
        temperature -= math.log(0.5) * (log_prob.item() - 2) / ROWS
    for expected in (cloning, cloning, improving):
        cql.update(batch)
        assert cql.step.latest("actor_loss") == pytest.approx(expected, rel=1e-4)
    assert cql.step.latest("alpha_loss") == pytest.approx(temperature, rel=1e-4)


@pytest.mark.parametrize("weight", [0, 3])
def test_discrete_cql_is_double_dqn_plus_the_penalty_over_legal_actions(weight):
    module, cql, batch = build(f"algorithm=cql algorithm.temperature=2 algorithm.min_q_weight={weight}", CHOICES)
    batch["actions"] %= 2
    expected = 0
    for i, action in enumerate(batch["actions"]):
        obs, next_obs = (Observations(batch[name][i, None]) for name in ("obs", "next_obs"))
        q, value = cql.q(obs)[0], cql.target(next_obs)[0, cql.q(next_obs).argmax()]
        error = abs(q[action] - batch["rewards"][i] - batch["discounts"][i] * value)
        expected += batch["weights"][i] * (error**2 / 2 if error < 1 else error - 0.5) / ROWS
        expected += weight * (2 * (q[:2] / 2).exp().sum().log() - q[action]) / ROWS
    batch = module.batches.prepare(batch)
    batch["obs"].action_mask = torch.tensor([[True, True, False]] * ROWS)
    assert cql.loss(batch).value.item() == pytest.approx(expected.item(), rel=1e-4)


def test_discrete_cql_refuses_the_lagrangian():
    with pytest.raises(UserError, match="continuous actions"):
        build("algorithm=cql algorithm.lagrangian=true", CHOICES)


@pytest.mark.parametrize("actions", [TORQUES, CHOICES])
def test_iql(actions):
    module, iql, batch = build("algorithm=iql algorithm.expectile=0.8 algorithm.beta=9 algorithm.max_weight=2", actions)
    obs, next_obs = Observations(batch["obs"]), Observations(batch["next_obs"])
    output = iql.value[1].output
    output.bias.data += (iql.targets.network.at(obs, batch["actions"]).amin(0) - iql.value(obs)[:, 0]).mean().item()
    expected = dict.fromkeys(("value_loss", "actor_loss", "critic_loss"), 0)
    for i, action in enumerate(batch["actions"]):
        outputs, share = iql.actor.network(obs)[i], batch["weights"][i] / ROWS
        if actions is CHOICES:
            q, target_q = iql.critics(obs)[:, i, action], iql.targets(obs)[:, i, action]
            log_prob = outputs.log_softmax(0)[action]
        else:
            q, target_q = (q_values(critics, batch["obs"][i], action) for critics in (iql.critics, iql.targets))
            log_prob = Normal(outputs, iql.actor.head.heads.log_std.exp()).log_prob(action).sum()
        advantage = target_q.min() - iql.value(obs)[i, 0]
        target = batch["rewards"][i] + batch["discounts"][i] * iql.value(next_obs)[i, 0]
        expected["value_loss"] += share * (0.8 if advantage > 0 else 0.2) * advantage**2
        expected["actor_loss"] -= share * min((9 * advantage).exp(), 2) * log_prob
        expected["critic_loss"] += share * (q - target).square().sum()
    measured = module.measure(batch)
    assert {name: measured[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, 1e-4
    )
