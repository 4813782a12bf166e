"""Behaviour cloning: maximum likelihood on the logged actions."""

from dataclasses import dataclass

from torch import Tensor

from rltrain import Batch, Loss
from rltrain_plugins.algorithms.cloning import Cloner, CloningConfig


@dataclass(kw_only=True)
class BCConfig(CloningConfig):
    pass


class BC(Cloner[BCConfig]):
    def actor_loss(self, batch: Batch) -> Loss:
        return self.cloning_loss(batch, batch["weights"])

    def cloning_loss(self, batch: Batch, weights: Tensor) -> Loss:
        return self.actor.loss(batch, weights)
