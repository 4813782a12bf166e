"""Normalisation at a place of the user's choice in the list, where the run's own comes at its end."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from torch import Tensor

from rltrain import ConnectorSetup, RewardScaler, Standardizer, UserError, setting


@dataclass(kw_only=True)
class NormalizeConfig:
    clip: float = setting(10.0, "Largest magnitude after normalising", above=0)
    eps: float = setting(0.0, "A variance, in the env's units, below which nothing is magnified", at_least=0)


class NormalizeObs(Standardizer):
    """Standardises each entry of every Box in the observation, images too. Discrete parts pass through."""

    pools_goals = False

    def __init__(self, config: NormalizeConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup, clip=config.clip, eps=config.eps)
        if not self.parts:
            raise UserError(
                f"normalize_obs needs a Box, but the observation is {setup.observation_space}. Leave it out."
            )

    def statistics_shape(self, space: Box) -> tuple[int, ...]:
        return space.shape


class NormalizeReward(RewardScaler):
    """Divides rewards by the standard deviation of the discounted return so far, and clips them."""

    def __init__(self, config: NormalizeConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup, eps=config.eps)

    def factor(self) -> Tensor:
        moments, eps = self.moments, self.config.eps
        # Returns that have not varied have only their size to go by.
        steady = 1.0 if eps else torch.where(moments.mean != 0, 1 / moments.mean.abs(), 0).float()
        return torch.where((moments.variance > eps) & (moments.scale > 0), moments.scale, steady)

    def scaled(self, rewards: Tensor, factor: Tensor) -> Tensor:
        return (rewards * factor).clamp(-self.config.clip, self.config.clip)
