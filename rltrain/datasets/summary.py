"""What one pass over a dataset shows: its episodes' lengths and returns, and the spaces that would hold it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple

from rltrain.config.dataset import DatasetConfig
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.trees import Tree, leaves, tree_map

_MOST_GUESSED_CHOICES = 1000


@dataclass
class _Extent:
    low: np.ndarray
    high: np.ndarray
    whole: bool

    @classmethod
    def of(cls, values: np.ndarray) -> _Extent:
        whole = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
        values = np.asfortranarray(values)  # NumPy reduces along short rows ten times as slowly
        return cls(values.min(0), values.max(0), whole)

    def __or__(self, other: _Extent) -> _Extent:
        return _Extent(np.minimum(self.low, other.low), np.maximum(self.high, other.high), self.whole and other.whole)


class Summary:
    def __init__(self) -> None:
        self.steps = self.terminations = self.bytes = 0
        self.total_reward = 0.0
        self._lengths: list[np.ndarray] = []
        self._obs: Tree = None
        self._actions: Tree = None

    def add(self, episodes: Episodes) -> None:
        self.steps += episodes.steps
        self.terminations += int(episodes.terminated.sum())
        self.bytes += sum(leaf.nbytes for leaf in leaves(episodes.columns))
        self.total_reward += float(episodes.returns().sum())
        self._lengths.append(episodes.lengths)
        self._obs = tree_map(lambda leaf: leaf[:0].copy(), episodes.columns["obs"])
        rows = episodes.step_rows
        actions = tree_map(lambda leaf: _Extent.of(leaf.take(rows, axis=0)), episodes.columns["actions"])
        self._actions = tree_map(_Extent.__or__, actions, self._actions or actions)

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate(self._lengths)

    def __str__(self) -> str:
        count = len(self.lengths)
        return (
            f"{count:,} episodes, {self.steps:,} steps, mean return {self.total_reward / count:.6g} "
            f"({self.terminations:,} terminated, {count - self.terminations:,} truncated)"
        )

    def spaces(self, config: DatasetConfig) -> tuple[Space, Space]:
        """Of the observations and of the actions."""
        action_space = _space_of(self._actions, lambda extent: _action_space(extent, config))
        return observation_space(self._obs), action_space


def observation_space(obs: Tree) -> Space:
    return _space_of(obs, _observation_space)


def _space_of(tree: Tree, leaf_space: Callable[..., Space]) -> Space:
    if isinstance(tree, dict):
        return Dict({key: _space_of(item, leaf_space) for key, item in tree.items()})
    return Tuple([_space_of(item, leaf_space) for item in tree]) if isinstance(tree, tuple) else leaf_space(tree)


def _observation_space(column: np.ndarray) -> Space:
    shape = column.shape[1:] or (1,)
    return Box(0, 255, shape, np.uint8) if column.dtype == np.uint8 else Box(-np.inf, np.inf, shape)


def _action_space(extent: _Extent, config: DatasetConfig) -> Space:
    kind, (low, high) = config.actions, np.atleast_1d(extent.low, extent.high)
    if config.action_bounds:
        least, most = np.array(config.action_bounds, np.float32)
        if config.check_bounds and (np.float32(low.min()) < least or np.float32(high.max()) > most):
            raise UserError(
                f"The actions run from {low.min()} to {high.max()}, beyond dataset.action_bounds. "
                "Widen those, or clip the actions with dataset.check_bounds=false."
            )
        return Box(least, most, low.shape)
    # Some libraries store choices as floats. But floats of -1 and 1, say, are more likely a control at its limits.
    like_choices = extent.whole and (low.dtype.kind != "f" or (low.size == 1 and low.min() >= 0))
    if kind == "continuous" or (kind == "auto" and not like_choices):
        return Box(low.astype(np.float32), high.astype(np.float32))
    if not extent.whole:
        raise UserError("dataset.actions=discrete, but the data has actions that are not whole numbers.")
    start = np.minimum(low, 0).astype(np.int64)
    counts = high.astype(np.int64) + 1 - start
    if kind == "auto" and counts.max() > _MOST_GUESSED_CHOICES:
        raise UserError(
            f"The actions are whole numbers from {low.min()} to {high.max()}, which may be choices or amounts. "
            "Pass dataset.actions=discrete, dataset.actions=continuous or env.id."
        )
    return Discrete(counts.item(), start=start.item()) if counts.size == 1 else MultiDiscrete(counts, start=start)
