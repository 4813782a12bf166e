"""Proximal policy optimisation; Schulman et al. 2017. To change a loss term, subclass `PPO` and override its method."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rltrain import AlgorithmSetup, Batch, Episodes, Loss, setting, takes_tensors
from rltrain.trees import as_arrays
from rltrain_plugins.algorithms.actor_critic import ActorCritic, ActorCriticConfig, clipped_policy_loss, standardized
from rltrain_plugins.algorithms.actor_critic import approximate_kl as approximate_kl
from rltrain_plugins.algorithms.advantages import advantages_of


@dataclass(kw_only=True)
class PPOConfig(ActorCriticConfig):
    value_clip: float | None = setting(None, "How far a value may move from the rollout's", above=0)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None) -> Tensor:
    """The squared error, and with `clip` no less than that of a value held near the old one. All [B]."""
    error = (values - returns).square()
    if clip is None:
        return error
    return torch.maximum(error, (old_values + (values - old_values).clamp(-clip, clip) - returns).square())


class PPO(ActorCritic):
    config: PPOConfig

    def __init__(self, config: PPOConfig, setup: AlgorithmSetup) -> None:
        super().__init__(config, setup)
        self.values_of = setup.on_rows(self.state_values, last_only=self.critic_encoder is self.encoder)

    @takes_tensors
    def process(self, episodes: Episodes) -> None:
        values = self.values_of(episodes)
        if self.critic_encoder is self.encoder:
            values[episodes.step_rows] = as_arrays(episodes.columns["values"])[episodes.step_rows]
        advantages = advantages_of(episodes, values, gamma=self.config.gamma, gae_lambda=self.config.gae_lambda)
        episodes.columns |= {"values": values, "advantages": advantages.astype(np.float32)}
        rows = episodes.step_rows
        self.log_explained_variance((values + advantages)[rows], advantages[rows])

    def loss(self, batch: Batch) -> Loss:
        (distribution, values), mask = self.distribution_and_values(batch["obs"]), batch["mask"]
        log_ratio = (distribution.log_prob(batch["actions"]) - batch["logp"]) * mask
        advantages = (
            standardized(batch["advantages"], mask) if self.config.normalize_advantages else batch["advantages"]
        )
        policy_loss = self.policy_loss(log_ratio, advantages)
        value_loss = self.value_loss(values, batch["values"], batch["values"] + batch["advantages"])
        return self.total_loss(policy_loss, value_loss, distribution.entropy(), log_ratio, mask)

    def policy_loss(self, log_ratio: Tensor, advantages: Tensor) -> Tensor:
        return clipped_policy_loss(log_ratio, advantages, clip=self.clip)

    def value_loss(self, values: Tensor, old_values: Tensor, returns: Tensor) -> Tensor:
        return clipped_value_loss(values, old_values, returns, clip=self.config.value_clip)
