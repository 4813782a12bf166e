"""Conservative Q-learning: SAC or DQN, with a penalty on the values of actions outside the data; Kumar et al. 2020."""

import math
from dataclasses import dataclass

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rltrain import Adam, Algorithm, AlgorithmSetup, Batch, Loss, Phase, UserError, masked_mean, setting
from rltrain.distributions import SquashedGaussian, masked, signed_uniform
from rltrain.hyperparameters import SCHEDULES
from rltrain_plugins.algorithms.dqn import DQN, DQNConfig, at_actions
from rltrain_plugins.algorithms.sac import SAC, SACConfig

_LARGEST_MULTIPLIER = 1e6


@dataclass(kw_only=True)
class CQLConfig(SACConfig):
    """Discrete actions have one Q-network, which `critic_lr` trains, and no actor, temperature or warm-up."""

    learning_starts: int = setting(0, "Steps to sample before the first update", at_least=0)
    actor_lr: float = setting(3e-4, "Adam's learning rate for the actor", at_least=0)
    # With fixed data, nothing corrects the noise of the last updates.
    lr_schedule: str = setting("cosine", "How the learning rates fall to 0 over the budget", choices=tuple(SCHEDULES))
    min_q_weight: float = setting(5.0, "The weight of the penalty; higher keeps closer to the data", at_least=0)
    temperature: float = setting(1.0, "Of the penalty's soft maximum", above=0)
    num_actions: int = setting(4, "Actions drawn from each of the box, pi(s) and pi(s')", at_least=1)
    bc_iters: int = setting(0, "Before this update, the actor clones the data", at_least=0)
    lagrangian: bool = setting(False, "Tune the penalty's weight, so that the penalty nears lagrangian_thresh")
    lagrangian_thresh: float = setting(5.0, "The penalty to aim at")
    deterministic_backup: bool = setting(True, "Leave the entropy bonus out of the TD target")
    dueling: bool = setting(False, "For discrete actions: split Q into a state value and advantages")
    epsilon: float = setting(0.04, "For discrete actions: share of random ones when exploring", at_least=0, at_most=1)


def cql(config: CQLConfig, setup: AlgorithmSetup) -> Algorithm:
    return (DiscreteCQL if isinstance(setup.action_space, Discrete) else ContinuousCQL)(config, setup)


def conservative_gap(scores: Tensor, logged_q: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """mean(T logsumexp(scores / T) - Q(s, a)), eq. 4. [actions, B], [B], [B] -> []."""
    return masked_mean(temperature * (scores / temperature).logsumexp(0) - logged_q, mask)


class ContinuousCQL(SAC):
    config: CQLConfig
    cloning: Tensor

    def phases(self) -> list[Phase]:
        self.rows_per_step = 1 + 3 * self.config.num_actions
        self.min_q_weight = self.setup.hyperparameter("min_q_weight", self.config.min_q_weight)
        self.register_buffer("cloning", torch.tensor(False), persistent=False)
        critic = [self.optimizer("critic", self.critics.parameters())]
        if self.config.lagrangian:
            self.log_multiplier = nn.Parameter(torch.zeros(()))
            critic.append(Adam([self.log_multiplier], lr=critic[0].lr))
        return [
            Phase("alpha", self.alpha_loss, [self.optimizer("alpha", [self.log_alpha])]),
            Phase("actor", self.actor_loss, [self.optimizer("actor", self.actor.parameters())]),
            Phase("critic", self.critic_loss, critic, then=lambda: self.targets.update(self.tau)),
        ]

    def with_noise(self, batch: Batch) -> Batch:
        """Two draws as in SAC, and then those of the penalty."""
        return batch | {"noise": self.setup.noise(batch, 2 + 3 * self.config.num_actions, self.noise_width)}

    def update(self, batch: Batch) -> Tensor | None:
        self.cloning.fill_(self.step.calls + 1 < self.config.bc_iters)  # a tensor, so that its end is no recompile
        return super().update(batch)

    def alpha_loss(self, batch: Batch) -> Loss:
        with torch.no_grad():
            _, log_prob = SquashedGaussian(self.actor(batch["obs"])).sample_with_log_prob(batch["noise"][:, 1])
        return Loss(self.temperature_loss(batch["obs"], log_prob, batch["mask"]))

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

    def target_values(self, batch: Batch) -> Tensor:
        if not self.config.deterministic_backup:
            return super().target_values(batch)
        return self.expectations(batch["next_obs"], self.targets, batch["noise"][:, 0])[0]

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
        td = self.td_loss(batch, q[:, 0])
        gaps = torch.stack(
            [conservative_gap(z[1:] - log_densities, z[0], batch["mask"], config.temperature) for z in q]
        )
        penalties, metrics = self.min_q_weight * gaps, {**td.metrics, "conservative_gap": gaps.mean()}
        if not config.lagrangian:
            return Loss(td.value + penalties.sum(), metrics, td.priority)
        multiplier = self.log_multiplier.exp().clamp(max=_LARGEST_MULTIPLIER)
        excess = penalties - config.lagrangian_thresh
        # The multiplier climbs what the critics descend. Its term adds a gradient, and nothing to the logged loss.
        ascent = (multiplier.detach() - multiplier) * excess.detach().mean()
        loss = td.value + multiplier.detach() * excess.sum() + ascent
        return Loss(loss, metrics | {"multiplier": multiplier}, td.priority)


class DiscreteCQL(DQN):
    def __init__(self, config: CQLConfig, setup: AlgorithmSetup) -> None:
        if config.lagrangian:
            raise UserError("algorithm.lagrangian=true is for continuous actions. Set algorithm.min_q_weight instead.")
        shared = {name: value for name, value in vars(config).items() if name in vars(DQNConfig())}
        shared |= {"lr": config.critic_lr, "double": True, "target_every": 1, "epsilon_final": config.epsilon}
        super().__init__(DQNConfig(**shared), setup)
        self.temperature = config.temperature
        self.min_q_weight = setup.hyperparameter("min_q_weight", config.min_q_weight)

    def loss(self, batch: Batch) -> Loss:
        q = self.q(batch["obs"])
        td, legal_q = self.td_loss(batch, q), masked(q, batch["obs"].action_mask)
        gap = conservative_gap(legal_q.T, at_actions(q, batch["actions"]), batch["mask"], self.temperature)
        return Loss(td.value + self.min_q_weight * gap, {**td.metrics, "conservative_gap": gap}, td.priority)
