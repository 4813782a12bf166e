"""The noise that a policy explores with."""

from typing import Any

import numpy as np
import torch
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
        if self._is_white():
            return self._rng.random((ticks, *self._values.shape), np.float32)
        drawn = np.empty((ticks, *self._values.shape), np.float32)
        for values in drawn:
            self.draw()
            values[:] = self._values
        return drawn

    def _is_white(self) -> bool:
        return self._longest is None or self._longest.item() < 2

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


class ColoredNoise(Noise):
    """Uniform numbers that drift, with a spectrum of 1 / frequency ** color; pink at 1, as in Eberhard et al. 2023.

    They come from a sum of Gaussian AR(1) processes, with memories of 0 to 256 steps.
    """

    def __init__(self, values: np.ndarray, rng: np.random.Generator, color: float) -> None:
        super().__init__(values, rng, None)
        spans = 4.0 ** np.arange(-1, 5).reshape(-1, 1, 1)
        shares = spans ** (color - 1)
        self._spreads, self._kept = np.sqrt(shares / shares.sum()), np.exp(-1 / spans)
        self._parts, self._fresh = np.zeros((len(spans), *values.shape)), np.ones((len(values), 1), bool)

    def draw(self) -> None:
        kept = self._kept * ~self._fresh
        self._parts = kept * self._parts + np.sqrt(1 - kept**2) * self._rng.standard_normal(self._parts.shape)
        self._fresh[:] = False
        uniform = torch.special.ndtr(torch.from_numpy((self._spreads * self._parts).sum(0)))
        self._values[:] = uniform.numpy().clip(max=1 - 2.0**-24)

    def _is_white(self) -> bool:
        return False

    def renew(self, rows: np.ndarray) -> None:
        self._fresh[: len(rows)][rows] = True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"parts": self._parts, "fresh": self._fresh.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._parts, self._fresh[:] = state["parts"], state["fresh"]
