"""Refuses values that cannot be learned from, by file and row."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rltrain.datasets.columns import FLAGS, VECTORS, Layout
from rltrain.datasets.files import abridged
from rltrain.datasets.table import Block, Table
from rltrain.spaces import MASK, Spaces, categories, space_tree
from rltrain.trees import Tree, leaves, tree_map

_LARGEST = float(np.finfo(np.float32).max)
_ROUNDING = 1e-3  # of a bound's size: a log with few digits may hold 3.142 where the bound is pi


def shapes(tree: Tree) -> Tree:
    """The shape of one row."""
    return tree_map(lambda leaf: list(leaf.shape[1:]), tree)


def checked_rows(table: Table, layout: Layout, block: Block, spaces: Spaces | None) -> dict[str, Tree]:
    """The block's values by role. Given spaces, they come in those spaces' shapes and dtypes."""
    checker = _Checker(table, layout, block.places)
    rows = layout.gather(block)
    for name in layout.names:
        for leaf in leaves(block.columns[name]):
            checker.check_numbers(name, leaf)
    for role in layout.roles.keys() - VECTORS:
        rows[role] = checker.scalars(role, rows[role])
    if "next_obs" in rows and shapes(rows["next_obs"]) != shapes(rows["obs"]):
        raise table.error(
            f"the observations have shape {shapes(rows['obs'])}, but the next ones {shapes(rows['next_obs'])}. "
            "Name matching columns in dataset.columns.obs and dataset.columns.next_obs.",
            block.places[0],
        )
    for role in VECTORS if spaces else ():
        if spaces and role in rows:
            space = spaces.action if role == "actions" else spaces.observation
            rows[role] = checker.fitted(role, space_tree(space), rows[role])
    return rows


class _Checker:
    def __init__(self, table: Table, layout: Layout, places: np.ndarray) -> None:
        self._table, self._layout, self._places = table, layout, places

    def _refuse(self, bad: np.ndarray, values: np.ndarray, subject: str, problem: str) -> None:
        if bad.any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            raise self._table.error(f"{subject} holds {values[at]}, {problem}", self._places[at[0]])

    def _columns(self, role: str) -> str:
        return f"'{abridged(self._layout.roles[role], 8)}'"

    def check_numbers(self, name: str, values: np.ndarray) -> None:
        if name in self._layout.labels and values.dtype.kind != "f":
            return
        if values.dtype.kind not in "biuf" or not values.size:
            raise self._table.error(f"'{name}' holds {values[0]!r}, where numbers belong.", self._places[0])
        if values.dtype.kind == "f" and not -_LARGEST <= float(values.min()) <= float(values.max()) <= _LARGEST:
            bad = ~(np.abs(values, dtype=np.float64) <= _LARGEST)
            self._refuse(bad, values, f"'{name}'", "which is not a finite number. Correct it, or remove that episode.")

    def scalars(self, role: str, values: Tree) -> np.ndarray:
        if not isinstance(values, np.ndarray) or values.size != len(self._places):
            problem = f"{self._columns(role)} must hold one value for each step, not {shapes(values)}."
            raise self._table.error(problem, self._places[0])
        values = values.ravel()
        if role in FLAGS:
            self._refuse((values != 0) & (values != 1), values, self._columns(role), "but a flag is 0 or 1.")
            return values.astype(bool)
        if role == "step":
            problem = "which is no step number. To take the rows in the file's order, pass dataset.columns.step=null."
            self._refuse(values != np.rint(values), values, self._columns(role), problem)
            return values.astype(np.int64)
        return values.astype(np.float64) if role == "rewards" and values.dtype.kind != "f" else values

    def fitted(self, role: str, space: Tree, values: Tree) -> Tree:
        if isinstance(space, dict) and isinstance(values, dict) and space.keys() <= values.keys():
            return {key: self.fitted(role, part, values[key]) for key, part in space.items()}
        if isinstance(space, tuple) and isinstance(values, tuple) and len(space) == len(values):
            return tuple(self.fitted(role, *pair) for pair in zip(space, values, strict=True))
        if isinstance(values, np.ndarray) and not isinstance(space, dict | tuple):
            shape, wanted = values.shape[1:], space.shape
            flat = len(shape) <= 1 and math.prod(shape) == math.prod(wanted)
            if flat or [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
                return self._in_range(role, space, values.reshape(-1, *wanted)).astype(space.dtype, copy=False)
        maskless = isinstance(space, dict) and MASK in space
        raise self._table.error(
            f"{self._columns(role)} has shape {shapes(values)}, which does not fit the space {space}. "
            + ("If the data has no action masks, pass env.info_mask=false." if maskless else "Check env.id."),
            self._places[0],
        )

    def _in_range(self, role: str, space: Any, values: np.ndarray) -> np.ndarray:
        subject, outside = self._columns(role), f"which is outside the space {space}."
        if np.dtype(space.dtype).kind != "f":
            if isinstance(space, Box):
                low, high = space.low, space.high
            else:
                counts, low = categories(space)
                high = low + counts - 1
            bad = (values < low) | (values > high)
            if values.dtype.kind == "f":
                bad |= values != np.rint(values)
            self._refuse(bad, values, subject, f"{outside} Check env.id.")
            return values
        if self._table.config.check_bounds and (space.bounded_below | space.bounded_above).any():
            low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
            bad = (values < low - _ROUNDING * np.abs(low)) | (values > high + _ROUNDING * np.abs(high))
            remedy = "clip such actions" if role == "actions" else "accept such observations"
            self._refuse(bad, values, subject, f"{outside} Check env.id, or {remedy} with dataset.check_bounds=false.")
        return values
