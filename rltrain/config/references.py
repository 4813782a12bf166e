"""Settings that come from the environment stay references to it, so that no secret is ever stored or logged.

A secret that was typed out, such as a URL's password, is moved to the environment first.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rltrain.errors import UserError
from rltrain.support import secrets

KeyPath = tuple[Any, ...]
VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(,[^${}]*)?\}")
_DECODED = re.compile(r"\$\{oc\.decode:\s*\}")
_ANY_VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")

_read: dict[str, str] = {}
"""The variables that configs of this process have named."""


def strings(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings(item, (*path, key))


def map_strings(function: Callable[[KeyPath, str], Any], value: Any, path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(function, item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(function, item, (*path, i)) for i, item in enumerate(value)]
    return function(path, value) if isinstance(value, str) else value


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def only_variables(text: str) -> bool:
    """Whether all of its interpolations do no more than read the environment."""
    return "${" not in _DECODED.sub("", VARIABLE.sub("", text))


def note_variables(raw: Any) -> None:
    for _, text in strings(raw):
        _read.update({name: os.environ[name] for name in _ANY_VARIABLE.findall(text) if os.environ.get(name)})


def with_references(raw: Any, resolved: Any) -> Any:
    """`resolved`, but for what has come from the environment, be it by way of another setting."""
    if isinstance(raw, dict):
        return {key: with_references(raw[key], item) for key, item in resolved.items()}
    if isinstance(raw, list):
        return list(map(with_references, raw, resolved, strict=True))
    if not (isinstance(raw, str) and "${" in raw):
        return resolved
    return raw if VARIABLE.search(raw) and only_variables(raw) else map_strings(lambda _, text: hidden(text), resolved)


def hidden(text: str) -> str:
    """With references in place of the variables' values. A short value counts only as the whole text."""
    names = {value: name for name, value in _read.items() if len(value) >= 6 or value == text}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: f"${{oc.env:{names[found[0]]}}}", text) if names else text


def concealed(path: KeyPath, text: str) -> str:
    """With references in place of any secret that is typed out."""
    for start, stop in reversed(secrets.secret_spans(str(path[-1]) if path else "", text)):
        text = f"{text[:start]}${{oc.env:{_variable_for(path, text[start:stop])}}}{text[stop:]}"
    return text


def _variable_for(path: KeyPath, secret: str) -> str:
    stem = "RLTRAIN_" + re.sub(r"\W", "_", dotted(path), flags=re.ASCII).upper()
    names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
    name = next(name for name in names if os.environ.setdefault(name, secret) == secret)
    _read[name] = secret
    return name


def unset_variables(text: str) -> list[str]:
    return [name for name, default in VARIABLE.findall(text) if not default and name not in os.environ]


def check_set(references: Mapping[KeyPath, str], prefix: str = "") -> None:
    for path, text in references.items():
        for name in unset_variables(text):
            raise UserError(
                f"{prefix}{dotted(path)} is {text}, and the environment variable {name} is not set. "
                "A run stores no secret, so set that variable, or give the setting again."
            )
