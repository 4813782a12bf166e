"""Soft actor-critic with a tuned temperature; Haarnoja et al. 2018, and Christodoulou 2019 for discrete actions."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete, flatdim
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
    masked_mean,
    setting,
)
from rltrain.distributions import Categorical, SquashedGaussian
from rltrain_plugins.algorithms.critics import Critics, critics_loss
from rltrain_plugins.algorithms.discount import usual_gamma
from rltrain_plugins.algorithms.replay import head_start, paced_batches
from rltrain_plugins.algorithms.soft import (
    SoftConfig,
    soft_actions,
    soft_expectations,
    soft_optimizer,
    soft_policy,
    target_entropy,
    temperature_loss,
)


@dataclass(kw_only=True)
class SACConfig(SoftConfig):
    batch_size: int = setting(128, "Steps in a minibatch", at_least=1)
    actor_lr: float = setting(2e-3, "Adam's learning rate for the actor", at_least=0)
    critic_lr: float = setting(2e-3, "For the critics", at_least=0)
    lr_schedule: Any = setting("linear", "How the learning rates fall over the budget", schedule=True)
    actor_gain: float | None = setting(None, "Scale of the actor's first output weights; null is torch's", above=0)
    noise_hold: int = setting(40, "The most steps for which an env keeps its exploration noise", at_least=1)
    noise_hold_steps: int = setting(3000, "Env steps over which that falls to 1", at_least=1)
    noise_color: float = setting(
        0.0, "Makes the noise smooth in time, in place of holding it: 1 is pink", at_least=0, at_most=2
    )

    def suggest(self, problem: Problem) -> dict[str, Any]:
        return self._from_scratch(problem) | head_start(problem)

    def _from_scratch(self, problem: Problem) -> dict[str, Any]:
        chosen: dict[str, Any] = {"algorithm.gamma": usual_gamma(problem, 0.975)}
        if isinstance(space := problem.spaces.action, Box) and flatdim(space) > 2:
            # A body with many joints soon settles for a poor gait, the more so if held noise has toppled it.
            chosen |= {"algorithm.initial_alpha": 0.1, "algorithm.target_entropy": -flatdim(space) / 2}
            chosen |= {"algorithm.lr_schedule": {"floor": min(self.actor_lr, self.critic_lr, self.alpha_lr) / 5}}
            return chosen | {"algorithm.noise_hold": 1, "algorithm.learning_starts": self._warm_up(problem, 2)}
        warm_up = self._warm_up(problem, 6)
        chosen |= {"algorithm.actor_gain": 0.01, "buffer.n_step": 3}  # the first policy is then plain noise
        return chosen | {"algorithm.learning_starts": warm_up, "algorithm.noise_hold_steps": 3 * warm_up}

    def _warm_up(self, problem: Problem, episodes: int) -> int:
        """Some whole episodes, before the policy learns to keep still."""
        return max(1000, int(min(episodes * (problem.episode_steps or 0), problem.env_steps / 8, 10_000)))


class SAC(Algorithm):
    def __init__(self, config: SACConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        space = setup.action_space
        self.discrete = isinstance(space, Discrete)
        self.noise_width = int(space.n) if isinstance(space, Discrete) else math.prod(space.shape or ())
        self.actor = setup.network("actor", self.noise_width * (1 if self.discrete else 2), gain=config.actor_gain)
        self.critics = Critics(setup, 2 if config.twin_q else 1)
        self.targets = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))
        self.tau = setup.hyperparameter("tau", config.tau)
        self.step = setup.fuse(*self.phases())
        self.noise_hold = setup.noise_hold(config.noise_hold, config.noise_hold_steps)
        self.noise_color, self.updates_per_step = config.noise_color, config.replay_ratio

    def optimizer(self, name: str, parameters: Iterable[Tensor]) -> Adam:
        return soft_optimizer(self.config, self.setup, name, parameters)

    def phases(self) -> list[Phase]:
        critic = [self.optimizer("critic", self.critics.parameters())]
        actor = [self.optimizer("actor", self.actor.parameters()), self.optimizer("alpha", [self.log_alpha])]
        return [
            Phase("critic", self.critic_loss, critic, then=lambda: self.targets.update(self.tau)),
            Phase("actor", self.actor_loss, actor),
        ]

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": soft_actions(self.actor(obs), self.setup.action_space, obs, noise)}

    def action_distribution(self, obs: Observations) -> Categorical | SquashedGaussian:
        return soft_policy(self.actor(obs), self.setup.action_space, obs)

    def state_values(self, obs: Observations) -> Tensor:
        return self.critics.at(obs, self.act(obs, None)["actions"]).amin(0)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def with_noise(self, batch: Batch) -> Batch:
        return batch | {"noise": self.setup.noise(batch, 2, self.noise_width)}

    def expectations(self, obs: Observations, critics: Callable[..., Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
        return soft_expectations(self.actor(obs), self.setup.action_space, obs, critics, noise)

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
        target = target_entropy(self.config, self.setup.action_space, obs)
        return temperature_loss(self.log_alpha, log_prob, target, mask)

    def diagnose(self, metrics: Mapping[str, float]) -> list[str]:
        if (entropy := metrics.get("entropy", math.inf)) > (0.02 if self.discrete else -2.5 * self.noise_width):
            return []
        return [f"Exploration collapsed (entropy {entropy:.2g}). Try algorithm.initial_alpha=1."]
