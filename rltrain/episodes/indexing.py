"""The index rules of getters and slices. A position counts from step 0, so the lookback has negative ones."""

import operator
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

type Indices = int | np.integer | slice | Sequence[int] | np.ndarray | None
type Positions = int | Sequence[int]


class IndexOptions(TypedDict, total=False):
    neg_index_as_lookback: bool
    """Count negative indices back from step 0, not from the end."""
    fill: Any
    """The value of positions outside the data."""


def resolve(indices: Indices, stored: range, *, neg_index_as_lookback: bool, filled: bool) -> Positions:
    """The positions that `indices` name. Unless `filled`, they all lie in `stored`."""
    lookback, length = -stored.start, stored.stop
    if indices is None:
        return range(length)
    end = 0 if neg_index_as_lookback else length

    def position(index: Any) -> int:
        index = _as_int(index)
        return index + end if index < 0 else index

    def checked(index: Any) -> int:
        found = position(index)
        if not filled and found not in stored:
            raise IndexError(
                f"Index {index} is out of range: there are {length} items, and {lookback} of lookback before them. "
                "Pass fill=... to read outside the data."
            )
        return found

    if isinstance(indices, slice):
        stride = 1 if indices.step is None else _as_int(indices.step)
        if stride < 1:
            raise ValueError(f"A getter's slice runs forwards, so its stride cannot be {stride}.")
        start = 0 if indices.start is None else position(indices.start)
        stop = length if indices.stop is None else position(indices.stop)
        if filled:
            return range(start, stop, stride)
        return range(start + len(range(start, -lookback, stride)) * stride, min(stop, length), stride)
    if isinstance(indices, Sequence) or (isinstance(indices, np.ndarray) and indices.ndim):
        return [checked(index) for index in indices]
    return checked(indices)


def _as_int(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise ValueError(f"Indices are an int, a list of ints, a slice or None, not {index!r}.") from None


def slice_bounds(steps: slice, length: int) -> tuple[int, int]:
    """Where an episode slice starts and stops: clamped as for a list, and empty at its start if reversed."""
    if not isinstance(steps, slice):
        raise ValueError(f"An episode takes a slice such as [2:5], not {steps!r}. Its getters read single steps.")
    if steps.step not in (None, 1):
        raise ValueError(f"An episode slice holds consecutive steps, so its stride cannot be {steps.step}.")
    start, stop, _ = steps.indices(length)
    return start, max(start, stop)


def checked_lookback(lookback: Any) -> int:
    if not isinstance(lookback, int | np.integer) or lookback < 0:
        raise ValueError(f"len_lookback_buffer is a number of steps, 0 or more, not {lookback!r}.")
    return int(lookback)
