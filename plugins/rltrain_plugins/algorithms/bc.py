"""Behaviour cloning: maximum likelihood on the logged actions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rltrain import (
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
)
from rltrain.distributions import Distribution
from rltrain_plugins.algorithms.cloning import Clone, CloningConfig
from rltrain_plugins.algorithms.replay import paced_batches


@dataclass(kw_only=True)
class BCConfig(CloningConfig):
    pass


class BC(Algorithm):
    def __init__(self, config: BCConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        self.actor = Clone(setup)
        self.noise_width, self.updates_per_step = self.actor.head.noise_width, config.replay_ratio
        self.step = setup.fuse(*self.phases(Phase("actor", self.actor_loss, [self.actor.optimizer(config, setup)])))

    def phases(self, actor: Phase) -> list[Phase]:
        return [actor]

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": self.actor.actions(obs, noise)}

    def action_distribution(self, obs: Observations) -> Distribution:
        return self.actor(obs)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def actor_loss(self, batch: Batch) -> Loss:
        return self.cloning_loss(batch, batch["weights"])

    def cloning_loss(self, batch: Batch, weights: Tensor) -> Loss:
        return self.actor.loss(batch, weights)
