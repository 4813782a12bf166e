"""Shows the policy its last few observations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from rltrain import Connector, ConnectorSetup, View, setting, zero_unless
from rltrain.spaces import Flatten, map_space, space_tree
from rltrain.trees import Tree, leaves, tree_map


@dataclass(kw_only=True)
class FrameStackConfig:
    frames: int = setting(4, "Observations in the stack, the current one included", at_least=1, at_most=1024)


class FrameStack(Connector):
    """Each part of the observation gains a first axis, oldest first, with zeros before the episode's start.

    Discrete parts become one-hot, since there a zero would be a real value.
    """

    takes_any_units = True

    def __init__(self, config: FrameStackConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        structure, shifts = space_tree(setup.observation_space), f"{1 - config.frames}:0"
        self.one_hots = tree_map(lambda leaf: None if isinstance(leaf, Box) else Flatten(leaf), structure)
        self.parts = nn.ModuleList(filter(None, leaves(self.one_hots)))
        self.views = {"obs": View("obs", shifts)} | ({"present": View("present", shifts)} if self.parts else {})
        self.observation_space = map_space(self._stacked_space, setup.observation_space)

    def _stacked_space(self, space: Any) -> Space:
        if not isinstance(space, Box):
            return Box(0, 1, (self.config.frames, Flatten(space).width))
        low, high = np.minimum(space.low, 0), np.maximum(space.high, 0)
        return Box(np.stack([low] * self.config.frames), np.stack([high] * self.config.frames), dtype=space.dtype.type)

    def forward(self, **views: Tree) -> Tree:
        def stack(one_hot: Flatten | None, frames: Tensor) -> Tensor:
            if one_hot is None:
                return frames
            return zero_unless(views["present"], one_hot(frames.flatten(0, 1)).unflatten(0, frames.shape[:2]))

        return tree_map(stack, self.one_hots, views["obs"])
