"""Saves an env's attributes as plain data, and puts them back. Nothing is pickled."""

import collections
import enum
import inspect
import os
import random
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain_plugins.envs.factories import layers

LONGEST_REPLAY = 10_000
"""The most steps of an open episode that are logged, so that it can be played again."""

_OPAQUE = ("opaque", None)
_FIXED = (enum.Enum, os.PathLike, gym.envs.registration.EnvSpec, np.dtype, range, slice, type, ModuleType)
_PLAIN = (type(None), bool, int, float, str)
_SKIPPED = ("metadata", "_cached_spec", "_saved_kwargs")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


def capture(env: Any) -> dict[str, Any]:
    """`complete` says whether that is all of the env: it has no engine, file or web of objects inside."""
    seen = {id(layer) for layer in layers(env)}
    captured = [_attributes(layer, set(seen), seen) for layer in layers(env)]
    return {"layers": captured, "complete": all(map(_complete, captured))}


def restore(env: Any, snapshot: dict[str, Any], *, arrays: bool = True) -> None:
    for layer, attributes in zip(layers(env), snapshot["layers"], strict=True):
        _restore_attributes(layer, attributes, arrays)


def _attributes(owner: Any, skipped: set[int], seen: set[int]) -> dict[str, Any]:
    return {
        name: _attribute(value, skipped, seen)
        for name, value in vars(owner).items()
        if name not in _SKIPPED and (type(value) in _PLAIN or not (id(value) in skipped or _is_fixed(value)))
    }


def _is_fixed(value: Any) -> bool:
    return isinstance(value, _FIXED) or (callable(value) and inspect.isroutine(value))


def _attribute(value: Any, skipped: set[int], seen: set[int]) -> tuple[str, Any]:
    if type(value) in _PLAIN:
        return "data", ("value", value)
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "random_state", value.get_state()
    if isinstance(value, random.Random):
        return "python_random", value.getstate()
    if isinstance(value, gym.Space):
        return "space", value._np_random and value._np_random.bit_generator.state
    if type(value).__module__.startswith("gymnasium.wrappers") and id(value) not in seen:
        return "object", _attributes(value, skipped, seen | {id(value)})  # running statistics
    try:
        return "data", _encode(value, seen)
    except TypeError:
        return _OPAQUE


def _encode(value: Any, seen: set[int]) -> tuple[str, Any]:
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return "value", value
    if type(value) is np.ndarray and value.dtype != object:
        return "value", value.copy()
    if type(value) is not tuple:
        if id(value) in seen:  # two names for one list would come back as two lists
            raise TypeError
        seen.add(id(value))
    if type(value) is dict:
        return "dict", [(_encode(key, seen), _encode(item, seen)) for key, item in value.items()]
    if type(value) is collections.deque:
        return "deque", ([_encode(item, seen) for item in value], value.maxlen)
    if type(value) in _SEQUENCES.values():
        return type(value).__name__, [_encode(item, seen) for item in value]
    raise TypeError


def _decode(kind: str, data: Any) -> Any:
    if kind == "dict":
        return {_decode(*key): _decode(*item) for key, item in data}
    if kind == "deque":
        return collections.deque((_decode(*item) for item in data[0]), data[1])
    if kind == "value":
        return data.copy() if isinstance(data, np.ndarray) else data
    return _SEQUENCES[kind](_decode(*item) for item in data)


def _complete(attributes: dict[str, Any]) -> bool:
    return all(_complete(data) if kind == "object" else kind != "opaque" for kind, data in attributes.values())


def _restore_attributes(owner: Any, attributes: dict[str, Any], arrays: bool) -> None:
    for name, (kind, data) in attributes.items():
        current = vars(owner).get(name)
        if kind == "data":
            value = _decode(*data)
            # An array that is already right may be a view of an engine's memory, and must stay one.
            if not isinstance(value, np.ndarray) or (arrays and not _same(current, value)):
                vars(owner)[name] = value
        elif kind == "generator":
            generator = vars(owner)[name] = current or np.random.default_rng()
            generator.bit_generator.state = data
        elif current is None or data is None:
            continue
        elif kind == "space":
            current.np_random.bit_generator.state = data
        elif kind == "object":
            _restore_attributes(current, data, arrays)
        else:
            (current.set_state if kind == "random_state" else current.setstate)(data)


def _same(current: Any, value: np.ndarray) -> bool:
    return isinstance(current, np.ndarray) and current.dtype == value.dtype and np.array_equal(current, value)
