"""Gathers fixed-shape batches of tensors from `Episodes`."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from rltrain.episodes.columnar import Episodes
from rltrain.protocols import Batch
from rltrain.trees import Tree, leaves, tree_map
from rltrain.views import ABSENT, PRESENT, View, follows_observations, take

Gather = tuple[Tree, np.ndarray | None]
"""A column and the rows to take from it, [batches, ...]; or values that are ready, with `None`."""


def view_gather(episodes: Episodes, view: View, rows: np.ndarray) -> Gather:
    if view != View("obs"):
        rows = episodes.shifted(rows, view.shifts, with_last=follows_observations(view.column))
        rows = rows if view.stacked else rows[..., 0]
    return (rows != ABSENT, None) if view.column == PRESENT else (episodes.columns[view.column], rows)


def minibatches(gathers: Mapping[str, Gather], count: int) -> Iterator[Batch]:
    """Small batches are gathered many at a time, and large ones (stacked frames) only when they are needed."""
    batch_bytes = sum(
        rows[0].size * leaf.itemsize * math.prod(leaf.shape[1:])
        for column, rows in gathers.values()
        if rows is not None
        for leaf in leaves(column)
    )
    group = max(1, 2**20 // batch_bytes)
    for start in range(0, count, group):
        part = slice(start, start + group)
        block = {name: col[part] if rows is None else take(col, rows[part]) for name, (col, rows) in gathers.items()}
        split = tree_map(lambda values: iter(torch.from_numpy(values).unbind()), block)
        for _ in range(min(group, count - start)):
            yield tree_map(next, split)
