"""Views: what a part needs from the steps around the current one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.errors import UserError
from rltrain.trees import Tree, tree_map

ABSENT = -1
"""The row number of a position outside the episode."""

PRESENT = "present"
"""A column that is never stored: true wherever the episode has an observation."""

Gather = tuple[Tree, np.ndarray | None]
"""A column and the rows to take from it; or values that are ready, with `None`."""


def follows_observations(column: str) -> bool:
    """Whether a column has a value at each of a chunk's n + 1 observations, rather than at its n steps."""
    return column in ("obs", "infos", "env_t", PRESENT) or column.startswith("infos.")


@dataclass(frozen=True, init=False)
class View:
    """At step t, `column[t + shift]`, with zeros outside the episode.

    An int shift adds no axis. A list, or an inclusive range such as `"-3:0"`, adds one after the batch axis.
    The column `infos.<key>` is one numeric entry of the info dicts, of the given `shape`, and zero where it is missing.
    """

    column: str
    shifts: tuple[int, ...]
    stacked: bool
    shape: tuple[int, ...]

    def __init__(self, column: str, shift: int | str | Sequence[int] = 0, *, shape: Sequence[int] = ()) -> None:
        object.__setattr__(self, "column", "obs" if column == "observations" else column)
        object.__setattr__(self, "shifts", _parse_shifts(shift))
        object.__setattr__(self, "stacked", not isinstance(shift, int))
        object.__setattr__(self, "shape", tuple(shape))

    @property
    def lookback(self) -> int:
        return max(0, -min(self.shifts))

    @property
    def known_when_acting(self) -> bool:
        return max(self.shifts) <= (0 if follows_observations(self.column) else -1)


def _parse_shifts(shift: int | str | Sequence[int]) -> tuple[int, ...]:
    if isinstance(shift, int):
        return (shift,)
    try:
        if isinstance(shift, str):
            first, last = shift.split(":")
            shift = range(int(first), int(last) + 1)
        first_shift, *rest = map(int, shift)
    except ValueError:
        raise UserError(f"A view's shift is an int, a list or a rising range such as '-3:0', not {shift!r}.") from None
    return (first_shift, *rest)


def take(column: Tree, rows: np.ndarray) -> Tree:
    """`column[rows]` as new arrays, with zeros (`{}` for infos) where a row is `ABSENT`."""
    absent = rows == ABSENT
    any_absent = np.count_nonzero(absent)

    def take_leaf(leaf: Any) -> Any:
        values = leaf.take(rows, axis=0) if isinstance(leaf, np.ndarray) else leaf[rows]
        if any_absent:
            values[absent] = [{} for _ in range(absent.sum())] if leaf.dtype == object else 0
        return values

    return tree_map(take_leaf, column)
