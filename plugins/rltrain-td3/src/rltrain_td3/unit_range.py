"""Maps a bounded Box observation to [-1, 1]. Unlike a running normaliser, it has nothing to learn."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rltrain import Connector, ConnectorSetup, UserError


class UnitRange(Connector):
    centre: Tensor
    radius: Tensor

    def __init__(self, config: object, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        space = setup.observation_space
        if not isinstance(space, Box) or not space.is_bounded():
            raise UserError(f"unit_range needs a bounded Box, not {space}. Use connector=[normalize_obs].")
        centre, radius = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32))
        self.register_buffer("radius", torch.tensor(np.where(radius > 0, radius, 1), dtype=torch.float32))
        self.observation_space = Box(-1, 1, space.shape)

    def forward(self, **views: Tensor) -> Tensor:
        return (views["obs"].float() - self.centre) / self.radius
