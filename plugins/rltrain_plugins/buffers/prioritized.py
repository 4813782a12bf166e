"""Prioritized replay, proportional variant: Schaul et al. 2016."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rltrain import Batch, Episodes, UserError, setting
from rltrain.errors import NonFiniteError

from .replay import ReplayBuffer, ReplayBufferConfig
from .sum_tree import SumTree

if TYPE_CHECKING:
    from rltrain import SingleAgentEpisode

_LEAST_MASS, _MOST_MASS = 1e-150, 1e150  # no sum or ratio of masses between these overflows or vanishes


@dataclass(kw_only=True)
class PrioritizedConfig(ReplayBufferConfig):
    alpha: float = setting(0.6, "A step is drawn in proportion to priority ** alpha. 0 is uniform.", at_least=0)
    beta: float = setting(0.4, "How far the weights undo that bias. 1 undoes it fully.", at_least=0, at_most=1)
    beta_schedule: Any = setting("linear", "How beta rises to 1 over the budget.", schedule=True)
    eps: float = setting(1e-6, "Added to every priority, so that every step can be drawn.", above=0)


@dataclass(kw_only=True)
class MaybePrioritizedConfig(PrioritizedConfig):
    alpha: float = setting(0.0, "A step is drawn in proportion to priority ** alpha; 0.6 is usual.", at_least=0)


class PrioritizedBuffer(ReplayBuffer):
    """Draws step i with a probability P(i) in proportion to its mass, (priority + eps) ** alpha.

    Its weight is (P(i) / P_min) ** -beta. A new step gets the largest mass seen so far.
    """

    config_class = PrioritizedConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._tree = SumTree(self.capacity)
        self._largest_mass, self.prioritized = 1.0, self.config.alpha > 0
        self._beta = self.spec.hyperparameter("beta", self.config.beta, self.config.beta_schedule, final=1.0)

    def add(self, episodes: Episodes | SingleAgentEpisode) -> None:
        first = self._ring.added
        super().add(episodes)
        count = min(self._ring.added - first, self.capacity)
        start = (self._ring.added - count) % self.capacity
        if count:
            self._tree.fill(start, min(start + count, self.capacity), self._largest_mass)
        if start + count > self.capacity:
            self._tree.fill(0, start + count - self.capacity, self._largest_mass)

    def _sample(self) -> Batch:
        return self._batch(*self._draw(self.batch_size))

    def _draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and their weights."""
        places, ratios = self._tree.find(self._random.random(count))
        oldest = self._ring.oldest
        return oldest + (places - oldest) % self.capacity, (ratios ** float(self._beta)).astype(np.float32)

    def update_priorities(self, *, index: Any, priority: Any) -> None:
        """Set the priority, usually |TD error|, of the steps of a batch. Steps overwritten since are left out."""
        ids, priorities = _flat(index), _flat(priority).astype(np.float64)
        if len(ids) != len(priorities):
            raise UserError(f"There are {len(ids)} indices but {len(priorities)} priorities. Give one for each index.")
        if not len(ids):
            return
        if not math.isfinite(priorities.max()):
            raise NonFiniteError(f"A priority is {priorities.max()}. Priorities must be finite: has the loss diverged?")
        if priorities.min() < 0:
            raise UserError(f"A priority is {priorities.min()}. Priorities cannot be negative: pass absolute values.")
        if ids.dtype.kind not in "iu" or ids.max() >= self._ring.added:
            raise UserError(f"Index {ids.max()} is not the id of a step. Pass the batch's 'index' as it came.")
        stored = ids >= self._ring.oldest
        masses = (priorities[stored] + self.config.eps) ** self.config.alpha
        masses = np.minimum(np.maximum(masses, _LEAST_MASS), _MOST_MASS)
        self._tree.assign(ids[stored].astype(np.int64) % self.capacity, masses)
        self._largest_mass = float(masses.max(initial=self._largest_mass))

    def refill(self, episodes: Episodes) -> None:
        columns = dict(episodes.columns)
        masses = columns.pop("mass")[episodes.step_rows][-self.capacity :]
        super().refill(dataclasses.replace(episodes, columns=columns))
        self._tree.assign(np.arange(self._ring.oldest, self._ring.added) % self.capacity, masses)
        self._largest_mass = float(masses.max(initial=self._largest_mass))

    def _describe(self, columns: dict[str, Any], ids: np.ndarray) -> None:
        columns["mass"] = self._tree.masses(len(self))[np.where(ids < 0, 0, ids % self.capacity)]

    def checkpoint_state(self) -> dict[str, Any]:
        return super().checkpoint_state() | {"masses": self._tree.masses(len(self)), "largest_mass": self._largest_mass}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._tree, self._largest_mass = SumTree(self.capacity), state["largest_mass"]
        self._tree.assign(np.arange(len(self)), np.array(state["masses"], np.float64))


def _flat(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values).ravel()
