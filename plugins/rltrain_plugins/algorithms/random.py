"""Uniformly random legal actions: an opponent or a baseline."""

from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from rltrain import Algorithm, AlgorithmSetup, Observations
from rltrain.distributions import ActionHead, signed_uniform
from rltrain.spaces import space_tree
from rltrain.trees import tree_map


@dataclass(kw_only=True)
class RandomConfig:
    gamma: float = 1.0
    batch_size: int = 1024


class Random(Algorithm):
    learns = False

    def __init__(self, config: RandomConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.spaces = space_tree(setup.action_space)
        self.distribution = ActionHead(setup.action_space)
        self.noise_width = self.distribution.noise_width

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        assert noise is not None
        actions = self.distribution(noise.new_zeros(len(noise), self.distribution.width), obs.action_mask).sample(noise)
        return {"actions": tree_map(_uniform_if_bounded, self.spaces, actions)}


def _uniform_if_bounded(space: Any, draws: Tensor) -> Tensor:
    """The draws of a Box are standard normal, and stay so where it has no bounds."""
    if not isinstance(space, Box):
        return draws
    bounded = torch.as_tensor(space.bounded_below & space.bounded_above, device=draws.device)
    return torch.where(bounded, signed_uniform(draws), draws)
