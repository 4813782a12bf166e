"""Trees as plain data for a state dict, which has no tuples and only strings for keys."""

from typing import Any

from rltrain.trees import Tree


def to_plain(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {"items": [to_plain(pair) for pair in tree.items()]}
    return [to_plain(item) for item in tree] if isinstance(tree, tuple) else tree


def from_plain(plain: Any) -> Tree:
    if isinstance(plain, dict):
        return dict(map(from_plain, plain["items"]))
    return tuple(map(from_plain, plain)) if isinstance(plain, list) else plain
