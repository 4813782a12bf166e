"""Arrays with one row for each step, in HDF5 or NPZ: flat as in D4RL, or by episode as in d3rlpy 2."""

import contextlib
import itertools
import math
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from rltrain import DatasetConfig
from rltrain.datasets import BLOCK_BYTES, Block, Table
from rltrain.errors import require
from rltrain.trees import Tree
from rltrain_plugins.datasets.episodic import EpisodicTable, WholeArrays, at_end
from rltrain_plugins.datasets.minari_folder import MAIN_FILE


def _array_blocks(table: Table, arrays: Mapping[str, Any]) -> Iterator[Block]:
    """The arrays need only a shape, a dtype and slices, which are taken in order."""
    lengths = {name: array.shape[0] if array.shape else 0 for name, array in arrays.items()}
    count = min(lengths.values())
    if count < max(lengths.values()):
        listing = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
        raise table.error(f"the columns must have one row for each step, but their lengths differ: {listing}.", count)
    row_bytes = sum(array.dtype.itemsize * math.prod(array.shape[1:]) for array in arrays.values())
    table.check_unpacked(row_bytes * count)
    size = max(1, BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, count, size):
        stop = min(start + size, count)
        columns = {name: array[start:stop] for name, array in arrays.items()}
        native = {name: values.astype(values.dtype.newbyteorder("="), copy=False) for name, values in columns.items()}
        yield Block(native, np.arange(start, stop))


class Hdf5Table(Table):
    suffixes = (".h5", ".hdf5", ".hdf")

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        self._h5py = require("h5py", extra="datasets")
        paths: list[str] = []
        with self._h5py.File(path) as file:
            file.visit(paths.append)
            self.names = [name for name in paths if isinstance(file[name], self._h5py.Dataset)]

    @classmethod
    def accepts(cls, path: Path) -> bool:
        return super().accepts(path) and path.name != MAIN_FILE and not D3rlpyTable.accepts(path)

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        # Compressed chunks are often tall and narrow. If they do not stay cached, each block inflates them again.
        with self._h5py.File(self.path, rdcc_nbytes=2 * BLOCK_BYTES, rdcc_w0=1) as file:
            yield from _array_blocks(self, {name: file[name] for name in names})


class D3rlpyTable(EpisodicTable):
    """What `ReplayBuffer.dump` writes: `actions_3` for episode 3, and `observations_3_1` for an entry of a tuple."""

    suffixes = Hdf5Table.suffixes
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    damage = (*Table.damage, KeyError)

    @classmethod
    def accepts(cls, path: Path) -> bool:
        if super().accepts(path):
            # The reader of flat arrays reports a damaged file.
            with contextlib.suppress(OSError), require("h5py", extra="datasets").File(path) as file:
                return "num_episodes" in file and "columns" in file
        return False

    def episodes(self) -> Iterator[dict[str, Tree]]:
        h5py = require("h5py", extra="datasets")
        with h5py.File(self.path) as file:
            read = WholeArrays(h5py, file, self)
            entries = list(itertools.takewhile(lambda i: f"observations_0_{i}" in file, itertools.count()))
            for number in range(int(read("num_episodes"))):
                name, rewards = f"observations_{number}", read(f"rewards_{number}")
                terminated = bool(read(f"terminated_{number}"))
                yield {
                    "observations": tuple(read(f"{name}_{i}") for i in entries) or read(name),
                    "actions": read(f"actions_{number}"),
                    "rewards": rewards,
                    "terminals": at_end(len(rewards), terminated),
                    "timeouts": at_end(len(rewards), not terminated),
                }


class NpzTable(Table):
    suffixes = (".npz",)
    damage = (*Table.damage, zipfile.BadZipFile)

    def __init__(self, config: DatasetConfig, path: Path) -> None:
        super().__init__(config, path)
        with zipfile.ZipFile(path) as archive:
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def blocks(self, names: Sequence[str], labels: Collection[str]) -> Iterator[Block]:
        with zipfile.ZipFile(self.path) as archive, contextlib.ExitStack() as stack:
            self.check_unpacked(sum(archive.getinfo(f"{name}.npy").file_size for name in names))
            arrays = {name: self._open(name, stack.enter_context(archive.open(f"{name}.npy"))) for name in names}
            yield from _array_blocks(self, arrays)

    def _open(self, name: str, stream: IO[bytes]) -> Any:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
        if dtype.hasobject:
            raise self.error(f"'{name}' holds pickled objects, which could run code. Save it as an array of numbers.")
        if by_column:
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
        return _RowStream(stream, shape, dtype)


class _RowStream:
    """An array's rows, inflated only as they are asked for. `np.load` would hold them all."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._stream, self.shape, self.dtype = stream, shape, dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shape[1:])
        return np.frombuffer(self._stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)
