"""Conservative Q-learning: SAC or DQN, with a penalty on the values of actions outside the data; Kumar et al. 2020."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rltrain import (
    Adam,
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Problem,
    Target,
    UserError,
    masked_mean,
    setting,
)
from rltrain.distributions import SquashedGaussian, masked, signed_uniform
from rltrain_plugins.algorithms.critics import (
    Critics,
    QNetwork,
    at_actions,
    critics_loss,
    q_learning_loss,
)
from rltrain_plugins.algorithms.discount import usual_gamma
from rltrain_plugins.algorithms.q_learner import QLearner
from rltrain_plugins.algorithms.replay import paced_batches
from rltrain_plugins.algorithms.soft import (
    SoftConfig,
    soft_actions,
    soft_expectations,
    soft_optimizer,
    target_entropy,
    temperature_loss,
)

_LARGEST_MULTIPLIER = 1e6


@dataclass(kw_only=True)
class CQLConfig(SoftConfig):
    """Discrete actions have one Q-network, which `critic_lr` trains, and no actor, temperature or warm-up."""

    learning_starts: int = setting(0, "Steps to sample before the first update", at_least=0)
    actor_lr: float = setting(3e-4, "Adam's learning rate for the actor", at_least=0)
    min_q_weight: float = setting(1.0, "The weight of the penalty; higher keeps closer to the data", at_least=0)
    temperature: float = setting(1.0, "Of the penalty's soft maximum", above=0)
    num_actions: int = setting(4, "Actions drawn from each of the box, pi(s) and pi(s')", at_least=1, at_most=1024)
    bc_iters: int = setting(0, "Before this update, the actor clones the data", at_least=0)
    lagrangian: bool = setting(False, "Tune the penalty's weight, so that the penalty nears lagrangian_thresh")
    lagrangian_thresh: float = setting(5.0, "The penalty to aim at")
    deterministic_backup: bool = setting(True, "Leave the entropy bonus out of the TD target")
    dueling: bool = setting(False, "For discrete actions: split Q into a state value and advantages", inherited=True)
    epsilon: float = setting(0.04, "For discrete actions: share of random ones when exploring", at_least=0, at_most=1)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        # A few choices are all compared, where a Box has only some draws, and its penalty is the harsher for that.
        weight = 1.0 if isinstance(problem.spaces.action, Discrete) else 0.1
        return {"algorithm.gamma": usual_gamma(problem, 0.99), "algorithm.min_q_weight": weight}


def cql(config: CQLConfig, setup: AlgorithmSetup) -> Algorithm:
    return (DiscreteCQL if isinstance(setup.action_space, Discrete) else ContinuousCQL)(config, setup)


def conservative_gap(scores: Tensor, logged_q: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """mean(T logsumexp(scores / T) - Q(s, a)), eq. 4. [actions, B], [B], [B] -> []."""
    return masked_mean(temperature * (scores / temperature).logsumexp(0) - logged_q, mask)


class ContinuousCQL(Algorithm):
    """Its networks have the names of SAC's, which can therefore start from them."""

    cloning: Tensor

    def __init__(self, config: CQLConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        self.noise_width = math.prod(setup.action_space.shape or ())
        self.updates_per_step, self.rows_per_step = config.replay_ratio, 1 + 3 * config.num_actions
        self.actor = setup.network("actor", 2 * self.noise_width)
        self.critics = Critics(setup, 2 if config.twin_q else 1)
        self.targets = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))
        self.tau = setup.hyperparameter("tau", config.tau)
        self.min_q_weight = setup.hyperparameter("min_q_weight", config.min_q_weight)
        self.register_buffer("cloning", torch.tensor(False), persistent=False)
        self.step = setup.fuse(*self.phases())

    def phases(self) -> list[Phase]:
        optimizer = functools.partial(soft_optimizer, self.config, self.setup)
        critic = [optimizer("critic", self.critics.parameters())]
        if self.config.lagrangian:
            self.log_multiplier = nn.Parameter(torch.zeros(()))
            critic.append(Adam([self.log_multiplier], lr=critic[0].lr))
        return [
            Phase("alpha", self.alpha_loss, [optimizer("alpha", [self.log_alpha])]),
            Phase("actor", self.actor_loss, [optimizer("actor", self.actor.parameters())]),
            Phase("critic", self.critic_loss, critic, then=lambda: self.targets.update(self.tau)),
        ]

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": soft_actions(self.actor(obs), self.setup.action_space, obs, noise)}

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def state_values(self, obs: Observations) -> Tensor:
        return self.critics.at(obs, self.act(obs, None)["actions"]).amin(0)

    def with_noise(self, batch: Batch) -> Batch:
        """Two draws as in SAC, and then those of the penalty."""
        return batch | {"noise": self.setup.noise(batch, 2 + 3 * self.config.num_actions, self.noise_width)}

    def update(self, batch: Batch) -> Tensor | None:
        self.cloning.fill_(self.step.calls + 1 < self.config.bc_iters)  # a tensor, so that its end is no recompile
        return super().update(batch)

    def alpha_loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            _, log_prob = SquashedGaussian(self.actor(batch["obs"])).sample_with_log_prob(batch["noise"][:, 1])
        target = target_entropy(self.config, self.setup.action_space, batch["obs"])
        return Loss(temperature_loss(self.log_alpha, log_prob, target, batch["mask"]))

    def actor_loss(self, batch: Batch) -> Loss:
        obs, mask, alpha = batch["obs"], batch["mask"], self.log_alpha.detach().exp()
        policy = SquashedGaussian(self.actor(obs))
        actions, log_prob = policy.sample_with_log_prob(batch["noise"][:, 1])
        gain = self.critics(obs, actions).amin(0)
        if self.config.bc_iters:
            gain = torch.where(self.cloning, policy.log_prob(batch["actions"].view_as(actions)), gain)
        return Loss(
            masked_mean(alpha * log_prob - gain, mask), {"alpha": alpha, "entropy": -masked_mean(log_prob, mask)}
        )

    @torch.no_grad()
    def target_values(self, batch: Batch) -> Tensor:
        obs, noise = batch["next_obs"], batch["noise"][:, 0]
        q, log_prob = soft_expectations(self.actor(obs), self.setup.action_space, obs, self.targets, noise)
        return q if self.config.deterministic_backup else q - self.log_alpha.exp() * log_prob

    @torch.no_grad()
    def proposals(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Actions from the box, pi(s) and pi(s'), [3 * num_actions, B, d], and their log densities."""
        box, now, later = batch["noise"][:, 2:].transpose(0, 1).chunk(3)
        actions, log_densities = zip(
            (signed_uniform(box), box.new_full(box.shape[:2], self.noise_width * math.log(0.5))),
            SquashedGaussian(self.actor(batch["obs"])).sample_with_log_prob(now),
            SquashedGaussian(self.actor(batch["next_obs"])).sample_with_log_prob(later),
            strict=True,
        )
        return torch.cat(actions), torch.cat(log_densities)

    def critic_loss(self, batch: Batch) -> Loss:
        config, (actions, log_densities) = self.config, self.proposals(batch)
        q = self.critics(batch["obs"], torch.cat([batch["actions"].view_as(actions[:1]), actions]))
        td = critics_loss(batch, q[:, 0], self.target_values(batch))
        gaps = torch.stack(
            [conservative_gap(z[1:] - log_densities, z[0], batch["mask"], config.temperature) for z in q]
        )
        penalties, metrics = (
            self.min_q_weight * gaps,
            {**td.metrics, "conservative_gap": gaps.mean() * batch["reward_unit"]},
        )
        if not config.lagrangian:
            return Loss(td.value + penalties.sum(), metrics, td.priority)
        multiplier = self.log_multiplier.exp().clamp(max=_LARGEST_MULTIPLIER)
        excess = penalties - config.lagrangian_thresh
        # The multiplier climbs what the critics descend. Its term adds a gradient, and nothing to the logged loss.
        ascent = (multiplier.detach() - multiplier) * excess.detach().mean()
        loss = td.value + multiplier.detach() * excess.sum() + ascent
        return Loss(loss, metrics | {"multiplier": multiplier}, td.priority)


class DiscreteCQL(QLearner):
    """Its networks have the names of DQN's, which can therefore start from them."""

    def __init__(self, config: CQLConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        if config.lagrangian:
            raise UserError("algorithm.lagrangian=true is for continuous actions. Set algorithm.min_q_weight instead.")
        assert isinstance(setup.action_space, Discrete)
        self.config, self.setup = config, setup
        self.noise_width, self.updates_per_step = 1 + int(setup.action_space.n), config.replay_ratio
        self.q = QNetwork(setup, int(setup.action_space.n), dueling=config.dueling)
        self.target = Target(self.q)
        self.epsilon = setup.hyperparameter("epsilon", config.epsilon)
        lr = setup.hyperparameter("lr", config.critic_lr, config.lr_schedule)
        self.min_q_weight = setup.hyperparameter("min_q_weight", config.min_q_weight)
        optimizer = Adam(self.q.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)
        self.step = setup.fuse(Phase("q", self.loss, [optimizer], then=lambda: self.target.update(config.tau)))

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def loss(self, batch: Batch) -> Loss:
        q = self.q(batch["obs"])
        td, legal_q = q_learning_loss(batch, q, self.target, self.q), masked(q, batch["obs"].action_mask)
        gap = conservative_gap(legal_q.T, at_actions(q, batch["actions"]), batch["mask"], self.config.temperature)
        metrics = {**td.metrics, "conservative_gap": gap * batch["reward_unit"]}
        return Loss(td.value + self.min_q_weight * gap, metrics, td.priority)
