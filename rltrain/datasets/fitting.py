"""Puts logged values into the shapes and dtypes of spaces, and refuses those that do not fit."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rltrain.datasets.checks import Checker, shapes
from rltrain.datasets.columns import FLAGS
from rltrain.spaces import MASK, Spaces, categories, space_tree
from rltrain.trees import Tree, leaves

_ROUNDING = 1e-3  # of a bound's size: a log with few digits may hold 3.142 where the bound is pi


def fit_to_spaces(checker: Checker, rows: dict[str, Tree], spaces: Spaces) -> dict[str, Tree]:
    wanted = {"obs": spaces.observation, "actions": spaces.action, "next_obs": spaces.observation}
    # An env may leave its own observation space, most often as it ends. Bounds only serve to notice another env's data.
    stored, count = checker.table.spaces, len(checker.places)
    own = np.full(count, stored is not None and stored.observation == spaces.observation)
    ends = np.any([own, *(rows[flag] for flag in FLAGS if flag in rows)], axis=0)
    unbounded = {"obs": own if "next_obs" in rows else ends, "actions": np.zeros(count, bool), "next_obs": own | True}
    if "next_obs" in rows and (ended := rows.get("terminated", rows.get("done"))) is not None:
        rows = rows | {"next_obs": _with_valid_choices(space_tree(spaces.observation), rows["next_obs"], ended)}
    return rows | {
        role: _fitted(checker, role, space_tree(space), rows[role], unbounded[role])
        for role, space in wanted.items()
        if role in rows
    }


def _with_valid_choices(space: Tree, values: Tree, ended: np.ndarray) -> Tree:
    """No value is learned of what follows a termination, but a choice outside the space could not be encoded."""
    if isinstance(space, dict) and isinstance(values, dict):
        return {key: _with_valid_choices(space.get(key), part, ended) for key, part in values.items()}
    if isinstance(space, tuple) and isinstance(values, tuple) and len(space) == len(values):
        return tuple(_with_valid_choices(*pair, ended) for pair in zip(space, values, strict=True))
    if isinstance(space, Discrete | MultiDiscrete) and isinstance(values, np.ndarray):
        counts, low = (part.ravel() for part in categories(space))
        if (flat := values.reshape(len(ended), -1)).shape[1] == len(low):
            return np.where(ended[:, None], flat.clip(low, low + counts - 1), flat).reshape(values.shape)
    return values


def _fitted(checker: Checker, role: str, space: Tree, values: Tree, unbounded: np.ndarray) -> Tree:
    if isinstance(space, tuple) and isinstance(values, np.ndarray):  # a printed tuple looks like a vector
        ends = np.cumsum([sum(math.prod(leaf.shape) for leaf in leaves(part)) for part in space])
        if values.shape[1:] == (ends[-1],):
            values = tuple(np.split(values, ends[:-1], axis=1))
    if isinstance(space, dict) and isinstance(values, dict) and space.keys() <= values.keys():
        return {key: _fitted(checker, role, part, values[key], unbounded) for key, part in space.items()}
    if isinstance(space, tuple) and isinstance(values, tuple) and len(space) == len(values):
        return tuple(_fitted(checker, role, *pair, unbounded) for pair in zip(space, values, strict=True))
    if isinstance(values, np.ndarray) and not isinstance(space, dict | tuple):
        shape, wanted = values.shape[1:], space.shape
        flat = len(shape) <= 1 and math.prod(shape) == math.prod(wanted)
        if flat or [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
            values = _in_range(checker, role, space, values.reshape(-1, *wanted), unbounded)
            return values.astype(space.dtype, copy=False)
    remedy = "Check env.id."
    if isinstance(space, dict):
        remedy = f"Check env.id, or give each entry its columns: dataset.columns.{role}={{KEY:NAME,KEY:NAME}}."
        remedy = "If the data has no action masks, pass env.info_mask=false." if MASK in space else remedy
    raise checker.table.error(
        f"{checker.columns(role)} has shape {shapes(values)}, which does not fit the space {space}. {remedy}",
        checker.places[0],
    )


def _in_range(checker: Checker, role: str, space: Any, values: np.ndarray, unbounded: np.ndarray) -> np.ndarray:
    """The rows marked `unbounded` may lie outside a Box."""
    bounded = ~unbounded.reshape(-1, *[1] * len(space.shape))
    subject, outside = checker.columns(role), f"which is outside the space {space}."
    if np.dtype(space.dtype).kind != "f":
        if isinstance(space, Box):
            low, high = space.low, space.high
        else:
            counts, low = categories(space)
            high = low + counts - 1
        bad = (values < low) | (values > high)
        if isinstance(space, Box) and bad.any():
            bad &= bounded | (values.astype(space.dtype) != values)
        if values.dtype.kind == "f":
            bad |= values != np.rint(values)
        checker.refuse(bad, values, subject, f"{outside} Check env.id.")
        return values
    if checker.table.config.check_bounds and bounded.any() and (space.bounded_below | space.bounded_above).any():
        low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
        bad = (values < low - _ROUNDING * np.abs(low)) | (values > high + _ROUNDING * np.abs(high))
        remedy = "clip such actions" if role == "actions" else "accept such observations"
        problem = f"{outside} Check env.id, or {remedy} with dataset.check_bounds=false."
        checker.refuse(bad & bounded, values, subject, problem)
    return values
