"""Gymnasium spaces as trees of arrays."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from torch import Tensor, nn

from rltrain.errors import UserError
from rltrain.trees import Tree, leaves, leaves_like, tree_map

__all__ = [
    "ACHIEVED",
    "CENTRAL",
    "DESIRED",
    "MASK",
    "Flatten",
    "Spaces",
    "action_kind",
    "categories",
    "flat_mask",
    "has_channels_last",
    "has_image",
    "holds_bytes",
    "is_image",
    "map_space",
    "space_tree",
    "space_with_entry",
    "split_mask",
    "with_entry",
    "with_mask",
    "without_central",
    "write_observation",
    "zeros",
]

MASK = "action_mask"
"""The entry of an observation or an info that says which choices are legal."""
CENTRAL = "central_state"
"""An entry of an observation that only critics see."""
ACHIEVED = "achieved_goal"
"""The entry of a goal env's observation that says where it is, in Gymnasium's convention."""
DESIRED = "desired_goal"
"""The entry that says where it should be."""


@dataclass(frozen=True)
class Spaces:
    """What one agent sees and does."""

    observation: Space
    action: Space
    mask_from_info: bool = False
    """The env gives its action mask in the info, and `observation` is the env's own with the mask beside it."""

    def __post_init__(self) -> None:
        space_tree(self.observation, "observation")
        space_tree(self.action, "action")

    def __str__(self) -> str:
        return f"observations {self.observation} and actions {self.action}"

    def fits(self, other: Spaces) -> bool:
        """Whether one policy can act in both. Observation bounds may differ, since nothing depends on them."""
        shapes = [tree_map(_layout, space_tree(spaces.observation)) for spaces in (self, other)]
        return shapes[0] == shapes[1] and self.action == other.action


def _layout(space: Space) -> object:
    return list(space.shape) if isinstance(space, Box) else space


def space_tree(space: Space, role: str = "") -> Tree:
    """The space with its Dict and Tuple spaces as plain dicts and tuples."""
    if isinstance(space, Dict) and space.spaces:
        return {key: space_tree(item, role) for key, item in space.spaces.items()}
    if isinstance(space, Tuple) and space.spaces:
        return tuple(space_tree(item, role) for item in space.spaces)
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return space
    raise UserError(
        f"The {role} space holds {space}, which is not supported. Wrap the env (env.wrappers) so that it gives a Box, "
        "Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them."
    )


def map_space(function: Callable[[Any], Space], space: Space) -> Space:
    """The same nesting of Dict and Tuple spaces, with `function` applied to each space inside."""
    if isinstance(space, Dict):
        return Dict([(key, map_space(function, item)) for key, item in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([map_space(function, item) for item in space.spaces])
    return function(space)


def zeros(space: Space, *batch: int) -> Tree:
    """Arrays of zeros in the space's shapes and dtypes, after the given batch axes."""
    return tree_map(lambda leaf: np.zeros((*batch, *leaf.shape), leaf.dtype), space_tree(space))


def categories(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[np.ndarray, np.ndarray]:
    """The number of choices and the first choice, for each entry of a discrete space."""
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape, np.int64)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.asarray(counts, np.int64), np.asarray(space.start, np.int64)


def action_kind(space: Space) -> str:
    """`Discrete`, `bounded Box`, `unbounded Box`, `MultiDiscrete`, `MultiBinary`, `Dict` or `Tuple`."""
    if isinstance(space, Box):
        return "bounded Box" if space.is_bounded() else "unbounded Box"
    return next(
        kind.__name__ for kind in (Discrete, MultiDiscrete, MultiBinary, Dict, Tuple) if isinstance(space, kind)
    )


def is_image(space: Space) -> bool:
    """Whether a space is a grid of 5x5 or more. A float matrix under 32x32 is more likely a stack of vectors."""
    if not isinstance(space, Box) or len(space.shape) < 2:
        return False
    smallest = 32 if len(space.shape) == 2 and space.dtype != np.uint8 else 5
    return min(space.shape[-3:-1] if has_channels_last(space) else space.shape[-2:]) >= smallest


def holds_bytes(space: Space) -> bool:
    """Whether its values run from 0 to 255, which models scale to [0, 1]."""
    return isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255


def has_image(space: Space) -> bool:
    """Whether any part of the space is an image."""
    return any(map(is_image, leaves(space_tree(space))))


def has_channels_last(space: Box) -> bool:
    """Whether an image's last axis holds its channels."""
    return len(space.shape) >= 3 and space.shape[-1] < min(space.shape[-3:-1])


def split_mask(observation: Tree) -> tuple[Tree, Tree | None]:
    """An observation, or a Dict space's mapping, without its action mask; and that mask."""
    if not isinstance(observation, dict) or MASK not in observation or len(observation) == 1:
        return observation, None
    rest = {key: item for key, item in observation.items() if key != MASK}
    return rest if len(rest) > 1 else next(iter(rest.values())), observation[MASK]


def flat_mask(mask: Any) -> np.ndarray:
    """Gymnasium gives the mask of a MultiDiscrete or nested space as a tree of arrays."""
    return np.concatenate([np.ravel(part) for part in leaves(mask)])


def with_mask(observation: Tree, info: Mapping[str, Any] | None) -> dict[str, Tree]:
    """The observation of an env that gives its action mask in the info."""
    if info is None or MASK not in info:
        raise UserError(
            f"This env gives its action mask in the info, but here info['{MASK}'] is missing. Pass the info too."
        )
    return with_entry(observation, MASK, flat_mask(info[MASK]))


def with_entry(observation: Tree, key: str, value: Any) -> dict[str, Tree]:
    """The observation with one more entry. One that is no dict goes under the key `observation`."""
    return {**observation, key: value} if isinstance(observation, dict) else {"observation": observation, key: value}


def space_with_entry(space: Space, key: str, entry: Space) -> Dict:
    """The space of what `with_entry` returns."""
    return Dict(list(with_entry(dict(space.spaces) if isinstance(space, Dict) else space, key, entry).items()))


def without_central(space: Space) -> Space:
    """The space without the entries that only critics see."""
    if not isinstance(space, Dict):
        return space
    return Dict([(key, without_central(item)) for key, item in space.spaces.items() if key != CENTRAL])


def write_observation(target: Tree, index: Any, value: Tree, space: Space, batch: tuple[int, ...] = ()) -> None:
    """Copy `value` to `target[index]`, refusing what NumPy would silently broadcast, round or wrap around."""
    try:
        _write(target, index, value, batch, "obs")
    except UserError:
        raise
    except KeyError, IndexError, TypeError, ValueError:
        got = tree_map(lambda leaf: f"{type(leaf).__name__} of shape {np.asarray(leaf, object).shape}", value)
        raise UserError(f"The observation ({got}) does not fit the observation space {space}.") from None


def _write(target: Tree, index: Any, value: Tree, batch: tuple[int, ...], name: Any) -> None:
    if type(target) is np.ndarray:
        value = np.asarray(value)
        if value.shape != batch + target.shape[1:]:
            raise ValueError
        if value.dtype is not target.dtype:
            _check_conversion(value, target.dtype, name)
        target[index] = value
    elif len(value) < len(target) or (type(target) is tuple and len(value) > len(target)):
        raise ValueError
    else:
        for key in target if isinstance(target, dict) else range(len(target)):
            _write(target[key], index, value[key], batch, (name, key))


def _check_conversion(value: np.ndarray, dtype: np.dtype, name: Any) -> None:
    if value.dtype.kind not in "biuf":
        raise ValueError
    if dtype.kind != "f" and not np.can_cast(value.dtype, dtype):
        with np.errstate(invalid="ignore"):
            changed = value.astype(dtype) != value
        if changed.any():
            first, *keys = leaves(name)
            at = tuple(np.argwhere(changed)[0].tolist())
            raise UserError(
                f"{first}{''.join(f'[{key!r}]' for key in (*keys, *at))} is {value[at]}, which does not fit the "
                f"observation space's {dtype}. Widen that dtype, or convert the value in the env."
            )


def check_choices(space: Space, values: Tree, rows: np.ndarray) -> None:
    """A choice outside its space would reach the model as no choice at all."""

    def check(leaf: Space, column: np.ndarray) -> None:
        if isinstance(leaf, Discrete | MultiDiscrete):
            (counts, starts), column = categories(leaf), column[rows]
            if (outside := (column < starts) | (column >= starts + counts)).any():
                raise UserError(
                    f"An observation holds {column[outside][0]}, which is outside {leaf}. Widen that space."
                )

    tree_map(check, space_tree(space), values)


class Flatten(nn.Module):
    """A batch of a space's values as float32 vectors: choices one-hot, and bytes (0 to 255) scaled to [0, 1]."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.structure = space_tree(space)
        self.parts = nn.ModuleList(_FlattenLeaf(leaf) for leaf in leaves(self.structure))
        self.width = sum(part.width for part in self.parts if isinstance(part, _FlattenLeaf))

    def forward(self, values: Tree) -> Tensor:
        in_order = leaves_like(self.structure, values)
        vectors = [part.forward(value) for part, value in zip(self.parts, in_order, strict=True)]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors, dim=1)


class _FlattenLeaf(nn.Module):
    entries: Tensor
    choices: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.one_hot = isinstance(space, Discrete | MultiDiscrete)
        self.bytes = holds_bytes(space)
        self.size = self.width = math.prod(space.shape)
        if self.one_hot:
            counts, starts = (array.ravel() for array in categories(space))
            choices = np.concatenate([start + np.arange(count) for count, start in zip(counts, starts, strict=True)])
            self.register_buffer("entries", torch.tensor(np.repeat(np.arange(self.size), counts)), persistent=False)
            self.register_buffer("choices", torch.tensor(choices), persistent=False)
            self.width = len(choices)

    def forward(self, value: Tensor) -> Tensor:
        value = value if value.ndim == 2 else value.reshape(-1, self.size)
        if self.one_hot:
            value = (value if self.size == 1 else value[:, self.entries]).long() == self.choices
        return value / 255 if self.bytes else value.float()


def space_to_state(space: Space) -> dict[str, Any]:
    """A space as plain values, for saving."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, space_to_state(item)] for key, item in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_state(item) for item in space.spaces]}
    if isinstance(space, Box):
        low, high = (b.flat[0].item() if np.unique(b).size == 1 else b.tolist() for b in (space.low, space.high))
        return {"type": "Box", "low": low, "high": high, "shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    assert isinstance(space, Discrete | MultiDiscrete)
    counts, starts = categories(space)
    return {"type": action_kind(space), "n": counts.tolist(), "start": starts.tolist(), "dtype": str(space.dtype)}


def space_from_state(state: dict[str, Any]) -> Space:
    match state["type"]:
        case "Dict":
            return Dict([(key, space_from_state(item)) for key, item in state["spaces"]])
        case "Tuple":
            return Tuple([space_from_state(item) for item in state["spaces"]])
        case "Box":
            low, high = (np.full(state["shape"], state[bound], state["dtype"]) for bound in ("low", "high"))
            return Box(low, high, dtype=state["dtype"])
        case "MultiBinary":
            return MultiBinary(state["n"])
        case "Discrete":
            return Discrete(state["n"], start=state["start"], dtype=state["dtype"])
    return MultiDiscrete(state["n"], start=state["start"], dtype=state["dtype"])
