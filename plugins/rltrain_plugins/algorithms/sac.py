"""Soft actor-critic with a tuned temperature; Haarnoja et al. 2018, and Christodoulou 2019 for discrete actions."""

import math
from collections.abc import Callable, Iterable, Iterator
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
    Ensemble,
    Loss,
    Observations,
    Phase,
    Target,
    masked_mean,
    setting,
)
from rltrain.distributions import Categorical, SquashedGaussian
from rltrain.hyperparameters import SCHEDULES
from rltrain_plugins.algorithms.dqn import at_actions
from rltrain_plugins.algorithms.replay import ReplayConfig, paced_batches, td_target


@dataclass(kw_only=True)
class SACConfig(ReplayConfig):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", at_least=0)
    critic_lr: float = setting(1e-3, "For the critics", at_least=0)
    alpha_lr: float = setting(1e-3, "For the temperature; 0 keeps it fixed", at_least=0)
    lr_schedule: str = setting("constant", "How the learning rates fall to 0 over the budget", choices=tuple(SCHEDULES))
    initial_alpha: float = setting(1.0, "The temperature at the start", above=0)
    target_entropy: float | None = setting(None, "By default -dimensions, or half of log(legal actions)")
    tau: float = setting(0.005, "How far the target critics move at each update", above=0, at_most=1)
    twin_q: bool = setting(True, "Two critics, of which the lower counts")
    max_grad_norm: float | None = setting(None, "Clip each gradient to this norm", above=0)


class Critics(nn.Module):
    """Q heads on one encoder. Without actions, they give [critics, B, choices].

    With Box actions [B, d], or K of them for each row as [K, B, d], they give [critics, B] or [critics, K, B].
    """

    def __init__(self, setup: AlgorithmSetup, count: int) -> None:
        super().__init__()
        space = setup.action_space
        inputs, outputs = (0, int(space.n)) if isinstance(space, Discrete) else (math.prod(space.shape or ()), 1)
        self.encoder = setup.encoder("critic", central=True)
        self.heads = Ensemble(setup.head(self.encoder.width + inputs, outputs) for _ in range(count))

    def forward(self, obs: Observations, actions: Tensor | None = None) -> Tensor:
        features = self.encoder(obs)
        if actions is None:
            return self.heads(features)
        inputs = torch.cat([features.expand(*actions.shape[:-1], -1), actions], dim=-1)
        return self.heads(inputs).squeeze(-1)

    def at(self, obs: Observations, actions: Tensor) -> Tensor:
        """The values of stored actions of either kind, [critics, B]."""
        if actions.is_floating_point():
            return self(obs, actions.reshape(len(actions), -1))
        return at_actions(self(obs), actions)


def critics_loss(batch: Batch, q: Tensor, next_values: Tensor) -> Loss:
    """The squared TD error of eq. 5, summed over the critics. [critics, B], [B]."""
    errors, mask = q - td_target(batch, next_values), batch["mask"]
    td_error = errors.abs().mean(0)
    metrics = {"q_mean": masked_mean(q.mean(0), mask), "td_error": masked_mean(td_error, mask)}
    return Loss(masked_mean(batch["weights"] * errors.square().sum(0), mask), metrics, priority=td_error)


class SAC(Algorithm):
    def __init__(self, config: SACConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        space = setup.action_space
        self.discrete = isinstance(space, Discrete)
        self.noise_width = int(space.n) if isinstance(space, Discrete) else math.prod(space.shape or ())
        self.actor = setup.network("actor", self.noise_width * (1 if self.discrete else 2))
        self.critics = Critics(setup, 2 if config.twin_q else 1)
        self.targets = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))
        self.tau = setup.hyperparameter("tau", config.tau)
        self.step = setup.fuse(*self.phases())
        self.updates_per_step = config.replay_ratio

    def optimizer(self, name: str, parameters: Iterable[Tensor]) -> Adam:
        lr = self.setup.hyperparameter(f"{name}_lr", getattr(self.config, f"{name}_lr"), self.config.lr_schedule)
        return Adam(parameters, lr=lr, max_grad_norm=self.config.max_grad_norm)

    def phases(self) -> list[Phase]:
        critic = [self.optimizer("critic", self.critics.parameters())]
        actor = [self.optimizer("actor", self.actor.parameters()), self.optimizer("alpha", [self.log_alpha])]
        return [
            Phase("critic", self.critic_loss, critic, then=lambda: self.targets.update(self.tau)),
            Phase("actor", self.actor_loss, actor),
        ]

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        if self.discrete:
            choices = Categorical(self.actor(obs), obs.action_mask)
            return {"actions": choices.mode() if noise is None else choices.sample(noise)}
        policy = SquashedGaussian(self.actor(obs))
        actions = policy.mode() if noise is None else policy.sample(noise)
        return {"actions": actions.view(-1, *self.setup.action_space.shape or ())}

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def with_noise(self, batch: Batch) -> Batch:
        return batch | {"noise": self.setup.noise(batch, 2, self.noise_width)}

    def expectations(self, obs: Observations, critics: Callable[..., Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
        """The lower Q and log pi under the policy, each [B]: exact for discrete actions, else from one draw."""
        if self.discrete:
            log_probs = Categorical(self.actor(obs), obs.action_mask).log_probs
            probs = log_probs.exp()
            return (probs * critics(obs).amin(0).detach()).sum(-1), (probs * log_probs).sum(-1)
        actions, log_prob = SquashedGaussian(self.actor(obs)).sample_with_log_prob(noise)
        return critics(obs, actions).amin(0), log_prob

    def target_values(self, batch: Batch) -> Tensor:
        """V(s') = Q(s', u') - alpha log pi(u'|s'), eq. 3."""
        q, log_prob = self.expectations(batch["next_obs"], self.targets, batch["noise"][:, 0])
        return q - self.log_alpha.exp() * log_prob

    def critic_loss(self, batch: Batch) -> Loss:
        return self.td_loss(batch, self.critics.at(batch["obs"], batch["actions"]))

    def td_loss(self, batch: Batch, q: Tensor) -> Loss:
        with torch.no_grad():
            next_values = self.target_values(batch)
        return critics_loss(batch, q, next_values)

    def actor_loss(self, batch: Batch) -> Loss:
        """Eq. 7 for the actor plus eq. 18 for the temperature. Neither term moves the other's parameters."""
        obs, mask, alpha = batch["obs"], batch["mask"], self.log_alpha.detach().exp()
        q, log_prob = self.expectations(obs, self.critics, batch["noise"][:, 1])
        policy_loss = masked_mean(alpha * log_prob - q, mask)
        metrics = {"policy_loss": policy_loss, "alpha": alpha, "entropy": -masked_mean(log_prob, mask)}
        return Loss(policy_loss + self.temperature_loss(obs, log_prob, mask), metrics)

    def temperature_loss(self, obs: Observations, log_prob: Tensor, mask: Tensor) -> Tensor:
        target: Tensor | float
        if self.config.target_entropy is not None:
            target = self.config.target_entropy
        elif not self.discrete:
            target = -self.noise_width
        elif obs.action_mask is None:
            target = math.log(self.noise_width) / 2
        else:
            target = obs.action_mask.sum(-1).clamp(min=1).log() / 2
        return -self.log_alpha * masked_mean(log_prob.detach() + target, mask)
