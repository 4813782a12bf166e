"""Episodes as a CSV file, with a row for each step, under the names that `dataset.path` reads."""

import csv
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.datasets.summary import Summary
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.trees import Tree, tree_map


def write_csv(path: Path, episodes: Iterable[Episodes]) -> Summary:
    """Each of `episodes` holds one whole episode."""
    summary = Summary()
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, episode in enumerate(episodes):
            summary.add(episode)
            before, is_last = tree_map(lambda leaf: leaf[:-1], episode.columns), np.arange(episode.steps)[::-1] == 0
            columns = _columns("obs", before["obs"]) | _columns("action", before["actions"])
            columns |= _columns("reward", before["rewards"])
            columns |= _columns("next_obs", tree_map(lambda leaf: leaf[1:], episode.columns["obs"]))
            columns |= _columns("terminated", is_last & episode.terminated)
            columns |= _columns("truncated", is_last & episode.truncated)
            if not number:
                writer.writerow(["episode", *columns])
            writer.writerows(zip(itertools.repeat(number), *columns.values()))
    return summary


def _columns(name: str, values: Tree) -> dict[str, Any]:
    """A vector has numbered columns. An entry of a Dict has one, of printed lists, so that its shape is kept."""
    if isinstance(values, tuple):
        raise UserError("A CSV file cannot hold a Tuple space. Give --output a folder, for Minari's format.")
    if isinstance(values, dict):
        return {key: cells for entry in values for key, cells in _columns(f"{name}/{entry}", values[entry]).items()}
    if values.ndim == 2 and "/" not in name:
        return {f"{name}_{i}": column for i, column in enumerate(values.T)}
    return {name: values.tolist() if values.ndim > 1 else values}
