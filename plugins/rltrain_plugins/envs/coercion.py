"""An override can write no tuple, array, path or enum. A function's signature says where one is meant."""

import contextlib
import enum
import functools
import inspect
import json
import pathlib
import sys
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rltrain import UserError

# An annotation may name what is imported for type checkers alone.
signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)


def as_meant(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By each parameter's annotation, or else by its default."""
    parameters, result = signature(function).parameters, dict(kwargs)
    names = vars(sys.modules.get(getattr(function, "__module__", ""), typing))
    for name in kwargs.keys() & parameters.keys():
        hint, default = parameters[name].annotation, parameters[name].default
        if isinstance(hint, str):
            with contextlib.suppress(Exception):  # it may name what is imported for type checkers alone
                hint = eval(hint, {"np": np, **vars(typing), **names})
        if hint is inspect.Parameter.empty or isinstance(hint, str | typing.ForwardRef):
            hint = _type_of_default(default, kwargs[name])
        result[name] = _converted(kwargs[name], hint, name)
    return result


def _type_of_default(default: Any, value: Any) -> Any:
    """A default of `1` says little: `2.0` may well be meant as a float, but `1e4` is not."""
    if default is inspect.Parameter.empty or default is None or isinstance(default, str):
        return Any
    if type(default) is int and isinstance(value, float) and max(abs(default), abs(value)) < 100:
        return Any
    return type(default)


def _converted(value: Any, hint: Any, name: str) -> Any:
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Union:
        if value == "None" and type(None) in arguments:
            return None
        if any(option is type(value) or option is Any for option in arguments):
            return value
        options = sorted(arguments, key=lambda option: typing.get_origin(option) is not type(value))
        results = (_converted(value, option, name) for option in options if option is not str)
        return next((result for result in results if result is not value), value)
    if value is None or not isinstance(kind, type):
        return value
    if isinstance(value, list) and kind in (tuple, list, set, frozenset):
        hints = arguments if kind is tuple and len(arguments) == len(value) and ... not in arguments else ()
        hints = hints or (arguments[:1] or (Any,)) * len(value)
        return kind(_converted(item, part, name) for item, part in zip(value, hints, strict=True))
    if isinstance(value, dict) and kind is dict and arguments:
        return {key: _converted(item, arguments[1], name) for key, item in value.items()}
    if isinstance(value, list) and kind is np.ndarray:
        return np.array(value)
    if issubclass(kind, enum.Enum):
        for member in (member for member in kind if value in (member.name, member.value)):
            return member
        raise UserError(f"The argument {name}={value} is none of {', '.join(kind.__members__)}.")
    if isinstance(value, str) and issubclass(kind, pathlib.PurePath | np.dtype):
        return pathlib.Path(value) if issubclass(kind, pathlib.PurePath) else np.dtype(value)
    if isinstance(value, str) and kind in (int, float, bool):  # quoted, or read from an environment variable
        with contextlib.suppress(ValueError):
            value = json.loads(value.lower())
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return typing.cast(Any, kind)(value) if type(value) is int and kind in (float, str) else value
