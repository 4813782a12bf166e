"""Carries the user's code between a run's processes, wherever it was defined."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from rltrain.support.imports import import_module, import_object

_REGISTRIES = (("gymnasium", "registry"), ("pettingzoo", "parallel_registry"), ("pettingzoo", "aec_registry"))
Registration = tuple[str, str, str, bytes]


def dumps(value: Any) -> bytes:
    """cloudpickle sends lambdas and what `__main__` defines. This adds files that were imported by their path."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def portable(error: Exception, where: str) -> Exception:
    """A copy with its traceback as a note. An exception with arguments of its own often pickles, and fails to load."""
    try:
        copied = cloudpickle.loads(dumps(error))
    except Exception:
        copied = RuntimeError(f"{type(error).__name__}: {error}")
    copied.add_note(f"In {where}:\n{''.join(traceback.format_exception(error))}")
    return copied


def registrations() -> list[Registration]:
    """Every registered env, since a factory may make any. One that cannot travel is no error until it is used."""
    found = []
    for module, registry in _REGISTRIES:
        for env_id, spec in getattr(sys.modules.get(module), registry, {}).items():
            with contextlib.suppress(Exception):
                found.append((module, registry, env_id, dumps(spec)))
    return found


def register(registered: list[Registration]) -> None:
    for module, registry, env_id, spec in registered:
        with contextlib.suppress(Exception):
            getattr(importlib.import_module(module), registry)[env_id] = cloudpickle.loads(spec)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and (file := _file_of(value.__name__)):
            return import_module, (file,)
        if isinstance(value, type | FunctionType):
            if (file := _file_of(value.__module__)) and _is_named(value):
                return import_object, (f"{file}:{value.__qualname__}",)
        elif dataclasses.is_dataclass(value) and isinstance(entry := getattr(value, "entry_point", None), str):
            module = entry.partition(":")[0]
            if module == "__main__" or _file_of(module):  # that name would mean nothing in another process
                spec: Any = copy.copy(value)
                vars(spec)["entry_point"] = import_object(entry)
                return spec.__reduce_ex__(self.proto)
        return super().reducer_override(value)


def _is_named(value: Any) -> bool:
    owner: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        owner = getattr(owner, name, None)
    return owner is value


@functools.cache
def _file_of(name: str | None) -> str | None:
    """The file of a loaded module that another process could not import by its name."""
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    if name is None or name == "__main__" or file is None:
        return None
    return None if any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path) else file
