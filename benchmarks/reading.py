"""Microseconds to read logged steps into episodes: `reading.py rltrain|d3rlpy`.

The peer reads CSV and Parquet with pandas, and Minari's format with Minari.
"""

import importlib
import json
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import minari
import numpy as np
import pyarrow.csv
import pyarrow.parquet
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

SIZES = {"small": (100, 100), "large": (1000, 500)}  # episodes, and steps in each
FORMATS = ("npz", "hdf5", "parquet", "csv", "minari")
WIDTHS = {"observations": 11, "actions": 3}


def write(stem: Path, episodes: int, length: int) -> None:
    rng, steps = np.random.default_rng(0), episodes * length
    arrays = {name: rng.random((steps, width), np.float32) for name, width in WIDTHS.items()}
    scalars = {"rewards": rng.random(steps, np.float32), "timeouts": np.zeros(steps, np.int8)}
    scalars["terminals"] = (np.arange(steps) % length == length - 1).astype(np.int8)
    np.savez(stem.with_suffix(".npz"), **arrays, **scalars)
    with h5py.File(stem.with_suffix(".hdf5"), "w") as file:
        file.update(arrays | scalars)
    entries = {f"{name}_{i}": column for name, values in arrays.items() for i, column in enumerate(values.T)}
    pyarrow.parquet.write_table(pyarrow.table(entries | scalars), stem.with_suffix(".parquet"))
    pyarrow.csv.write_csv(pyarrow.table(entries | scalars), stem.with_suffix(".csv"))
    stem.with_suffix(".minari").mkdir()
    storage = MinariStorage.new(stem.with_suffix(".minari") / "data", *(Box(0, 1, (n,)) for n in WIDTHS.values()))
    storage.update_metadata({"dataset_id": "bench-v0", "minari_version": "0.5.3"})
    ends = {"terminations": scalars["terminals"][:length] > 0, "truncations": np.zeros(length, bool)}
    buffer = EpisodeBuffer(
        observations=arrays["observations"][: length + 1],
        actions=arrays["actions"][:length],
        rewards=scalars["rewards"][:length],
        **ends,
    )
    storage.update_episodes([buffer] * episodes)


def by_peer(path: Path) -> object:
    import d3rlpy
    import pandas as pd

    if path.suffix == ".minari":
        return list(minari.MinariDataset(path / "data").iterate_episodes())
    if path.suffix in (".npz", ".hdf5"):
        with (np.load if path.suffix == ".npz" else h5py.File)(path) as file:
            columns = {name: file[name][:] for name in file}
    else:
        table = (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path)
        columns = {name: table.filter(like=name).to_numpy() for name in WIDTHS}
        columns |= {name: table[name].to_numpy() for name in ("rewards", "terminals", "timeouts")}
    return d3rlpy.dataset.MDPDataset(**columns)


def main(library: str) -> None:
    read: Callable[[Path], object] = (
        importlib.import_module("rltrain").read_dataset if library == "rltrain" else by_peer
    )
    with tempfile.TemporaryDirectory() as folder:
        for size, shape in SIZES.items():
            write(Path(folder, size), *shape)
        calls = {f"{kind}_{size}": partial(read, Path(folder, f"{size}.{kind}")) for kind in FORMATS for size in SIZES}
        print(json.dumps({name: min(timeit.repeat(call, number=1, repeat=3)) * 1e6 for name, call in calls.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
