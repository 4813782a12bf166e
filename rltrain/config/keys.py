"""Settings by their dotted keys, as overrides and plugins' suggestions name them."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, Plugin, Registry
from rltrain.config.schema import Settings
from rltrain.errors import UserError, unknown


def exists(key: str, plugins: Iterable[Plugin]) -> bool:
    """Whether it is a general setting, or one of these plugins'."""
    return any(key == known or (is_dict and key.startswith(f"{known}.")) for known, is_dict in _keys(key, plugins))


def check_suggested(keys: Iterable[str], by: object, selected: list[Plugin], registry: Registry) -> None:
    """A part may suggest a setting that only some options have, but not one that none has."""
    for key in keys:
        options = [option for option in registry.options(key.partition(".")[0]) if option.factory]
        if not exists(key, selected + options):
            hint = "To select an option, use brings=." if key in SINGLE_KINDS + LIST_KINDS else ""
            raise unknown(f"setting in the defaults of {by}:", key, dict(_keys(key, options)), hint=hint)


def is_declined(key: str, by: Plugin, selected: Iterable[Plugin]) -> bool:
    """Whether a third party's part keeps its own default against the one that `by` suggests.

    It does where it declares an inherited setting anew. It also does against rltrain's algorithms and envs, since its
    `hidden`, say, need not mean what the built-in models' does.
    """
    for plugin in selected:
        if plugin is not by and plugin.package != "rltrain" and key.startswith(plugin.prefix):
            name = key.removeprefix(plugin.prefix).partition(".")[0]
            declaring = [base for base in plugin.config_class.__mro__ if name in inspect.get_annotations(base)]
            packages = {cls.__module__.partition(".")[0] for cls in (*declaring[:1], by.config_class)}
            if len(declaring) > 1 or (by.package == "rltrain" and by.kind != "runner" and len(packages) > 1):
                return True
    return False


def assign(values: dict[str, Any], key: str, value: Any, *, replace: bool = True) -> None:
    *path, last = key.split(".")
    for name in path:
        values = values.setdefault(name, {})
        if not isinstance(values, dict):
            raise UserError(f"{key} cannot be set: {name} has no settings under it.")
    if replace or last not in values:
        values[last] = value


def _keys(near: str, plugins: Iterable[Plugin]) -> Iterator[tuple[str, bool]]:
    """Lazily, since a plugin's config class is imported on first use."""
    yield from _fields(Settings, "").items()
    for plugin in plugins:
        if near.startswith(plugin.prefix):
            yield from _fields(plugin.config_class, plugin.prefix).items()


@functools.lru_cache(maxsize=64)
def _fields(config_class: Any, prefix: str) -> Mapping[str, bool]:
    """Each key, and whether it holds a dict."""
    found: dict[str, bool] = {}
    for name, annotation in typing.get_type_hints(config_class).items():
        if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
            found |= _fields(annotation, f"{prefix}{name}.")
        else:
            found[prefix + name] = dict in (annotation, typing.get_origin(annotation))
    return found
