"""What a part's defaults may follow from. An env's name is not among it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports torch, and --help must not
    from rltrain.spaces import Spaces


@dataclass(frozen=True)
class DataSize:
    """How large a dataset is."""

    steps: int
    """Those that are learned from."""
    bytes: int
    longest_episode: int


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What a config's `suggest(problem)` gets. That method returns defaults for any settings, by their keys."""

    spaces: Spaces
    episode_steps: int | None = None
    """The time limit or the horizon, or else a dataset's longest episode, if any is known."""
    env_steps: float = math.inf
    """The budget."""
    seq_len: int | None = None
    """Of a model with memory."""
    data: DataSize | None = None
    inherited: Mapping[str, float] | None = None
    """Under `init_from`, the source's hyperparameters as they last were. A rule has none."""
    agents: int = 1
    """How many the env has, or how many share a policy that has settings of its own."""
