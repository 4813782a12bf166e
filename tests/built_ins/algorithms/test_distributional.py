import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rltrain
from probes import Match, Noise, Steady, constant_outputs, module_for
from rltrain import Observations, UserError
from rltrain_plugins.algorithms.rainbow import NoisyLinear
from rltrain_plugins.algorithms.xqc import BatchNorm

MASKED = partial(Noise, Dict({"x": Box(0, 1, (1,)), "action_mask": MultiBinary(3)}), Discrete(3))
THREE_ATOMS = ["algorithm.atoms=3", "algorithm.return_limit=2"]  # at -2, 0 and 2
QUICK = ["algorithm.learning_starts=8", "algorithm.batch_size=32", "algorithm.replay_ratio=1", "model.hidden=[16]"]
SMALL = {
    "rainbow": ["algorithm.width=16", "algorithm.lr=0.02", "algorithm.target_every=10"],
    "xqc": ["algorithm.critic_hidden=[16]", "algorithm.actor_lr=0.01", "algorithm.critic_lr=0.03", "algorithm.tau=0.2"],
}


def logits(*probs):
    return np.log(probs).tolist()


def test_the_projection_is_that_of_a_plain_loop():
    atoms = module_for(MASKED, "algorithm=rainbow", "algorithm.atoms=11", "algorithm.return_limit=5")[0].algorithm.atoms
    rng = np.random.default_rng(0)
    returns, probs = rng.uniform(-8, 8, (50, 11)), rng.dirichlet(np.ones(11), 50)
    returns[:10] = returns[:10].round()  # exactly on an atom, where the usual floor and ceil lose the mass
    wanted = np.zeros((50, 12))
    for row, atom in np.ndindex(returns.shape):
        below, fraction = divmod(returns[row, atom].clip(-5, 5) + 5, 1)
        wanted[row, int(below) : int(below) + 2] += probs[row, atom] * np.array([1 - fraction, fraction])
    projected = atoms.project(torch.tensor(returns).float(), torch.tensor(probs).float())
    np.testing.assert_allclose(projected, wanted[:, :11], atol=1e-5)


@pytest.mark.parametrize(
    ("double", "next_mask", "wanted"),
    # r + z / 2 takes the atoms to 0, 1 and 2, so (a, b, c) becomes (0, a + b / 2, b / 2 + c).
    [(False, [1, 1, 1], [0, 0.15, 0.85]), (True, [1, 1, 1], [0, 0.6, 0.4]), (True, [1, 0, 1], [0, 0.85, 0.15])],
)
def test_the_rainbow_loss_by_hand(double, next_mask, wanted):
    settings = ["algorithm.dueling=false", "algorithm.noisy=false", f"algorithm.double={double}", *THREE_ATOMS]
    module, _ = module_for(MASKED, "algorithm=rainbow", *settings)
    constant_outputs(module.algorithm.q, logits(0.2, 0.3, 0.5, 0.1, 0.1, 0.8, 0.5, 0.3, 0.2))
    constant_outputs(module.algorithm.target.network, logits(0.8, 0.1, 0.1, 0.4, 0.4, 0.2, 0.1, 0.1, 0.8))
    masks = {"obs": [1, 1, 1], "next_obs": next_mask}
    batch = {name: {"x": torch.ones(1, 1), "action_mask": torch.tensor([mask])} for name, mask in masks.items()}
    columns = {"actions": 0, "rewards": 1.0, "discounts": 0.5, "weights": 0.5, "index": 0}
    batch |= {name: torch.tensor([value]) for name, value in columns.items()}
    cross_entropy = -np.dot(wanted, np.log([0.2, 0.3, 0.5]))
    assert module.measure(batch)["q_loss"] == pytest.approx(0.5 * cross_entropy, rel=1e-5)
    entropy = -np.dot(wanted[1:], np.log(wanted[1:]))
    assert module.algorithm.update(batch).tolist() == pytest.approx([cross_entropy - entropy], rel=1e-4)


def test_a_noisy_layer_is_a_linear_one_with_noisy_weights():
    torch.manual_seed(0)
    layer, x, noise = NoisyLinear(3, 2, 0.5), torch.randn(4, 3), torch.randn(4, 5)
    torch.nn.init.normal_(layer.spread.weight)
    for row, result in enumerate(layer(x, noise)):
        before, after = (noise[row].sign() * noise[row].abs().sqrt()).split([3, 2])
        weight = layer.weight + layer.spread.weight * torch.outer(after, before)
        torch.testing.assert_close(result, weight @ x[row] + layer.bias + layer.spread.bias * after)


@pytest.mark.parametrize(("noisy", "choices"), [(True, 3), (False, 1)])
def test_noisy_layers_explore_without_epsilon(noisy, choices):
    settings = ["algorithm.epsilon=0", "algorithm.distributional=false", f"algorithm.noisy={noisy}"]
    rainbow = module_for(MASKED, "algorithm=rainbow", *settings)[0].algorithm
    torch.manual_seed(0)
    actions = rainbow.act(Observations(torch.ones(500, 1)), torch.rand(500, rainbow.noise_width))["actions"]
    assert len(actions.unique()) == choices


@pytest.mark.parametrize(("distributional", "noisy", "dueling"), list(itertools.product([True, False], repeat=3)))
@pytest.mark.one_in(8)
def test_rainbow_finds_the_known_action_with_any_of_its_parts(train, distributional, noisy, dueling):
    parts = [f"algorithm.distributional={distributional}", f"algorithm.noisy={noisy}", f"algorithm.dueling={dueling}"]
    result = train("algorithm=rainbow", *QUICK, *SMALL["rainbow"], *parts, "stop.updates=60", env=Match)
    policy = rltrain.load_policy(result.run_dir)
    assert [policy.act(0), policy.act(1)] == [0, 1]


def test_batch_norm_is_torchs_on_the_rows_that_count():
    torch.manual_seed(0)
    x, real = 3 * torch.randn(2, 8, 4) + 1, torch.arange(8) < 5
    norm = BatchNorm(2, 4)
    normed = norm(x, (real / 5).unsqueeze(1))
    for own, rows in zip(normed, x, strict=True):
        wanted = torch.nn.functional.batch_norm(rows[real], None, None, training=True, eps=1e-3)
        torch.testing.assert_close(own[real], wanted)
    torch.testing.assert_close(norm.mean, 0.01 * x[:, real].mean(1, keepdim=True))


def test_the_xqc_losses_by_hand():
    env = partial(Steady, continuous=True)
    xqc = module_for(env, "algorithm=xqc", "algorithm.initial_alpha=0.5", *THREE_ATOMS)[0].algorithm
    constant_outputs(xqc.actor[1], [0.5, 0.0])
    probs = [[0.2, 0.3, 0.5], [0.1, 0.6, 0.3]]
    for critics, values in ((xqc.critics, probs), (xqc.targets.network, [[0.1, 0.1, 0.8], [0.25, 0.5, 0.25]])):
        critics.weights[-1].data.zero_()
        critics.bias.data.copy_(torch.tensor(values).log().unsqueeze(1))
    batch = {name: torch.ones(1, 1) for name in ("obs", "next_obs", "actions")}
    batch |= {"rewards": torch.tensor([0.5]), "discounts": torch.tensor([0.25]), "weights": torch.ones(1)}
    metrics = xqc.step.measure(batch | {"noise": torch.zeros(1, 2, 1)})  # the median draw, tanh(0.5)
    log_prob = -math.log(2 * math.pi) / 2 - math.log(1 - math.tanh(0.5) ** 2)
    # The second target has the lower mean, 0. All its atoms land between 0 and 2, which keeps the mean.
    mean = 0.5 + 0.25 * (0 - 0.5 * log_prob)
    assert metrics["critic_loss"] == pytest.approx(-(np.log(probs) @ [0, 1 - mean / 2, mean / 2]).sum(), rel=1e-5)
    assert metrics["policy_loss"] == pytest.approx(0.5 * log_prob - 0.4, rel=1e-5)


def test_xqc_finds_the_known_action_and_keeps_its_weights_at_norm_1(train):
    result = train(
        "algorithm=xqc",
        *QUICK,
        *SMALL["xqc"],
        "algorithm.initial_alpha=1",
        "algorithm.alpha_lr=0.02",
        "stop.updates=500",
        env=partial(Match, True),
    )
    policy = rltrain.load_policy(result.run_dir)
    assert np.ravel([policy.act(0), policy.act(1)]) == pytest.approx([2, 8], abs=0.99)
    for weight in policy.modules["default"].algorithm.critics.weights:
        torch.testing.assert_close(weight.norm(dim=1), torch.ones_like(weight[:, 0]))


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.one_in(4)
def test_each_finds_the_known_value(train, name, end, value):
    settings = [*QUICK, *SMALL[name], "algorithm.gamma=0.5", "stop.env_steps=320", "metrics.every_steps=16"]
    settings += ["algorithm.initial_alpha=1e-6"] * (name == "xqc")
    result = train(f"algorithm={name}", *settings, env=partial(Steady, end, name == "xqc"))
    assert result.metrics["q_mean"] == pytest.approx(value, abs=0.08)


@pytest.mark.parametrize("units", ["normalize=false", "connector=[normalize_reward]"])
def test_atoms_in_unknown_units_are_refused(train, units):
    with pytest.raises(UserError, match=r"algorithm\.return_limit"):
        train("algorithm=rainbow", units)
