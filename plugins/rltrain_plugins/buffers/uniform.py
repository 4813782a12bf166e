"""Uniform replay, with or without replacement."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain import Batch, setting

from .replay import ReplayBuffer, ReplayBufferConfig


@dataclass(kw_only=True)
class UniformConfig(ReplayBufferConfig):
    replacement: bool = setting(True, "If false, steps are drawn in shuffled passes, once in each.")


class UniformBuffer(ReplayBuffer):
    """Every stored step is equally likely.

    Without replacement, `sample` works through a pass over the steps that were stored when the pass began.
    """

    config_class = UniformConfig
    _unvisited = np.zeros(0, np.int64)

    def _sample(self) -> Batch:
        if self.config.replacement:
            return self._batch(self._draw_uniformly(self.batch_size))
        ids, self._unvisited = self._split(self._unvisited)
        if not len(ids):
            ids, self._unvisited = self._split(self._shuffled())
        return self._batch(ids)

    def __iter__(self) -> Iterator[Batch]:
        if self.config.replacement:
            yield from super().__iter__()
            return
        ids, rest = self._split(self._shuffled())
        while len(ids):
            yield self._batch(ids)
            ids, rest = self._split(rest)

    def _shuffled(self) -> np.ndarray:
        return self._ring.oldest + self._random.permutation(len(self))

    def _split(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next batch of a pass, skipping steps that have been overwritten since it began, and what is left."""
        ids = order[:0]
        while len(order) and (missing := self.batch_size - len(ids)):
            more, order = order[:missing], order[missing:]
            ids = np.concatenate([ids, more[(more >= self._ring.oldest) & (more < self._ring.added)]])
        return ids, order

    def checkpoint_state(self) -> dict[str, Any]:
        return super().checkpoint_state() | {"unvisited": self._unvisited.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._unvisited = np.array(state["unvisited"], np.int64)
