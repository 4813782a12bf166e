"""What a batch holds: a `BatchSpec` turned, once, into the list of reads that the gather kernel carries out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from rltrain import PRESENT, Batch, BatchSpec, UserError, View
from rltrain.errors import unknown
from rltrain.trees import Tree, tree_map

from .gather import NOT_STORED, gather
from .rows import Field, Rows, comes_unasked, lag_of

_PRESENT = Field(NOT_STORED, (), np.dtype(bool), 1, lag=0)
_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class _Output:
    """One tensor's part of the block of memory that a batch is gathered into."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def reach(spec: BatchSpec, n_step: int) -> tuple[int, int]:
    """How many rows before and after a step's own row its batch entry reads, at most."""
    views = [*spec.views.values(), *spec.start_views.values()]
    earliest = max((view.lookback for view in views), default=0)
    latest = max([0, *(max(view.shifts) + lag_of(view.column) for view in views)])
    return spec.burn_in + earliest + 1, (spec.seq_len or 1) + n_step + latest - 2


class BatchMaker:
    """Positions count from the sampled step. Its own row holds the observation at position 1."""

    def __init__(self, rows: Rows, spec: BatchSpec, n_step: int) -> None:
        self.rows, self._spec, self._n_step = rows, spec, n_step
        self._behind, self._ahead = reach(spec, n_step)
        self._outputs: dict[str, Tree] = {}
        self._taken_names = {"rewards", "discounts", "weights", "index"}
        self._planned: list[tuple[int, ...]] = []
        self._bytes = 0

        if spec.seq_len is None:
            steps = None
            for name, view in spec.views.items():
                self._plan(name, view, 0)
                self._plan(f"next_{name}", view, 0, at_next=True)
        else:
            steps = range(spec.seq_len)
            window = range(-spec.burn_in, spec.seq_len + n_step)
            self._taken_names |= {"mask", "seq_lens", "next_position"}
            self._plan("started", View(PRESENT), [min(position, 0) for position in window])
            for name, view in spec.views.items():
                self._plan(name, view, window)
            for name, view in spec.start_views.items():
                self._plan(name, view, window[0])
        for name in filter(comes_unasked, rows.fields):
            if name == "actions" or name not in spec.views:
                self._plan(name, View(name), steps or 0)
        self._reads = np.array(self._planned, np.int64).reshape(-1, 8)

    def _plan(self, name: str, view: View, positions: int | Iterable[int], *, at_next: bool = False) -> None:
        """Add the output `name`: a view at one position, or along an axis of them."""
        if name in self._taken_names:
            raise UserError(f"A batch would have two entries named '{name}'. Rename the view or the column.")
        if view.column != PRESENT and view.column not in self.rows.fields:
            raise unknown("column", view.column, self.rows.offered, hint=f"The view '{name}' needs it.")
        anchors = [positions] if isinstance(positions, int) else list(positions)
        axes = (len(anchors),) * (not isinstance(positions, int)) + (len(view.shifts),) * view.stacked
        lag = lag_of(view.column)
        cells = [(anchor, anchor + shift) for anchor in anchors for shift in view.shifts]

        def plan_leaf(field: Field) -> _Output:
            start, stride, origin = self._bytes, len(cells) * field.width, self._behind - 1
            for i, (anchor, source) in enumerate(cells):
                first, last = min(anchor, source), max(anchor, source + lag)
                places = origin + first, origin + last, origin + source + lag
                self._planned.append((field.offset, field.width, *places, at_next, start + i * field.width, stride))
            self._bytes += -(-stride * self._spec.batch_size // _ALIGNMENT) * _ALIGNMENT
            return _Output(start, axes + field.shape, field.dtype)

        self._taken_names.add(name)
        self._outputs[name] = tree_map(plan_leaf, _PRESENT if view.column == PRESENT else self.rows.fields[view.column])

    def make(self, links: np.ndarray, table: np.ndarray, picks: np.ndarray) -> Batch:
        """The batch for at most `batch_size` steps, but for `weights` and `index`."""
        spec, size = self._spec, len(picks)
        shape: tuple[int, ...] = (size,) if spec.seq_len is None else (size, spec.seq_len)
        block = np.empty(self._bytes, np.uint8)
        rewards, discounts, taken = np.empty(shape, np.float32), np.empty(shape, np.float32), np.empty(shape, np.int64)
        outputs = block, rewards.ravel(), discounts.ravel(), taken.ravel()
        settings = self._behind, self._ahead, self._n_step, float(spec.gamma)
        gather(self.rows.data, links, table, picks, self._reads, *outputs, *settings)

        def tensor(output: _Output) -> torch.Tensor:
            return torch.from_numpy(np.ndarray((size, *output.shape), output.dtype, block, output.offset))

        batch = tree_map(tensor, self._outputs)
        if spec.seq_len is not None:
            mask = taken > 0
            batch["mask"] = torch.from_numpy(mask.astype(np.float32))
            batch["seq_lens"] = torch.from_numpy(mask.sum(axis=1))
            batch["next_position"] = torch.from_numpy(taken + np.arange(spec.burn_in, spec.burn_in + spec.seq_len))
        batch["rewards"], batch["discounts"] = torch.from_numpy(rewards), torch.from_numpy(discounts)
        return batch
