"""Uniformly random legal actions: an opponent or a baseline."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rltrain import Algorithm, AlgorithmSetup, Observations
from rltrain.distributions import ActionHead, signed_uniform
from rltrain.spaces import space_tree
from rltrain.trees import leaves, tree_map


@dataclass(kw_only=True)
class RandomConfig:
    gamma: float = 1.0
    batch_size: int = 1024


class Random(Algorithm):
    learns = False

    def __init__(self, config: RandomConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.shapers = tree_map(_UniformIfBounded, space_tree(setup.action_space))
        self.parts = nn.ModuleList(leaves(self.shapers))
        self.distribution = ActionHead(setup.action_space)
        self.noise_width = self.distribution.noise_width

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        assert noise is not None
        actions = self.distribution(noise.new_zeros(len(noise), self.distribution.width), obs.action_mask).sample(noise)
        return {"actions": tree_map(lambda part, draws: part(draws), self.shapers, actions)}


class _UniformIfBounded(nn.Module):
    """The draws of a Box are standard normal, and stay so where it has no bounds."""

    bounded: Tensor | None

    def __init__(self, space: Any) -> None:
        super().__init__()
        bounded = torch.tensor(space.bounded_below & space.bounded_above) if isinstance(space, Box) else None
        self.register_buffer("bounded", bounded, persistent=False)

    def forward(self, draws: Tensor) -> Tensor:
        return draws if self.bounded is None else torch.where(self.bounded, signed_uniform(draws), draws)
