"""Recognises envs that share nothing that they write, and hold nothing that a fork would break."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from rltrain_plugins.envs import adapters
from rltrain_plugins.envs.factories import layers

_ENVS = tuple(f"gymnasium.envs.{name}." for name in ("classic_control", "box2d", "mujoco", "toy_text"))
_WRAPPERS = ("gymnasium.wrappers.common", "gymnasium.wrappers.stateful_", "gymnasium.wrappers.transform_")
_DRAWS = "gymnasium.envs.box2d.car_racing"  # its observations are rendered


def is_isolated(env: gym.Env, target: Any, wrappers: Sequence[Callable[..., Any]]) -> bool:
    """Whether only Gymnasium's code has made it and runs in it. A factory could keep a reference to what it makes."""
    entry = getattr(target, "entry_point", None)
    if callable(target) or not isinstance(entry, str) or not entry.startswith(_ENVS) or entry.startswith(_DRAWS):
        return False
    makers = [getattr(wrap, "func", wrap) for wrap in wrappers]
    return (
        env.render_mode is None
        and not target.additional_wrappers
        and _is_plain(target.kwargs)
        and all(getattr(make, "__module__", "").startswith((*_WRAPPERS, adapters.__name__)) for make in makers)
        and all(_is_unpatched(base) for layer in layers(env) for base in type(layer).__mro__)
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str)


def _is_unpatched(kind: type) -> bool:
    homes = [item.__globals__.get("__name__", "") for item in vars(kind).values() if inspect.isfunction(item)]
    return all(home.startswith(("gymnasium.", "typing", adapters.__name__)) for home in homes)
