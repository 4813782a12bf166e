"""Between the env's actions and the policy's.

A policy numbers discrete choices from 0, and sees each bounded Box dimension as [-1, 1].
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space
from torch import Tensor, nn

from rltrain.spaces import categories, map_space, space_tree
from rltrain.trees import Tree, leaves, tree_map


class ActionMap(nn.Module):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.maps = tree_map(lambda leaf: _BoxMap(leaf) if isinstance(leaf, Box) else _Offset(leaf), space_tree(space))
        self.parts = nn.ModuleList(leaves(self.maps))
        self.policy_space = map_space(_policy_space, space)

    def to_env(self, actions: Tree) -> Tree:
        """Scaled, clipped to the bounds, and in the space's dtype."""
        return tree_map(lambda part, action: part.to_env(action), self.maps, actions)

    def from_env(self, actions: Tree) -> Tree:
        return tree_map(lambda part, action: part.from_env(action), self.maps, actions)


def _policy_space(space: Any) -> Space:
    if isinstance(space, Box):
        bounded = space.bounded_below & space.bounded_above
        low, high = np.where(bounded, -1, space.low), np.where(bounded, 1, space.high)
        return Box(np.asarray(low, np.float32), np.asarray(high, np.float32))
    counts, _ = categories(space)
    if isinstance(space, MultiBinary):
        return space
    return Discrete(int(counts)) if isinstance(space, Discrete) else MultiDiscrete(counts)


class _Offset(nn.Module):
    start: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        start = categories(space)[1]
        self.shifts = bool(start.any())
        self.dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        self.register_buffer("start", torch.tensor(start), persistent=False)

    def to_env(self, action: Tensor) -> Tensor:
        return (action + self.start if self.shifts else action).to(self.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return action.long() - self.start


class _BoxMap(nn.Module):
    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        bounded = space.bounded_below & space.bounded_above
        low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
        table = {"centre": low / 2 + high / 2, "radius": high / 2 - low / 2, "low": space.low, "high": space.high}
        self.dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        precision = torch.float32 if self.dtype == torch.float32 else torch.float64
        for name, values in table.items():
            self.register_buffer(name, torch.tensor(values, dtype=precision), persistent=False)

    def to_env(self, action: Tensor) -> Tensor:
        scaled = self.centre.addcmul(self.radius, action).clamp(self.low, self.high)
        return (scaled if self.dtype.is_floating_point else scaled.round()).to(self.dtype)

    def from_env(self, action: Tensor) -> Tensor:
        return torch.where(self.radius > 0, (action - self.centre) / self.radius, 0).float()
