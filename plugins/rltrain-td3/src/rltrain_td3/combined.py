"""Combined experience replay: uniform, with the newest step in every batch; Zhang and Sutton 2017."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rltrain import Batch, BatchSpec, Episodes, View, setting
from rltrain.trees import Tree, assign, tree_map


@dataclass(kw_only=True)
class CombinedConfig:
    capacity: int = setting(100_000, "Steps that are kept", at_least=1)


class CombinedBuffer:
    """A ring of whole transitions. That is simple, and stores each observation twice."""

    prioritized = False

    def __init__(self, config: CombinedConfig, spec: BatchSpec) -> None:
        self._capacity, self._spec, self._rng = config.capacity, spec, np.random.default_rng(spec.seed)
        self._ring: dict[str, Tree] = {}
        self._added = 0

    def add(self, episodes: Episodes) -> None:
        rows = episodes.step_rows[-self._capacity :]
        if not len(rows):
            return
        terminal = np.isin(rows + 1, episodes.last_rows[episodes.terminated])
        steps = {
            "actions": episodes.view(View("actions"), rows),
            "rewards": episodes.learning_rewards[rows].astype(np.float32),
            "discounts": np.where(terminal, 0, self._spec.gamma).astype(np.float32),
        }
        for name, view in self._spec.views.items():
            steps |= {name: episodes.view(view, rows), f"next_{name}": episodes.view(view, rows + 1)}
        self._ring = self._ring or tree_map(lambda a: np.zeros((self._capacity, *a.shape[1:]), a.dtype), steps)
        self._added += episodes.steps
        assign(self._ring, np.arange(self._added - len(rows), self._added) % self._capacity, steps)

    def sample(self) -> Batch:
        index = self._added - 1 - self._rng.integers(len(self), size=self._spec.batch_size)
        index[0] = self._added - 1
        batch = tree_map(lambda column: torch.from_numpy(column[index % self._capacity]), self._ring)
        return batch | {"index": torch.from_numpy(index), "weights": torch.ones(len(index))}

    def __iter__(self) -> Iterator[Batch]:
        return (self.sample() for _ in range(0, len(self), self._spec.batch_size))

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def update_priorities(self, *, index: Any, priority: Any) -> None:
        """It has none."""

    def state_dict(self) -> dict[str, Any]:
        return {"ring": tree_map(np.copy, self._ring), "added": self._added, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ring, self._added = tree_map(np.copy, state["ring"]), state["added"]
        self._rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        self._ring = {}
