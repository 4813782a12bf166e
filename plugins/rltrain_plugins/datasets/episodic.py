"""What the formats that store whole episodes share."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from rltrain.datasets import BLOCK_BYTES, Block, Table
from rltrain.trees import Tree, leaves, tree_map

_EPISODE = 1 << 32  # a place is an episode's number times this, plus the step


class EpisodicTable(Table):
    def episodes(self) -> Iterator[dict[str, Tree]]:
        """Each episode's columns, with a row for each step."""
        raise NotImplementedError

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """Short episodes are joined, since checking a block costs as much as reading one."""
        joined: list[Block] = []
        size = 0
        for number, episode in enumerate(self.episodes()):
            steps, columns = len(episode["rewards"]), {name: episode[name] for name in names}
            for name, column in columns.items():
                for leaf in leaves(column):
                    size += leaf.nbytes
                    if len(leaf) != steps:
                        raise self.error(f"episode {number} has {steps} rewards, but {len(leaf)} rows of '{name}'.")
            joined.append(Block(columns, number * _EPISODE + np.arange(steps)))
            if size >= BLOCK_BYTES:
                yield _joined(joined)
                joined, size = [], 0
        if joined:
            yield _joined(joined)

    def describe(self, place: int) -> str:
        return "episode {}, step {} (counting from 0)".format(*divmod(place, _EPISODE))


def _joined(blocks: list[Block]) -> Block:
    return Block(*tree_map(lambda *parts: np.concatenate(parts), *blocks))


def at_end(steps: int, flag: bool) -> np.ndarray:
    flags = np.zeros(steps, bool)
    flags[-1:] = flag
    return flags


class WholeArrays:
    """Reads an HDF5 file's arrays by h5py's low-level calls, which take a third of the time."""

    def __init__(self, h5py: Any, file: Any, table: Table) -> None:
        self._h5py, self._file, self._table, self._size = h5py, file.id, table, 0

    def __call__(self, name: str) -> np.ndarray:
        stored = self._h5py.h5d.open(self._file, name.encode())
        shape, dtype = stored.shape, stored.dtype
        self._size += math.prod(shape) * dtype.itemsize
        self._table.check_unpacked(self._size)
        stored.read(self._h5py.h5s.ALL, self._h5py.h5s.ALL, values := np.empty(shape, dtype))
        return values
