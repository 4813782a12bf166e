"""A tree of sums and minima, for drawing items in proportion to their mass."""

import numpy as np

from rltrain_plugins.buffers.kernels import kernel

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

    def masses(self, count: int) -> np.ndarray:
        """A copy of the first `count`."""
        return self._sums[:count].copy()

    def assign(self, places: np.ndarray, masses: np.ndarray) -> None:
        """Of several masses for one place, the last stays."""
        _assign(self._sums, self._minima, self._starts, places, masses)

    def fill(self, first: int, stop: int, mass: float) -> None:
        """Give one mass to a range of places."""
        _fill(self._sums, self._minima, self._starts, first, stop, mass)

    def find(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place at each fraction of the total, and the least mass of all divided by the mass there."""
        return _find(self._sums, self._minima[-1], self._starts, fractions)


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def _refresh(sums: np.ndarray, minima: np.ndarray, starts: np.ndarray, level: int, nodes: np.ndarray) -> None:
    """Work out `nodes` from their children, which are on `level`."""
    below, done = minima if level else sums, -1
    for node in nodes:
        if node != done:
            first, total, least, done = np.uint64(starts[level] + node * _FAN), 0.0, np.inf, node
            for child in range(_FAN):
                total += sums[first + np.uint64(child)]
                mass = below[first + np.uint64(child)]
                least = min(least, mass if mass > 0 else np.inf)
            sums[starts[level + 1] + node], minima[starts[level + 1] + node] = total, least


@kernel()
def _assign(sums: np.ndarray, minima: np.ndarray, starts: np.ndarray, places: np.ndarray, masses: np.ndarray) -> None:
    nodes = np.empty(len(places), np.int64)
    for i in range(len(places)):
        sums[places[i]], nodes[i] = masses[i], places[i]
    for level in range(len(starts) - 1):
        for i in range(len(nodes)):
            nodes[i] //= _FAN
        _refresh(sums, minima, starts, level, nodes)


@kernel()
def _fill(sums: np.ndarray, minima: np.ndarray, starts: np.ndarray, first: int, stop: int, mass: float) -> None:
    for place in range(first, stop):
        sums[np.uint64(place)] = mass
    for level in range(len(starts) - 1):
        first, stop = first // _FAN, (stop - 1) // _FAN + 1
        _refresh(sums, minima, starts, level, np.arange(first, stop))


@kernel()
def _find(sums: np.ndarray, least: float, starts: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nodes, rest = np.empty(len(fractions), np.int64), np.empty(len(fractions), np.float64)
    for i in range(len(nodes)):
        nodes[i], rest[i] = 0, fractions[i] * sums[-1]
    ends = np.empty(_FAN + 1, np.float64)
    ends[0] = 0.0
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first, target, chosen, end = starts[level] + nodes[i] * _FAN, rest[i], 0, 0.0
            for child in range(_FAN):  # counting, as a branch here would be mispredicted
                end += sums[np.uint64(first + child)]
                ends[child + 1] = end
                chosen += end <= target
            while chosen == _FAN or sums[first + chosen] == 0:  # rounding can carry a target past the last mass
                chosen -= 1
            nodes[i], rest[i] = nodes[i] * _FAN + chosen, target - ends[chosen]
            children = (starts[max(0, level - 1)] + nodes[i] * _FAN) * sums.itemsize
            prefetch(sums, children, _FAN * sums.itemsize)
    for i in range(len(nodes)):
        rest[i] = least / sums[nodes[i]]
    return nodes, rest
