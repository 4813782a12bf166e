"""An env's attributes as plain data, and back. Nothing is pickled."""

import collections
import enum
import hashlib
import inspect
import os
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

Encoded = tuple[str, Any]
"""A kind, and its data."""

OPAQUE = ("opaque", None)
_FIXED = (enum.Enum, os.PathLike, gym.envs.registration.EnvSpec, np.dtype, range, slice, type, ModuleType)
_PLAIN = (type(None), bool, int, float, str)
_SKIPPED = ("metadata", "_cached_spec", "_saved_kwargs")
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_LARGE = 2**14  # bytes


class Reader:
    """Reads envs as they are at one moment. A large array becomes its digest, and stays in `large`."""

    def __init__(self) -> None:
        self.large: dict[str, np.ndarray] = {}
        self._digests: dict[int, str] = {}

    def attributes(self, owner: Any, skipped: set[int], seen: set[int]) -> dict[str, Encoded]:
        return {
            name: self._attribute(value, skipped, seen)
            for name, value in vars(owner).items()
            if name not in _SKIPPED and (type(value) in _PLAIN or not (id(value) in skipped or _is_fixed(value)))
        }

    def _attribute(self, value: Any, skipped: set[int], seen: set[int]) -> Encoded:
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
            return "object", self.attributes(value, skipped, seen | {id(value)})  # running statistics
        try:
            return "data", self.encode(value, seen)
        except TypeError:
            return OPAQUE

    def encode(self, value: Any, seen: set[int]) -> Encoded:
        if type(value) in _PLAIN or isinstance(value, np.generic):
            return "value", value
        if type(value) is np.ndarray and value.dtype != object:
            return ("large", self._digest(value)) if value.nbytes >= _LARGE else ("value", value.copy())
        if type(value) is not tuple:
            if id(value) in seen:  # two names for one list would come back as two lists
                raise TypeError
            seen.add(id(value))
        if type(value) is dict:
            return "dict", [(self.encode(key, seen), self.encode(item, seen)) for key, item in value.items()]
        if type(value) is collections.deque:
            return "deque", ([self.encode(item, seen) for item in value], value.maxlen)
        if type(value) in _SEQUENCES.values():
            return type(value).__name__, [self.encode(item, seen) for item in value]
        raise TypeError

    def _digest(self, array: np.ndarray) -> str:
        if id(array) not in self._digests:
            digest = hashlib.sha256(np.ravel(array).view(np.uint8).data)
            self._digests[id(array)] = f"{digest.hexdigest()} {array.dtype.str} {array.shape}"
            self.large.setdefault(self._digests[id(array)], array)
        return self._digests[id(array)]


def _is_fixed(value: Any) -> bool:
    return isinstance(value, _FIXED) or (callable(value) and inspect.isroutine(value))


def map_leaves(function: Callable[[tuple[Any, ...], Encoded], Any], encoded: Encoded, path: tuple[Any, ...]) -> Encoded:
    """`function` gets each value that is no container, with the keys that lead to it."""
    kind, data = encoded
    if kind == "dict":
        return kind, [(key, map_leaves(function, item, (*path, str(key[1])))) for key, item in data]
    if kind == "deque" or kind in _SEQUENCES:
        items = [map_leaves(function, item, (*path, i)) for i, item in enumerate(data[0] if kind == "deque" else data)]
        return kind, (items, data[1]) if kind == "deque" else items
    return function(path, encoded)


def decode(kind: str, data: Any) -> Any:
    if kind == "dict":
        return {decode(*key): decode(*item) for key, item in data}
    if kind == "deque":
        return collections.deque((decode(*item) for item in data[0]), data[1])
    if kind == "value":
        return data.copy() if isinstance(data, np.ndarray) else data
    return data if kind == "itself" else _SEQUENCES[kind](decode(*item) for item in data)


def equal(first: Any, second: Any) -> bool:
    """Of encoded values. NaN equals itself."""
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second, strict=True))
    if isinstance(first, dict):
        return equal(list(first.items()), list(second.items()))
    if isinstance(first, np.ndarray | np.generic):
        return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
    return first == second or (first != first and second != second)


def is_complete(attributes: dict[str, Encoded]) -> bool:
    return all(is_complete(data) if kind == "object" else kind != "opaque" for kind, data in attributes.values())


def set_generator(owner: Any, name: str, kind: str, state: Any) -> None:
    current = vars(owner).get(name)
    if kind == "generator":
        generator = vars(owner)[name] = current or np.random.default_rng()
        generator.bit_generator.state = state
    elif current is not None and state is not None:
        if kind == "space":
            current.np_random.bit_generator.state = state
        else:
            (current.set_state if kind == "random_state" else current.setstate)(state)
