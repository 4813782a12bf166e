"""Frees a policy of the units of observations and rewards."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rltrain.episodes.columnar import Episodes, takes_tensors
from rltrain.episodes.returns import running_returns
from rltrain.policy.connectors import Connector, ConnectorSetup
from rltrain.spaces import ACHIEVED, DESIRED, has_channels_last, is_image, map_space, space_tree
from rltrain.support.moments import Moments
from rltrain.trees import Tree, leaves, tree_map


class Standardizer(Connector):
    """Standardises the entries of each Box. Until it has statistics it gives zeros, as they alone have no units."""

    pools_goals = True
    """A goal that is desired and one that is achieved then stay comparable, even if the first never varies."""

    def __init__(self, config: Any, setup: ConnectorSetup, *, clip: float = 10.0, eps: float = 0.0) -> None:
        super().__init__(config, setup)
        self.clip = clip

        def shape_of(leaf: Any) -> tuple[int, ...] | None:
            return self.statistics_shape(leaf) if isinstance(leaf, Box) else None

        structure = space_tree(setup.observation_space)
        self.moments = tree_map(lambda leaf: None if (s := shape_of(leaf)) is None else Moments(s, eps), structure)
        goals: Any = [*map(self.moments.get, (ACHIEVED, DESIRED))] if isinstance(self.moments, dict) else [None]
        if self.pools_goals and all(
            isinstance(goal, Moments) and goal.mean.shape == goals[0].mean.shape for goal in goals
        ):
            self.moments[DESIRED] = self.moments[ACHIEVED]
        self.parts = nn.ModuleList(filter(None, leaves(self.moments)))
        self.observation_space = map_space(
            lambda leaf: leaf if shape_of(leaf) is None else Box(-clip, clip, leaf.shape), setup.observation_space
        )

    def statistics_shape(self, space: Box) -> tuple[int, ...] | None:
        """An image's pixels share their channel's statistics. Truth values, and images of bytes, have no units."""
        if space.dtype == bool or (space.dtype == np.uint8 and is_image(space)):
            return None
        if is_image(space):
            return space.shape[-1:] if has_channels_last(space) else (*space.shape[:-2], 1, 1)
        return space.shape

    def forward(self, **views: Tree) -> Tree:
        return tree_map(self._standardize, self.moments, views["obs"])

    def _standardize(self, moments: Moments | None, values: Tensor) -> Tensor:
        return values if moments is None else moments.standardize(values, self.clip)

    def observe(self, **views: Tree) -> None:
        def add(moments: Moments | None, values: Tensor) -> None:
            if moments is not None:
                moments.add(values.numpy(force=True) if values.device.type == "cpu" else values)

        tree_map(add, self.moments, views["obs"])

    def prime(self, **views: Tree) -> None:
        tree_map(lambda moments, values: moments and moments.prime(values), self.moments, views["obs"])


class RewardScaler(Connector):
    """Multiplies the rewards that are learned from by `factor()`. No mean is subtracted: that would change the task.

    Replay stores them as they came and scales them as it samples, so old and new steps share today's scale.
    """

    def __init__(self, config: Any, setup: ConnectorSetup, *, eps: float = 0.0) -> None:
        super().__init__(config, setup)
        self.gamma, self.replayed, self._reports_in_env_units = setup.gamma, setup.replayed, setup.normalize
        self.moments = Moments((), eps)
        """Of the discounted return so far, at each step."""
        self._open_returns: dict[str, float] = {}

    def factor(self) -> Tensor:
        raise NotImplementedError

    def scaled(self, rewards: Tensor, factor: Tensor) -> Tensor:
        return rewards * factor

    def take(self, episodes: Episodes) -> np.ndarray:
        self.moments.add(returns := running_returns(episodes, self.gamma, self._open_returns))
        return returns

    @takes_tensors
    def process(self, episodes: Episodes) -> None:
        self.take(episodes)
        if not self.replayed:
            rewards = torch.from_numpy(episodes.learning_rewards.copy())
            episodes.learning_rewards = self.scaled(rewards, self.factor().cpu()).numpy()

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        factor = self.factor()
        if self._reports_in_env_units:
            batch["reward_unit"] = batch["reward_unit"] * torch.where(factor > 0, 1 / factor, 0)
        if self.replayed:
            batch["rewards"] = self.scaled(batch["rewards"], factor)

    def get_extra_state(self) -> dict[str, float]:
        return dict(self._open_returns)

    def set_extra_state(self, state: dict[str, float]) -> None:
        self._open_returns = dict(state)


class BoundedReturns(RewardScaler):
    """Gives returns a spread of 1, or less where they would otherwise pass 10: as if they are rare, or never vary."""

    limit = 10.0
    bootstraps = False
    """Whether the limit must also hold for values, which reach past a time limit."""
    largest: Tensor
    current: Tensor

    def __init__(self, setup: ConnectorSetup) -> None:
        super().__init__(None, setup)
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("current", torch.zeros(()))

    def factor(self) -> Tensor:
        return self.current

    def take(self, episodes: Episodes) -> np.ndarray:
        returns = super().take(episodes)
        self.expect(np.abs(returns).max())
        if self.bootstraps and self.gamma < 1 and (cut := episodes.truncated & (episodes.lengths > 0)).any():
            steps = (episodes.t_started + episodes.lengths)[cut]
            self.expect(np.abs(returns[episodes.lengths.cumsum()[cut] - 1] / (1 - self.gamma**steps)).max())
        return returns

    def expect(self, size: float) -> None:
        """Keep a return of this size within the limit too."""
        self.largest.fill_(largest := max(self.largest.item(), abs(size)))
        unit = max(self.moments.variance.item() ** 0.5, largest / self.limit)
        self.current.fill_(1 / unit if unit else 0)
