"""Minari datasets."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from rltrain import DatasetConfig, UserError
from rltrain.datasets import BLOCK_BYTES, Block, Table
from rltrain.errors import require
from rltrain.trees import Tree, leaves, tree_map

MAIN_FILE = "main_data.hdf5"
_STORED = ("observations", "actions", "rewards", "terminations", "truncations")
_METADATA = "metadata.json"
_EPISODE = 1 << 32  # a place is an episode's number times this, plus the step


def _data_folder(path: Path) -> Path | None:
    for folder in [path.parent] if path.name == MAIN_FILE else [path / "data", path]:
        if (folder / MAIN_FILE).is_file() or ((folder / _METADATA).is_file() and (folder / "0").is_dir()):
            return folder
    return None


class MinariTable(Table):
    names = (*_STORED, "next_observations")
    damage = (*Table.damage, KeyError, AssertionError)

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        from rltrain.spaces import Spaces  # here, since it imports torch and every reader is asked about every file

        super().__init__(config, path)
        folder = _data_folder(path)
        if folder is None:
            raise self.error(f"this is no Minari dataset. Name the folder that holds data/{_METADATA}.")
        if not {"observation_space", "action_space"} <= json.loads((folder / _METADATA).read_bytes()).keys():
            # Minari would build the env to learn them, which runs whatever code the metadata names.
            raise self.error(f"{_METADATA} lacks the spaces. Write the dataset again with a current Minari.")
        self._storage = require("minari.dataset.minari_storage", extra="datasets").MinariStorage.read(folder)
        self._file, self._count = folder / MAIN_FILE, self._storage.total_episodes
        try:
            self.spaces = Spaces(self._storage.observation_space, self._storage.action_space)
        except UserError as error:
            raise self.error(str(error)) from None

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return _data_folder(path) is not None

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        """Short episodes are joined, since checking a block costs as much as reading one."""
        joined: list[Block] = []
        size = 0
        for number, episode in enumerate(self._episodes()):
            joined.append(self._block(number, episode, names))
            size += sum(leaf.nbytes for leaf in leaves(joined[-1].columns))
            if size >= BLOCK_BYTES or number + 1 == self._count:
                yield Block(*tree_map(lambda *parts: np.concatenate(parts), *joined))
                joined, size = [], 0

    def _episodes(self) -> Iterator[dict[str, Tree]]:
        """Vectors in HDF5 need no decoding, and h5py's low-level calls fetch them in a third of Minari's time."""
        assert self.spaces is not None
        shapes = [self.spaces.observation.shape, self.spaces.action.shape]
        if not self._file.is_file() or any(shape is None or len(shape) > 1 for shape in shapes):
            yield from self._storage.get_episodes(range(self._count))
            return
        h5py = require("h5py", extra="datasets")

        def read(path: str) -> np.ndarray:
            stored = h5py.h5d.open(file.id, path.encode())
            stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(stored.shape, stored.dtype))
            return values

        with h5py.File(self._file) as file:
            for number in range(self._count):
                yield {name: read(f"episode_{number}/{name}") for name in _STORED}

    def _block(self, number: int, episode: dict[str, Tree], names: Sequence[str]) -> Block:
        obs, steps = episode["observations"], len(episode["rewards"])
        for name in _STORED:
            wanted = steps + (name == "observations")
            for leaf in leaves(episode[name]):
                if len(leaf) != wanted:
                    raise self.error(
                        f"episode {number} has {steps} rewards, so it needs {wanted} {name}, not {len(leaf)}."
                    )
        episode["observations"] = tree_map(lambda leaf: leaf[:-1], obs)
        episode["next_observations"] = tree_map(lambda leaf: leaf[1:], obs)
        episode["truncations"] = np.array(episode["truncations"])
        episode["truncations"][-1:] = True  # a termination there comes first
        return Block({name: episode[name] for name in names}, number * _EPISODE + np.arange(steps))

    def describe(self, place: int) -> str:
        return "episode {}, step {} (counting from 0)".format(*divmod(place, _EPISODE))
