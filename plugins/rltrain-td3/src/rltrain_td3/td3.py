"""Twin delayed deep deterministic policy gradient; Fujimoto et al. 2018, algorithm 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain import (
    Adam,
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Target,
    masked_mean,
    setting,
)
from rltrain.distributions import normal
from rltrain_plugins.algorithms.critics import Critics, critics_loss
from rltrain_plugins.algorithms.replay import ReplayConfig, paced_batches


@dataclass(kw_only=True)
class TD3Config(ReplayConfig):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", at_least=0)
    critic_lr: float = setting(1e-3, "For the critics", at_least=0)
    tau: float = setting(0.005, "How far the targets move after each update of the actor", above=0, at_most=1)
    policy_delay: int = setting(2, "Updates of the critics for each one of the actor", at_least=1)
    exploration_noise: float = setting(0.1, "Std of the noise on actions, which span [-1, 1]", at_least=0)
    target_noise: float = setting(0.2, "Std of the noise on the target's actions", at_least=0)
    target_noise_clip: float = setting(0.5, "The bound on that noise", at_least=0)


def smoothed(actions: Tensor, noise: Tensor, *, clip: float) -> Tensor:
    """Target policy smoothing, eq. 14, kept within the bounds. [B, d], [B, d] -> [B, d]."""
    return (actions + noise.clamp(-clip, clip)).clamp(-1, 1)


class TD3(Algorithm):
    def __init__(self, config: TD3Config, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        self.shape = setup.action_space.shape or ()
        self.noise_width = math.prod(self.shape)
        self.updates_per_step = config.replay_ratio
        self.actor = setup.network("actor", self.noise_width)
        self.critics = Critics(setup, 2)
        self.target_actor, self.target_critics = Target(self.actor), Target(self.critics)
        # Hyperparameters are tensors: a schedule or a callback changes them without a new compile.
        self.tau = setup.hyperparameter("tau", config.tau)
        self.exploration_noise = setup.hyperparameter("exploration_noise", config.exploration_noise)
        self.warm_up = setup.hyperparameter("warm_up", 1.0, "linear", final=0.0, steps=max(1, config.learning_starts))
        critic = Adam(self.critics.parameters(), lr=setup.hyperparameter("critic_lr", config.critic_lr))
        actor = Adam(self.actor.parameters(), lr=setup.hyperparameter("actor_lr", config.actor_lr))
        self.step = setup.fuse(
            Phase("critic", self.critic_loss, [critic]),
            Phase("actor", self.actor_loss, [actor], then=self.move_targets, every=config.policy_delay),
        )

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        """Exploring actions are uniform until learning starts."""
        actions = self.actor(obs).tanh()
        if noise is not None:
            noisy = (actions + self.exploration_noise * normal(noise)).clamp(-1, 1)
            actions = torch.where(self.warm_up > 0, 2 * noise - 1, noisy)
        return {"actions": actions.view(-1, *self.shape)}

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def with_noise(self, batch: Batch) -> Batch:
        return batch | {"noise": self.setup.noise(batch, self.noise_width)}

    def critic_loss(self, batch: Batch) -> Loss:
        """Both critics learn the lower of the two target values, eq. 10."""
        next_obs, noise = batch["next_obs"], self.config.target_noise * batch["noise"]
        with torch.no_grad():
            next_actions = smoothed(self.target_actor(next_obs).tanh(), noise, clip=self.config.target_noise_clip)
            next_values = self.target_critics(next_obs, next_actions).amin(0)
        return critics_loss(batch, self.critics.at(batch["obs"], batch["actions"]), next_values)

    def actor_loss(self, batch: Batch) -> Loss:
        """The deterministic policy gradient, through the first critic."""
        q = self.critics(batch["obs"], self.actor(batch["obs"]).tanh())[0]
        return Loss(-masked_mean(q, batch["mask"]))

    def move_targets(self) -> None:
        self.target_actor.update(self.tau)
        self.target_critics.update(self.tau)
