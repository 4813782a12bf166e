"""Row data: every stored column of a step packed into one run of bytes, so that a random read touches one place."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from rltrain import Episodes, UserError, follows_observations
from rltrain.trees import Tree, branches, tree_map
from rltrain_plugins.buffers.kernels import kernel

from .intrinsics import copy_bytes
from .links import SLOT, SOURCE
from .memory import allocate, enlarged


@dataclass(frozen=True, slots=True)
class Field:
    """Where one leaf of a column lies in a row."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    width: int
    lag: int


REWARD = Field(0, (), np.dtype(np.float32), 4, lag=1)
"""The reward to learn from starts every row."""

_BYTE = np.dtype(np.uint8)


def lag_of(column: str) -> int:
    """1 for a column of steps, whose values lie in the row of the observation that follows them. Otherwise 0."""
    return int(not follows_observations(column))


def comes_unasked(column: str) -> bool:
    """Whether a column reaches every batch under its own name, without a view."""
    return column not in ("obs", "rewards", "shaped_rewards") and not column.startswith(("state.", "infos"))


class Rows:
    """The columns that a batch can show, in slots that a `Ring` hands out."""

    def __init__(self, columns: Mapping[str, Tree], viewed: Collection[str], directory: str | None) -> None:
        self.offered, self.width = list(columns), REWARD.width
        self.fields = {
            name: self._place(name, column) for name, column in columns.items() if name in viewed or comes_unasked(name)
        }
        self.data = allocate((1, self.width), np.uint8)
        self._directory = directory

    def _place(self, name: str, column: Tree) -> Tree:
        def place_leaf(leaf: np.ndarray) -> Field:
            if leaf.dtype.kind not in "biufc":
                hint = "View one numeric entry, as 'infos.<key>'." if name == "infos" else "Encode it as numbers."
                raise UserError(f"Column '{name}' has dtype {leaf.dtype}, which no tensor can hold. {hint}")
            width = leaf.itemsize * math.prod(leaf.shape[1:])
            self.width += width
            return Field(self.width - width, leaf.shape[1:], leaf.dtype.newbyteorder("="), width, lag_of(name))

        return tree_map(place_leaf, column)

    def columns(self) -> dict[str, Tree]:
        """Zero-row arrays from which the same layout follows."""
        return tree_map(lambda field: np.zeros((0, *field.shape), field.dtype), self.fields)

    def reserve(self, slots: int, used: int) -> None:
        if slots > len(self.data):
            self.data = enlarged(self.data, slots, used, self._directory)

    def checked(self, episodes: Episodes) -> list[tuple[Field, np.ndarray]]:
        """Each field with its values as contiguous bytes, or an error if the columns are not those stored."""
        columns, rows = episodes.columns, episodes.offsets.item(-1)
        sources: list[tuple[Field, np.ndarray]] = []
        _collect("rewards", REWARD, episodes.learning_rewards, rows, sources)
        for name, fields in self.fields.items():
            if name not in columns:
                raise UserError(f"The buffer stores a column '{name}', but these episodes have only {list(columns)}.")
            _collect(name, fields, columns[name], rows, sources)
        for name in columns:
            if name not in self.fields and comes_unasked(name):
                raise UserError(f"These episodes have a column '{name}', which those in the buffer lack.")
        return sources

    def read(self, field: Field, slots: np.ndarray) -> np.ndarray:
        return self.data[slots, field.offset : field.offset + field.width].view(field.dtype).reshape(-1, *field.shape)

    def write(self, sources: list[tuple[Field, np.ndarray]], moves: np.ndarray) -> None:
        for field, values in sources:
            _scatter(self.data, field.offset, field.width, values, moves, field.lag)


def _collect(name: str, field: Tree, values: Any, rows: int, sources: list[tuple[Field, np.ndarray]]) -> None:
    if isinstance(field, Field) and isinstance(values, np.ndarray):
        if values.shape != (shape := (rows, *field.shape)):
            raise UserError(f"Column '{name}' has shape {values.shape}, but the buffer needs {shape}.")
        if values.dtype != field.dtype:
            if not _converts(values.dtype, field.dtype):
                raise UserError(f"Column '{name}' has dtype {values.dtype}, but the buffer stores {field.dtype}.")
            values = values.astype(field.dtype)
        sources.append((field, values.ravel().view(_BYTE)))
    elif not isinstance(field, Field) and branches(values) == branches(field):
        for key in branches(field):
            _collect(f"{name}.{key}", field[key], values[key], rows, sources)
    else:
        raise UserError(f"Column '{name}' is {_describe(values)}, but the buffer stores {_describe(field)}.")


def _converts(given: np.dtype, stored: np.dtype) -> bool:
    """Floats may be rounded, but no integer may wrap around."""
    return np.can_cast(given, stored, "same_kind" if stored.kind == "f" else "safe")


def _describe(tree: Tree) -> str:
    name = "an array" if isinstance(tree, Field | np.ndarray) else f"a {type(tree).__name__}"
    return name if branches(tree) is None else f"{name} of {list(branches(tree))}"


_BYTES = types.Array(types.uint8, 1, "C", readonly=True)  # spelt out, so that read-only columns compile no second copy


@kernel((types.uint8[:, ::1], types.intp, types.intp, _BYTES, types.int64[:, ::1], types.intp))
def _scatter(data: np.ndarray, offset: int, width: int, values: np.ndarray, moves: np.ndarray, lag: int) -> None:
    """Write one field of the new rows. A slot can come up twice, and then the later row must win."""
    for i in range(len(moves)):
        # A chain's first row has no step, and gets bytes that no batch reads.
        source = max(0, moves[i, SOURCE] - lag)
        copy_bytes(data, moves[i, SLOT] * data.shape[1] + offset, values, source * width, width)
