"""Trees of arrays: dicts and tuples that mirror a Dict or Tuple space.

These run several times per env step, where torch's general pytree functions would cost more than the work itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

__all__ = [
    "Tree",
    "all_finite",
    "as_arrays",
    "assign",
    "blank_rows",
    "branches",
    "flattened",
    "leaves",
    "leaves_like",
    "tree_map",
]

type Tree = Any
"""An array or a tensor, or dicts and tuples of them to any depth."""
_NODES = (dict, tuple)


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` leaf by leaf. `tree` gives the structure; the others are looked up by its keys."""
    if isinstance(tree, dict):
        if not others:
            return {key: tree_map(function, x) if isinstance(x, _NODES) else function(x) for key, x in tree.items()}
        return {key: tree_map(function, item, *[other[key] for other in others]) for key, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, item, *[other[i] for other in others]) for i, item in enumerate(tree))
    return function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    """What the tree's dicts and tuples hold, in order."""
    if not isinstance(tree, _NODES):
        return [tree]
    found: list[Any] = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _NODES):
            found += leaves(item)
        else:
            found.append(item)
    return found


def leaves_like(structure: Tree, values: Tree) -> list[Any]:
    """The leaves of `values` in the order of `structure`, whatever the order of its own keys."""
    return leaves(tree_map(lambda _, value: value, structure, values))


def branches(tree: Tree) -> Any:
    """What two trees must share to be walked together: a dict's keys, a tuple's indices, None for a leaf."""
    return tree.keys() if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, tuple) else None


def blank_rows(column: Tree, *batch: int) -> Tree:
    """Zeros like a column, with these axes in place of its first."""

    def blank(leaf: Any) -> Any:
        shape = (*batch, *leaf.shape[1:])
        return np.zeros(shape, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.new_zeros(shape)

    return tree_map(blank, column)


def as_arrays(values: Tree) -> Tree:
    """Tensors come to the host, and arrays stay as they are."""
    return tree_map(lambda leaf: leaf if isinstance(leaf, np.ndarray) else leaf.numpy(force=True), values)


def all_finite(values: Tree) -> bool:
    """Whether no array of the tree holds a NaN or an infinity."""
    if type(values) is np.ndarray:
        return values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size
    return all(map(all_finite, leaves(values)))


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def assign(target: Tree, index: Any, source: Tree) -> None:
    """`target[index] = source`, leaf by leaf."""
    if isinstance(target, dict):
        for key, item in target.items():
            assign(item, index, source[key])
    elif isinstance(target, tuple):
        for item, value in zip(target, source, strict=True):
            assign(item, index, value)
    else:
        target[index] = source
