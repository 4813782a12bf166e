import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rltrain
from probes import Keep, Match, Noise, Steady, constant_outputs, module_for
from rltrain import Observations, UserError

MASKED = partial(Noise, Dict({"x": Box(0, 1, (1,)), "action_mask": MultiBinary(3)}), Discrete(3))
QUICK = ["algorithm.learning_starts=8", "algorithm.batch_size=32", "algorithm.replay_ratio=1", "model.hidden=[16]"]


def masked_batch(next_mask, **columns):
    observations = {"obs": [1, 1, 1], "next_obs": next_mask}
    batch = {name: {"x": torch.ones(1, 1), "action_mask": torch.tensor([mask])} for name, mask in observations.items()}
    columns = {"actions": 0, "rewards": 1.0, "discounts": 0.9, "weights": 1.0, "index": 0} | columns
    return batch | {name: torch.tensor([value]) for name, value in columns.items()}


@pytest.mark.parametrize(
    ("double", "next_mask", "target"),
    [(False, [1, 0, 1], 5.5), (False, [1, 1, 1], 9.1), (True, [1, 0, 1], 2.8), (True, [1, 1, 1], 9.1)],
)
def test_the_dqn_target_and_loss_by_hand(double, next_mask, target):
    module, _ = module_for(
        MASKED, "algorithm=dqn", f"algorithm.double={double}", "algorithm.dueling=false", "model.hidden=[4]"
    )
    constant_outputs(module.algorithm.q.layers[1], [1.0, 8, 3])
    constant_outputs(module.algorithm.target.network.layers[1], [5.0, 9, 2])
    batch = masked_batch(next_mask, weights=0.5)
    assert module.measure(batch)["q_loss"] == pytest.approx(0.5 * (target - 1 - 0.5))  # Huber, beyond its corner
    assert module.algorithm.update(batch).tolist() == pytest.approx([target - 1])


def test_dueling_centres_the_advantages_of_the_legal_actions():
    module, _ = module_for(MASKED, "algorithm=dqn", "algorithm.dueling=true", "model.hidden=[4]")
    constant_outputs(module.algorithm.q.layers[1], [10.0, 1, 2, 6])
    assert module.algorithm.q(Observations(torch.ones(1, 1))).tolist() == [[8, 9, 13]]
    legal = torch.tensor([[True, True, False]])
    assert module.algorithm.q(Observations(torch.ones(1, 1), legal))[0, :2].tolist() == [9.5, 10.5]


def test_random_actions_are_legal_and_uniform():
    module, _ = module_for(MASKED, "algorithm=dqn", "model.hidden=[4]")
    torch.manual_seed(0)
    obs = Observations(torch.ones(4000, 1), torch.tensor([[True, False, True]]).expand(4000, 3))
    shares = module.algorithm.act(obs, torch.rand(4000, 4))["actions"].bincount() / 4000
    assert shares.tolist() == pytest.approx([0.5, 0, 0.5], abs=0.03)
    assert shares[1] == 0


def test_the_discrete_sac_losses_by_hand():
    module, _ = module_for(MASKED, "algorithm=sac", "algorithm.initial_alpha=0.5", "model.hidden=[4]")
    sac = module.algorithm
    constant_outputs(sac.actor[1], [0.0, 0, 0])
    for critics, outputs in (
        (sac.critics, [[1.0, 2, 3], [3.0, 0, 6]]),
        (sac.targets.network, [[5.0, 9, 2], [4.0, 9, 8]]),
    ):
        constant_outputs(critics.heads.members[0], outputs)
    batch = masked_batch([1, 0, 1], weights=0.5)
    target, metrics = 1 + 0.9 * ((4 + 2) / 2 + 0.5 * math.log(2)), module.measure(batch)
    assert metrics["critic_loss"] == pytest.approx(0.5 * ((target - 1) ** 2 + (target - 3) ** 2))
    assert metrics["policy_loss"] == pytest.approx(-0.5 * math.log(3) - (1 + 0 + 3) / 3)
    assert metrics["actor_loss"] - metrics["policy_loss"] == pytest.approx(math.log(0.5) * math.log(3) / 2, abs=1e-6)
    assert sac.update(batch).tolist() == pytest.approx([target - 2])


def test_the_continuous_sac_losses_by_hand():
    module, _ = module_for(partial(Steady, continuous=True), "algorithm=sac", "algorithm.initial_alpha=0.5")
    sac = module.algorithm
    constant_outputs(sac.actor[1], [0.5, 0.0])
    constant_outputs(sac.critics.heads.members[0], [1.0, 3])
    constant_outputs(sac.targets.network.heads.members[0], [5.0, 4])
    batch = {name: torch.ones(1, 1) for name in ("obs", "next_obs", "actions")}
    batch |= {"rewards": torch.ones(1), "discounts": torch.tensor([0.9]), "weights": torch.ones(1)}
    metrics = sac.step.measure(batch | {"noise": torch.zeros(1, 2, 1)})  # the median draw, tanh(0.5)
    log_prob = -math.log(2 * math.pi) / 2 - math.log(1 - math.tanh(0.5) ** 2)
    target = 1 + 0.9 * (4 - 0.5 * log_prob)
    assert metrics["critic_loss"] == pytest.approx((target - 1) ** 2 + (target - 3) ** 2, rel=1e-5)
    assert metrics["policy_loss"] == pytest.approx(0.5 * log_prob - 1, rel=1e-5)
    assert metrics["actor_loss"] - metrics["policy_loss"] == pytest.approx(-math.log(0.5) * (log_prob - 1), rel=1e-5)


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2), ("never", 2)])
@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_finds_the_known_value(train, end, value, n_step):
    overrides = ["algorithm.gamma=0.5", "algorithm.lr=0.03", "algorithm.target_every=10", f"buffer.n_step={n_step}"]
    result = train(
        "algorithm=dqn", *QUICK, *overrides, "stop.env_steps=240", "metrics.every_steps=16", env=partial(Steady, end)
    )
    assert result.metrics["q_mean"] == pytest.approx(value, abs=0.03)


@pytest.mark.parametrize("buffer", ["uniform", "prioritized", "reservoir", "mixin"])
@pytest.mark.parametrize(("algorithm", "continuous"), [("dqn", False), ("sac", False), ("sac", True)])
@pytest.mark.one_in(12)
def test_each_finds_the_known_action_with_each_buffer(train, algorithm, continuous, buffer):
    rates = (
        ["algorithm.lr=0.02"]
        if algorithm == "dqn"
        else [f"algorithm.{n}_lr=0.02" for n in ("actor", "critic", "alpha")] + ["algorithm.initial_alpha=1"]
    )
    overrides = [
        f"algorithm={algorithm}",
        f"buffer={buffer}",
        "runner.fragment_length=8",
        f"stop.updates={300 if continuous else 60}",
    ]
    policy = rltrain.load_policy(train(*overrides, *QUICK, *rates, env=partial(Match, continuous)).run_dir)
    assert np.ravel([policy.act(0), policy.act(1)]) == pytest.approx([2, 8] if continuous else [0, 1], abs=0.99)


def test_priorities_reach_the_buffer(train):
    class Look(Keep):
        def on_iteration_end(self, run):
            self.weights = run.learners["default"].buffer.sample()["weights"]

    look = Look()
    train("algorithm=dqn", "buffer=prioritized", *QUICK, "stop.env_steps=64", callbacks=[look])
    assert look.weights.min() < 0.9 * look.weights.max()


@pytest.mark.parametrize(("num_envs", "fragment"), [(1, 1), (3, 1), (2, 10), (3, 20)])
@pytest.mark.one_in(2)
def test_the_replay_ratio_means_the_same_for_any_number_of_envs(train, num_envs, fragment):
    shape = [f"runner.num_envs={num_envs}", f"runner.fragment_length={fragment}"]
    result = train("algorithm=dqn", *QUICK, "algorithm.replay_ratio=0.25", *shape, "stop.env_steps=120")
    assert (result.env_steps, result.updates) == (120, (120 - 8) / 4)


def test_bf16_changes_only_the_rounding(train):
    overrides = ["algorithm=sac", "env.id=Pendulum-v1", *QUICK, "stop.updates=3"]
    full, half = (train(*overrides, f"precision={name}").metrics["critic_loss"] for name in ("fp32", "bf16"))
    assert half != full
    assert half == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=dqn", "buffer=rollout"], "algorithm=dqn needs replay.*buffer=rollout.*Use buffer=uniform or"),
        (["buffer=uniform"], "algorithm=ppo needs.*Use buffer=rollout"),
        (["algorithm=dqn", "env.id=Pendulum-v1"], "takes Discrete actions.*Use algorithm=ppo or algorithm=sac"),
        (["algorithm=dqn", "buffer.capacity=4000000000"], "buffer.storage=disk"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*overrides)
