"""A tree of sums and minima, for drawing items in proportion to their mass."""

import numpy as np
from numba import njit

from .intrinsics import prefetch
from .memory import allocate

_FAN = 16  # a node's children fill two cache lines, and a million leaves take five levels


class SumTree:
    """A mass of zero marks an empty place, which is never drawn and is no minimum.

    A node is always summed afresh from its children, so rounding errors cannot build up.
    """

    def __init__(self, places: int) -> None:
        starts = [0]
        while len(starts) == 1 or places > 1:
            places = -(-places // _FAN)
            starts.append(starts[-1] + places * _FAN)
        self._starts = np.array(starts, np.int64)  # of each level, from the leaves to the root
        self._sums = allocate((starts[-1] + 1,), np.float64)
        self._minima = allocate((starts[-1] + 1,), np.float64)  # a leaf is its own, so that part stays untouched

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    def masses(self, count: int) -> np.ndarray:
        """A copy of the first `count`."""
        return self._sums[:count].copy()

    def assign(self, places: np.ndarray, masses: np.ndarray) -> None:
        """Of several masses for one place, the last stays."""
        _assign(self._sums, self._minima, self._starts, places, masses)

    def find(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place at each fraction of the total, and the least mass of all divided by the mass there."""
        return _find(self._sums, self._minima[-1], self._starts, fractions)


@njit(cache=True, fastmath={"reassoc", "nnan", "nsz"})
def _assign(sums: np.ndarray, minima: np.ndarray, starts: np.ndarray, places: np.ndarray, masses: np.ndarray) -> None:
    for i in range(len(places)):
        sums[places[i]] = masses[i]
    span = 1
    for level in range(len(starts) - 1):
        below, done = minima if level else sums, -1
        span *= _FAN
        for place in places:
            node = place // span
            if node != done:
                first, total, least, done = np.uint64(starts[level] + node * _FAN), 0.0, np.inf, node
                for child in range(_FAN):
                    total += sums[first + np.uint64(child)]
                    mass = below[first + np.uint64(child)]
                    least = min(least, mass if mass > 0 else np.inf)
                sums[starts[level + 1] + node], minima[starts[level + 1] + node] = total, least


@njit(cache=True)
def _find(sums: np.ndarray, least: float, starts: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nodes, rest = np.empty(len(fractions), np.int64), np.empty(len(fractions), np.float64)
    for i in range(len(nodes)):
        nodes[i], rest[i] = 0, fractions[i] * sums[-1]
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first = np.uint64(starts[level] + nodes[i] * _FAN)
            # The last child with mass that starts at or before the target: rounding cannot lead to an empty one.
            chosen, chosen_start, start = 0, 0.0, 0.0
            for child in range(_FAN):
                mass = sums[first + np.uint64(child)]
                fits = (start <= rest[i]) & (mass > 0)
                chosen, chosen_start = child if fits else chosen, start if fits else chosen_start
                start += mass
            nodes[i], rest[i] = nodes[i] * _FAN + chosen, rest[i] - chosen_start
            children = (starts[max(0, level - 1)] + nodes[i] * _FAN) * sums.itemsize
            prefetch(sums, children)
            prefetch(sums, children + _FAN * sums.itemsize - 1)
    for i in range(len(nodes)):
        rest[i] = least / sums[nodes[i]]
    return nodes, rest
