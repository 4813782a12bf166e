"""The returns of a whole run's training episodes, in a bounded number of bins."""

import math
from typing import Any, NamedTuple

import numpy as np

_MOST_BINS = 256


class Level(NamedTuple):
    """A mean return and its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, returns: np.ndarray) -> Level:
        return cls(float(returns.mean()), float(returns.std()) / math.sqrt(max(1, len(returns) - 1)))

    def above(self, other: Level, errors: float) -> bool:
        rounding = 1e-6 * abs(other.mean)
        return self.mean - other.mean > errors * math.hypot(self.error, other.error) + rounding


class History:
    def __init__(self) -> None:
        self._bins: list[list[float]] = []
        """The steps at its start, and the count, sum and sum of squares of its returns."""
        self._width = 1
        self._whole = True
        """False in a run that an older rltrain began."""

    def add(self, steps: int, returns: np.ndarray) -> None:
        if not self._bins or steps >= self._bins[-1][0] + self._width:
            if len(self._bins) == _MOST_BINS:
                pairs = zip(self._bins[::2], self._bins[1::2], strict=True)
                self._bins = [[a[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]] for a, b in pairs]
                self._width = 2 * steps // _MOST_BINS
            self._bins.append([steps, 0, 0.0, 0.0])
        last = self._bins[-1]
        last[1] += len(returns)
        last[2] += float(returns.sum())
        last[3] += float(returns @ returns)

    def level(self, first: float, last: float) -> Level | None:
        """Of the episodes that ended between these steps, if there are a few."""
        bins = np.array([values for start, *values in self._bins if first <= start <= last]).reshape(-1, 3)
        return _level(*bins.sum(0))

    def start(self, episodes: int) -> Level | None:
        """Of the first episodes, about so many."""
        totals = np.array(self._bins).reshape(-1, 4)[:, 1:].cumsum(0)
        enough = np.flatnonzero(totals[:, 0] >= episodes)
        return _level(*totals[enough[0]]) if len(enough) and self._whole else None

    def state_dict(self) -> dict[str, Any]:
        return {"bins": self._bins, "width": self._width, "whole": self._whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._bins, self._width, self._whole = state["bins"], state["width"], state["whole"]


def _level(count: float, total: float, squares: float) -> Level | None:
    if count < 3:
        return None
    mean = total / count
    return Level(mean, math.sqrt(max(0, squares / count - mean**2) / (count - 1)))
