"""Saves what has changed in envs since they were made, and puts it back.

What a constructor has set is never saved, so its secrets stay out of checkpoints, and its scratch folders and corrected
constants are the new process's own.
"""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import nn

from rltrain import secret_spans
from rltrain_plugins.envs.attributes import (
    OPAQUE,
    Encoded,
    Reader,
    decode,
    equal,
    is_complete,
    map_leaves,
    set_generator,
)
from rltrain_plugins.envs.factories import layers

LONGEST_REPLAY = 10_000
"""The most steps of an open episode that are logged, so that it can be played again."""

Reading = list[dict[str, Encoded]]

_SAME = ("same", None)
_NONE = ("data", ("value", None))
_SHORTEST_TEXT = 8  # a shorter one is in other texts by chance
_HANDLE = re.compile(r"(^|_)(port|pid|fd|fileno|handle|client|socket|id)s?($|_)", re.IGNORECASE)


def read(env: Any, reader: Reader | None = None) -> Reading:
    reader, seen = reader or Reader(), {id(layer) for layer in layers(env)}
    return [{} if _takes_over(layer) else reader.attributes(layer, set(seen), seen) for layer in layers(env)]


def _takes_over(layer: Any) -> bool:
    own = getattr(type(layer), "state_dict", nn.Module.state_dict) is not nn.Module.state_dict
    return own and hasattr(type(layer), "load_state_dict")


class Snapshots:
    """Make it before the envs' first reset. `sibling` is `read` of another env that was made in the same way."""

    def __init__(self, envs: Sequence[Any], sibling: Reading | None = None) -> None:
        self._envs, reader = envs, Reader()
        self._made = [read(env, reader) for env in envs]
        self._large, self._settled = reader.large, False
        # Numbers that differ from env to env were drawn at random, and no constructor would draw them again.
        alike = [made for made in (*self._made, sibling) if made and len(made) == len(self._made[0])]
        for copies in zip(*alike, strict=True):
            for name, first in list(copies[0].items()):
                varies = first[0] == "data" and not all(equal(first, other.get(name, first)) for other in copies[1:])
                if varies and not _HANDLE.search(name) and not _texts(first[1], ()):
                    for attributes in copies[: len(envs)]:
                        attributes.pop(name, None)

    def after_first_reset(self) -> None:
        """A large array that several envs have loaded by now is as good as a constant of their constructor."""
        if self._settled:
            return
        self._settled, reader = True, Reader()
        held = [
            (made, name, value)
            for env, made_layers in zip(self._envs, self._made, strict=True)
            for layer, made in zip(layers(env), made_layers, strict=True)
            for name, value in vars(layer).items()
            if type(value) is np.ndarray and value.dtype != object and equal(made.get(name, _NONE), _NONE)
        ]
        holders = collections.Counter(id(value) for _, _, value in held)
        for made, name, value in (item for item in held if holders[id(item[2])] == len(self._envs) > 1):
            if (encoded := reader.encode(value, set()))[0] == "large":
                made[name] = "data", encoded
        self._large = reader.large | self._large

    def capture(self, rows: slice = slice(None)) -> list[dict[str, Any]]:
        """`complete` says whether that is all of an env: it has no engine, file or web of objects inside."""
        reader, snapshots = Reader(), []
        for env, made in zip(self._envs[rows], self._made[rows], strict=True):
            saver = _Saver(made, reader.large)
            changes = [saver.changes(now, then) for now, then in zip(read(env, reader), made, strict=True)]
            own = {i: layer.state_dict() for i, layer in enumerate(layers(env)) if _takes_over(layer)}
            snapshots.append({"layers": changes, "own": own, "complete": all(map(is_complete, changes))})
        return snapshots

    def suffices(self, snapshot: dict[str, Any]) -> bool:
        """Whether the env itself has taken over, so that nothing is left to play again."""
        return snapshot["complete"] and len(snapshot["layers"]) - 1 in snapshot.get("own", ())

    def restore(self, index: int, snapshot: dict[str, Any], *, arrays: bool = True) -> None:
        made, known = self._made[index], _known(self._made[index])
        for i, (layer, changes) in enumerate(zip(layers(self._envs[index]), snapshot["layers"], strict=True)):
            if i in snapshot.get("own", ()):
                layer.load_state_dict(snapshot["own"][i])
            else:
                self._restore(layer, changes, made[i], known, arrays)

    def _restore(
        self, owner: Any, changes: dict[str, Encoded], made: dict[str, Encoded], known: dict[str, Encoded], arrays: bool
    ) -> None:
        def leaf(_: object, encoded: Encoded) -> Encoded:
            kind, data = known[encoded[1]] if encoded[0] == "known" else encoded
            if kind == "text":
                return "value", "".join(part if isinstance(part, str) else leaf((), part)[1] for part in data)
            if kind == "variable":
                return "value", os.environ[data]
            return ("itself", self._large[data]) if kind == "large" else (kind, data)

        unchanged = {name: ("data", _SAME) for name, (kind, _) in made.items() if kind == "data"}
        for name, (kind, data) in (unchanged | changes).items():
            current = vars(owner).get(name)
            first: Any = made.get(name, OPAQUE)[1]
            if kind == "data":
                with contextlib.suppress(KeyError):  # it was made from something that the env no longer has
                    value = decode(*map_leaves(leaf, _filled(data, first), ()))
                    # What is already right may be shared, or a view of an engine's memory, and must stay so.
                    if (arrays or not isinstance(value, np.ndarray)) and not _holds(owner, name, value):
                        vars(owner)[name] = value
            elif kind == "object" and current is not None:
                self._restore(current, cast(dict, data), first or {}, known, arrays)
            elif kind not in ("object", "opaque"):
                set_generator(owner, name, kind, data)


def _holds(owner: Any, name: str, value: Any) -> bool:
    if name not in vars(owner) or vars(owner)[name] is value:
        return name in vars(owner)
    with contextlib.suppress(TypeError):
        return equal(*(Reader().encode(item, set()) for item in (vars(owner)[name], value)))
    return False


def _filled(changed: Encoded, first: Any) -> Encoded:
    kind, data = changed
    if kind == "same":
        if first is None:
            raise KeyError
        return first
    if kind != "dict":
        return changed
    before = _entries(first)
    return kind, [(key, _filled(item, before.get(repr(key)))) for key, item in data]


def _entries(encoded: Any) -> dict[str, Encoded]:
    is_dict = isinstance(encoded, tuple) and encoded[0] == "dict"
    return {repr(key): item for key, item in encoded[1]} if is_dict else {}


def _texts(encoded: Encoded, path: tuple[Any, ...], *, large: bool = False) -> dict[str, Encoded]:
    found = {}

    def note(path: tuple[Any, ...], leaf: Encoded) -> None:
        if isinstance(leaf[1], str) and (large or leaf[0] != "large"):
            found["/".join(map(str, path))] = leaf

    map_leaves(note, encoded, path)
    return found


def _known(made: Reading) -> dict[str, Encoded]:
    """The constructor's texts and large arrays, by where they were."""
    attributes = [
        (i, name, data) for i, layer in enumerate(made) for name, (kind, data) in layer.items() if kind == "data"
    ]
    return {key: leaf for i, name, data in attributes for key, leaf in _texts(data, (i, name), large=True).items()}


class _Saver:
    """What comes from the constructor or from an environment variable is saved as a reference to it."""

    def __init__(self, made: Reading, large: dict[str, np.ndarray]) -> None:
        self._made, self._large = made, large

    @functools.cached_property
    def _sources(self) -> dict[str, Encoded]:
        variables = {value: ("variable", name) for name, value in os.environ.items() if not os.path.isabs(value)}
        return variables | {value: ("known", key) for key, (_, value) in _known(self._made).items()}

    def changes(self, now: dict[str, Encoded], made: dict[str, Encoded]) -> dict[str, Encoded]:
        found: dict[str, Encoded] = {}
        for name, (kind, data) in now.items():
            first_kind, first = made.get(name, OPAQUE)
            if kind == "object":
                found[name] = kind, self.changes(data, first if first_kind == kind else {})
            elif kind != "data":
                found[name] = kind, data
            elif (changed := self._changed(data, first if first_kind == kind else None)) is not _SAME:
                try:
                    found[name] = kind, map_leaves(self._leaf, changed, (name,))
                except TypeError:
                    found[name] = OPAQUE
        return found

    def _changed(self, now: Encoded, first: Any) -> Encoded:
        if equal(now, first):
            return _SAME
        before = _entries(first) if now[0] == "dict" else {}
        return ("dict", [(key, self._changed(item, before.get(repr(key)))) for key, item in now[1]]) if before else now

    def _leaf(self, path: tuple[Any, ...], leaf: Encoded) -> Encoded:
        kind, text = leaf
        if not isinstance(text, str) or len(text) < _SHORTEST_TEXT:
            return leaf
        sources = self._sources
        if kind == "large":
            return sources.get(text) or ("value", self._large[text].copy())
        inside = sorted((value for value in sources if len(value) >= _SHORTEST_TEXT and value in text), key=len)
        parts = re.split(f"({'|'.join(map(re.escape, reversed(inside)))})", text) if inside else [text]
        if any(secret_spans(str(path[-1]), part) for part in parts[::2]):
            raise TypeError
        return ("text", [sources[part] if i % 2 else part for i, part in enumerate(parts)]) if inside else leaf
