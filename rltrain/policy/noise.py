"""The noise that a policy explores with."""

from typing import Any

import numpy as np
from torch import Tensor


class Noise:
    """Fills `values` with uniform numbers at each step.

    While `longest` is above 1, a row keeps its numbers for n steps or more with chance 1 / n, as in Dabney et al. 2021.
    That has no time scale to tune, and each step's numbers stay uniform.
    """

    def __init__(self, values: np.ndarray, rng: np.random.Generator, longest: Tensor | None) -> None:
        self._values, self._rng, self._longest = values, rng, longest
        self._left = np.zeros(len(values), np.int64)

    def draw(self) -> None:
        if self._longest is None or (longest := self._longest.item()) < 2:
            self._rng.random(out=self._values, dtype=np.float32)
            return
        self._left -= 1
        if len(due := np.flatnonzero(self._left <= 0)):
            self._values[due] = self._rng.random((len(due), self._values.shape[1]), dtype=np.float32)
            self._left[due] = np.minimum(1 / (1 - self._rng.random(len(due))), longest)

    def draw_many(self, ticks: int) -> np.ndarray:
        """Ahead of the steps, so held numbers may outlast an episode."""
        if self._longest is None or self._longest.item() < 2:
            return self._rng.random((ticks, *self._values.shape), np.float32)
        drawn = np.empty((ticks, *self._values.shape), np.float32)
        for values in drawn:
            self.draw()
            values[:] = self._values
        return drawn

    def renew(self, rows: np.ndarray) -> None:
        """A new episode gets new noise. `rows` is a mask of the leading ones."""
        if self._longest is not None:
            self._left[: len(rows)][rows] = 0

    def state_dict(self) -> dict[str, Any]:
        held = {} if self._longest is None else {"values": self._values.copy(), "left": self._left.copy()}
        return {"rng": self._rng.bit_generator.state, **held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        if self._longest is not None:
            self._values[:], self._left[:] = state["values"], state["left"]
