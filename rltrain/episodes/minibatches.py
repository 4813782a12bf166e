"""Gathers fixed-shape batches of tensors from `Episodes`."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from rltrain.episodes.buffer import Batch
from rltrain.episodes.views import Gather, take
from rltrain.trees import leaves, tree_map


def minibatches(gathers: Mapping[str, Gather], count: int) -> Iterator[Batch]:
    """Rows are [count, ...]. Small batches are gathered many at a time, and large ones only when they are needed."""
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
        split = tree_map(
            lambda values: iter((torch.from_numpy(values) if isinstance(values, np.ndarray) else values).unbind()),
            block,
        )
        for _ in range(min(group, count - start)):
            yield tree_map(next, split)
