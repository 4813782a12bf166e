"""Brings logged actions into the env's units."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from rltrain.datasets.table import Table
from rltrain.trees import Tree

if TYPE_CHECKING:
    from rltrain.spaces import Spaces


def in_env_units(table: Table, actions: Tree, spaces: Spaces | None) -> Tree:
    units = table.config.action_units
    if units == "env" or not (units or table.may_normalize):
        return actions
    return _scaled(table, actions, spaces.action if spaces else None)


def _is_scalable(space: Space, actions: np.ndarray) -> bool:
    is_float_box = isinstance(space, Box) and np.dtype(space.dtype).kind == "f" and space.is_bounded()
    return is_float_box and math.prod(space.shape or ()) == actions[0].size


def _scaled(table: Table, actions: Tree, space: Any) -> Tree:
    """Actions that do not fit the space pass unchanged, to be refused with their row."""
    if isinstance(actions, dict):
        parts = space.spaces if isinstance(space, Dict) else {}
        return {key: _scaled(table, part, parts.get(key)) for key, part in actions.items()}
    if isinstance(actions, tuple):
        places = dict(enumerate(space.spaces)) if isinstance(space, Tuple) else {}
        return tuple(_scaled(table, part, places.get(i)) for i, part in enumerate(actions))
    config = table.config
    if isinstance(space, Tuple) and actions.shape[1:] == (len(space),):
        return _scaled(table, tuple(actions.T), space)
    if space is None and config.action_bounds:
        space = Box(config.action_bounds[0], config.action_bounds[1], actions.shape[1:] or (1,))
    if space is None:
        if config.actions == "discrete" or (actions.dtype.kind != "f" and not config.action_units):
            return actions
    elif not _is_scalable(space, actions):
        return actions
    if not config.action_units and not (space and (space.low == -1).all() and (space.high == 1).all()):
        raise table.error(
            "RLlib logs Box actions scaled to [-1, 1] unless it ran with normalize_actions=False, and the file does "
            "not say which. Pass dataset.action_units=normalized for RLlib's default, or dataset.action_units=env."
        )
    if space is None:
        raise table.error("normalized actions need the env's bounds. Pass env.id or dataset.action_bounds=[LOW,HIGH].")
    low, high = (bound.astype(np.float64).reshape(actions.shape[1:]) for bound in (space.low, space.high))
    # A policy's samples may pass 1, and then the env got the bound.
    return ((low + high) / 2 + actions.clip(-1, 1) * (high - low) / 2).astype(np.result_type(actions, np.float32))
