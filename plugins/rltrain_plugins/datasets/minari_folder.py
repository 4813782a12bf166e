"""Minari datasets."""

import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.spaces import Dict, Space, Text

from rltrain import DatasetConfig, UserError
from rltrain.datasets import Table
from rltrain.errors import require
from rltrain.trees import Tree, leaves, tree_map
from rltrain_plugins.datasets.episodic import EpisodicTable, WholeArrays

MAIN_FILE = "main_data.hdf5"
_STORED = ("observations", "actions", "rewards", "terminations", "truncations")
_METADATA = "metadata.json"


def _data_folder(path: Path) -> Path | None:
    for folder in [path.parent] if path.name == MAIN_FILE else [path / "data", path]:
        if (folder / MAIN_FILE).is_file() or ((folder / _METADATA).is_file() and (folder / "0").is_dir()):
            return folder
    return None


def _without_text(space: Space) -> Space:
    if not isinstance(space, Dict):
        return space
    parts = [(key, _without_text(part)) for key, part in space.items() if not isinstance(part, Text)]
    return Dict([(key, part) for key, part in parts if not isinstance(part, Dict) or part.spaces])


def _entries(name: str, space: Space, values: Tree = None) -> dict[str, Tree]:
    """A column for each entry of a Dict, so that `dataset.columns` can choose among them."""
    if not isinstance(space, Dict):
        return {name: values}
    parts = [_entries(f"{name}/{key}", part, values and values[key]) for key, part in space.items()]
    return {path: column for part in parts for path, column in part.items()}


class MinariTable(EpisodicTable):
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
        observation = _without_text(self._storage.observation_space)
        entries = _entries("observations", observation)
        self.names = [*entries, *_STORED[1:], *(f"next_{name}" for name in entries)]
        if text := [name for name in _entries("observations", self._storage.observation_space) if name not in entries]:
            logging.getLogger("rltrain").warning("Left out of %s, as they hold text: %s", path, ", ".join(text))
        try:
            self.spaces = Spaces(observation, self._storage.action_space)
        except UserError as error:
            raise self.error(str(error)) from None

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return _data_folder(path) is not None

    @functools.cached_property
    def most_unpacked(self) -> float:
        return Table(self.config, self._file).most_unpacked

    def _stored_episodes(self) -> Iterator[dict[str, Tree]]:
        """Vectors in HDF5 need no decoding, and h5py's low-level calls fetch them in a third of Minari's time."""
        assert self.spaces is not None
        shapes = [self.spaces.observation.shape, self.spaces.action.shape]
        if not self._file.is_file() or any(shape is None or len(shape) > 1 for shape in shapes):
            yield from self._storage.get_episodes(range(self._count))
            return
        h5py = require("h5py", extra="datasets")
        with h5py.File(self._file) as file:
            read = WholeArrays(h5py, file, self)
            for number in range(self._count):
                yield {name: read(f"episode_{number}/{name}") for name in _STORED}

    def episodes(self) -> Iterator[dict[str, Tree]]:
        assert self.spaces is not None
        for number, episode in enumerate(self._stored_episodes()):
            steps = len(episode["rewards"])
            for name, obs in _entries("observations", self.spaces.observation, episode["observations"]).items():
                for leaf in leaves(obs):
                    if len(leaf) != steps + 1:
                        raise self.error(
                            f"episode {number} has {steps} rewards, so it needs {steps + 1} observations, "
                            f"not {len(leaf)}."
                        )
                episode[name] = tree_map(lambda leaf: leaf[:-1], obs)
                episode[f"next_{name}"] = tree_map(lambda leaf: leaf[1:], obs)
            episode["truncations"] = np.array(episode["truncations"])
            episode["truncations"][-1:] = True  # a termination there comes first
            yield episode
