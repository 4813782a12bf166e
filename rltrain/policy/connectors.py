"""Connectors shape what a policy sees and learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

from rltrain.episodes.columnar import Episodes
from rltrain.episodes.views import View
from rltrain.trees import Tree, tree_map


@dataclass(frozen=True)
class ConnectorSetup:
    """What a connector is told about its place in the run."""

    observation_space: Space
    """What the connectors before this one give."""
    action_space: Space
    """The policy's actions: choices count from 0, and bounded dimensions span [-1, 1]."""
    gamma: float
    normalize: bool = False
    """Whether the run is to be free of the env's units."""
    replayed: bool = False
    """Whether steps are stored, and learned from long after `process` has seen them."""


class Connector(nn.Module):
    """Override what you need. State kept in buffers (`register_buffer`) is saved with the policy."""

    views: Mapping[str, View] = {"obs": View("obs")}
    """The arguments of `forward`. A view of `obs` shows what the connectors before this one give."""
    chunk_views: Sequence[View] = ()
    """What `process` reads with `episodes.view`, so that chunks bring the lookback and the infos for it."""
    takes_any_units = False
    """True for one that only arranges observations. The run then standardises them before it, where it can."""

    def __init__(self, config: Any, setup: ConnectorSetup) -> None:
        super().__init__()
        self.config = config
        self.observation_space = setup.observation_space

    def attach(self, setup: Any) -> None:
        """Build what a connector needs to learn, from the `AlgorithmSetup`, once the algorithm has been built."""

    def forward(self, **views: Tree) -> Tree:
        """The new observations, from a batch of each view. Set `observation_space` if it changes."""
        return views["obs"]

    def observe(self, **views: Tree) -> None:
        """Update statistics, in place, from the views at fresh steps. It runs after those steps were learned from."""

    def prime(self, **views: Tree) -> None:
        """Start statistics from the first steps of a run, before they are learned from. `observe` gets them too."""

    def process(self, episodes: Episodes) -> None:
        """Add columns to whole chunks before they are stored, such as `episodes.learning_rewards`."""

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        """Replace entries of a training batch, as tensor code."""

    def to_env(self, actions: Tree) -> Tree:
        """Map the policy's actions on their way to the env, before scaling and clipping. Last connector first."""
        return actions


def zero_unless(keep: Tensor, values: Tree) -> Tree:
    """`values` where `keep`, which spans their leading axes, and zeros elsewhere."""
    return tree_map(
        lambda v: torch.where(keep.view(*keep.shape, *[1] * (v.ndim - keep.ndim)), v, v.new_zeros(())), values
    )
