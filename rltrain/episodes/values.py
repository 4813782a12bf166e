"""Single items (an observation, an action) and the columns they form: lists of items, or trees of arrays."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.trees import Tree, branches, tree_map

_IMMUTABLE = {type(None), *np.ScalarType} - {np.void, memoryview}


def snapshot(item: Any) -> Any:
    """A copy that an env cannot change by reusing its arrays."""
    if type(item) in _IMMUTABLE:
        return item
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return item.copy()
    if isinstance(item, dict):
        return {key: snapshot(value) for key, value in item.items()}
    if type(item) is tuple:
        return tuple(map(snapshot, item))
    try:
        return copy.deepcopy(item)
    except TypeError:  # a handle in an info dict, such as a file or a lock
        return item


def as_reward(reward: Any) -> float:
    try:
        return float(reward)
    except TypeError, ValueError:
        raise ValueError(f"A reward is one number, not {reward!r}.") from None


def check_shape(item: Any, space: spaces.Space | None, what: str) -> None:
    if space is not None and (problem := _misfit(item, space, what)):
        raise ValueError(f"{problem}, which does not fit {space}.")


def _misfit(item: Any, space: spaces.Space, path: str) -> str | None:
    if isinstance(space, spaces.Dict):
        if not isinstance(item, Mapping) or item.keys() != space.spaces.keys():
            return f"{path} is not a dict with the keys {list(space.spaces)}"
        parts: Any = space.spaces.items()
    elif isinstance(space, spaces.Tuple):
        if not isinstance(item, tuple | list) or len(item) != len(space.spaces):
            return f"{path} is not a tuple of {len(space.spaces)}"
        parts = enumerate(space.spaces)
    else:
        return None if space.shape in (None, np.shape(item)) else f"{path} has shape {np.shape(item)}"
    return next(filter(None, (_misfit(item[key], part, f"{path}[{key!r}]") for key, part in parts)), None)


def example_of(space: spaces.Space | None) -> Tree:
    """An item with the space's shape and dtype, or None where it has none."""
    if isinstance(space, spaces.Dict):
        return {key: example_of(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(example_of, space.spaces))
    return None if space is None or space.shape is None else np.zeros(space.shape, space.dtype)[()]


def filled_like(example: Tree, fill: Any) -> Tree:
    """`fill` in the shape of `example`, and in its dtype unless that would change the value."""

    def filled_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic | list):
            return fill
        leaf, value = np.asarray(leaf), np.asarray(fill)
        with np.errstate(invalid="ignore"):
            fits = value.dtype.kind in "biuf" and (leaf.dtype.kind == "f" or (value.astype(leaf.dtype) == value).all())
        return np.full(leaf.shape, value, leaf.dtype if fits else value.dtype)[()]

    return fill if isinstance(fill, dict | tuple) else tree_map(filled_leaf, example)


def same(one: Tree, other: Tree) -> bool:
    """Equal in structure and value, with NaN equal to NaN."""
    keys = branches(one)
    if keys != branches(other):
        return False
    if keys is not None:
        return all(same(one[key], other[key]) for key in keys)
    one, other = np.asarray(one), np.asarray(other)
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def stack(items: Sequence[Any], column: str) -> Tree:
    """A non-empty list of items as a tree of arrays."""
    keys = branches(items[0])
    if keys is None:
        try:
            array = np.array(items)
        except ValueError:
            raise ValueError(f"The items of '{column}' differ in shape, so they form no array.") from None
        return array.astype(object) if array.dtype.kind in "SU" else array
    if any(branches(item) != keys for item in items):
        raise ValueError(f"The items of '{column}' differ in their keys or lengths, so they form no arrays.")
    parts = {key: stack([item[key] for item in items], column) for key in keys}
    return parts if isinstance(items[0], dict) else tuple(parts.values())


def at(column: Tree, rows: int | slice) -> Any:
    """One item of a column, or a run of them in the column's own form."""
    return tree_map(lambda leaf: leaf[rows], column) if isinstance(column, dict | tuple) else column[rows]


def object_array(items: Sequence[Any]) -> np.ndarray:
    """One entry per item, even where the items are tuples."""
    return np.fromiter(items, object, len(items))
