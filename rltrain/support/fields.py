"""Dataclass fields that carry their help text and their valid range."""

import copy
import dataclasses
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

from rltrain.errors import UserError, unknown
from rltrain.support.schedules import Schedule

_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def setting(
    default: Any,
    help: str = "",
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[str] = (),
    path: bool = False,
    schedule: bool = False,
    inherited: bool = False,
) -> Any:
    """A field of a config dataclass. The bounds and choices of a list apply to each of its items.

    A `path` is made absolute. A `schedule`, whose type is `Any`, is for `setup.hyperparameter`.
    An algorithm's setting is `inherited` if it shapes its networks: under `init_from`, its default is the source's.
    """
    limits = zip(_BOUNDS, (at_least, above, at_most, below), strict=True)
    bounds = {words: limit for words, limit in limits if limit is not None}
    metadata = {
        "help": help,
        "bounds": bounds,
        "choices": choices,
        "path": path,
        "schedule": schedule,
        "inherited": inherited,
    }
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def sections(value: Any) -> dict[str, Any]:
    """The dataclasses that a field holds, by what they add to its key."""
    items = {f".{name}": item for name, item in value.items()} if isinstance(value, dict) else {"": value}
    return {name: item for name, item in items.items() if dataclasses.is_dataclass(item)}


def check_ranges(config: Any, prefix: str) -> None:
    """Refuse a value outside its field's range, by the key that the user would type."""
    for field in dataclasses.fields(config):
        key, value = f"{prefix}{field.name}", getattr(config, field.name)
        for name, section in sections(value).items():
            check_ranges(section, f"{key}{name}.")
        if field.type in (int, int | None) and not isinstance(value, numbers.Integral | None):
            raise UserError(f"{key}={value!r} must be an integer.")
        if field.metadata.get("schedule"):
            Schedule.parse(value, key)
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                _check_item(key, item, field.metadata.get("bounds", {}), field.metadata.get("choices", ()))


def _check_item(key: str, item: Any, bounds: dict[str, float], choices: Sequence[str]) -> None:
    if isinstance(item, float) and not math.isfinite(item):
        raise UserError(f"{key}={item} is out of range: it must be a finite number.")
    if choices and item not in choices:
        raise unknown(key, str(item), choices)
    if not all(_BOUNDS[words](item, limit) for words, limit in bounds.items()):
        allowed = " and ".join(f"{words} {limit}" for words, limit in bounds.items())
        raise UserError(f"{key}={item} is out of range: it must be {allowed}.")
