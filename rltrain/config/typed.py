"""Between a composed or saved config and the typed `Config`. Parts never see a `DictConfig`."""

import copy
import dataclasses
import functools
import operator
import pickle
import re
import typing
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import keys, references
from rltrain.config.compose import explain
from rltrain.config.references import KeyPath
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, Plugin, Registry
from rltrain.config.schema import Config, Part, Settings
from rltrain.config.source import UNSET
from rltrain.errors import UserError
from rltrain.support.fields import check_ranges, sections
from rltrain.trees import flattened

_NO_SETTINGS = ("hydra", "format_version", "seal")
_NEVER_SECRET = ("env.id", "plugins", "device", "compile", "objective")
LOCAL_CODE = re.compile(r"(.+\.py)(:[\w./-]+)?")


def from_composed(composed: DictConfig) -> Config:
    unset: set[str] = set()

    def given(node: DictConfig, raw: Any, prefix: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in raw.items():
            if isinstance(value, str) and value.startswith(f"{UNSET}{prefix}{name},"):
                unset.add(f"{prefix}{name}")
            elif isinstance(value, dict):
                values[name] = given(node[name], value, f"{prefix}{name}.")
            else:
                item = node[name]
                item = OmegaConf.to_container(item, resolve=True) if OmegaConf.is_config(item) else item
                is_public = f"{prefix}{name}" in _NEVER_SECRET or LOCAL_CODE.fullmatch(str(item))
                values[name] = item if is_public else references.with_references(value, item)
        return values

    raw = OmegaConf.to_container(
        OmegaConf.masked_copy(composed, [str(key) for key in composed if key not in _NO_SETTINGS])
    )
    references.note_variables(raw)
    try:
        values = given(composed, raw, "")
    except OmegaConfBaseException as error:
        raise explain(error) from None
    return from_dict(values, frozenset(unset))


def from_dict(values: Mapping[str, Any], unset: frozenset[str] = frozenset()) -> Config:
    """The entry `usual` holds values for those keys that the selected parts have, and that `values` leaves out."""
    rest = copy.deepcopy(dict(values))
    usual = flattened(rest.pop("usual", {}))
    registry = Registry(_with_absolute_code_paths(rest.get("plugins", [])))
    selected = list(_selected(rest, registry))
    for plugin in selected:
        keys.check_suggested(flattened(plugin.usual), f"{plugin.kind}={plugin.name}", selected, registry)
        for key in (key for key in flattened(plugin.usual) if keys.is_declined(key, plugin, selected)):
            usual.pop(key, None)
    for key in (key for key in usual if keys.exists(key, selected)):
        keys.assign(rest, key, usual[key], replace=False)
    rest = references.map_strings(references.concealed, _with_absolute_code_paths(rest))
    references.note_variables(rest)
    groups = {kind: rest.pop(kind, None) or {} for kind in SINGLE_KINDS + LIST_KINDS}
    if "compile" in rest:
        rest["compile"] = str(rest["compile"]).lower()
    settings, kept = _typed(Settings, rest, "")
    if settings.eval.opponent and not registry.find("algorithm", settings.eval.opponent):
        settings.eval.opponent = to_absolute_path(settings.eval.opponent)
    parts: dict[str, Any] = {kind: [] for kind in LIST_KINDS}
    for plugin in selected:
        listed = plugin.kind in LIST_KINDS
        node = groups[plugin.kind][plugin.name] if listed else groups[plugin.kind]
        own = {name: value for name, value in node.items() if name != "name"}
        part = Part(plugin, *_typed(plugin.config_class, own, plugin.prefix))
        parts[plugin.kind] = [*parts[plugin.kind], part] if listed else part
    return Config(**vars(settings), **parts, unset=unset, references=kept)


def _selected(values: Mapping[str, Any], registry: Registry) -> Iterator[Plugin]:
    for kind in SINGLE_KINDS:
        if "name" not in (values.get(kind) or {}):
            raise UserError(f"No {kind} is selected. Pass {kind}=NAME; `rltrain plugins` lists the names.")
        yield registry.get(kind, values[kind]["name"])
    for kind in LIST_KINDS:
        for name, node in (values.get(kind) or {}).items():
            plugin = registry.get(kind, name)
            if "name" in node:
                yield plugin


def to_dict(config: Config) -> dict[str, Any]:
    """Plain values that are safe to store: what was read from the environment is a reference again."""

    def plain(value: Any) -> Any:
        if isinstance(value, Part):
            return {"name": value.plugin.name, **plain(value.config)}
        return _plain(value)

    settings = Settings(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Settings)})
    values = {kind: plain(getattr(config, kind)) for kind in SINGLE_KINDS}
    values |= {kind: {part.plugin.name: plain(part) for part in getattr(config, kind)} for kind in LIST_KINDS}
    values |= plain(settings)
    for (*path, last), text in config.all_references.items():
        functools.reduce(operator.getitem, path, values)[last] = text
    return values


def _plain(value: Any) -> Any:
    """As OmegaConf would give it, in a hundredth of the time."""
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.name if isinstance(value, Enum) else str(value) if isinstance(value, Path) else value


def _typed(config_class: Any, values: dict[str, Any], prefix: str) -> tuple[Any, dict[KeyPath, str]]:
    """With its references. A variable that is not set is an error only where its part gets built."""
    found = {path: text for path, text in references.strings(values) if references.VARIABLE.search(text)}
    if unset := {path for path, text in found.items() if references.unset_variables(text)}:
        values = references.map_strings(
            lambda path, text: text.replace("${", r"\${") if path in unset else text, values
        )
    try:
        config = OmegaConf.to_object(_merged(config_class, pickle.dumps(values)))
    except OmegaConfBaseException as error:
        raise explain(error, prefix) from None
    check_ranges(config, prefix)
    _finish_values(config)
    return config, {path: text for path, text in found.items() if _may_be_secret(config, path)}


@functools.lru_cache(maxsize=256)
def _merged(config_class: Any, values: bytes) -> Any:
    """A run types its config several times, and most parts stay the same. `values` are pickled to make them a key."""
    return OmegaConf.unsafe_merge(
        OmegaConf.structured(config_class), _whole_numbers(config_class, pickle.loads(values))
    )


def _may_be_secret(value: Any, path: KeyPath) -> bool:
    """A declared number or choice is none, and must stay as it is when the run resumes."""
    for key in path:
        if dataclasses.is_dataclass(value):
            (field,) = (field for field in dataclasses.fields(value) if field.name == key)
            if field.metadata.get("choices") or field.metadata.get("schedule") or "Any" in str(field.type):
                return "Any" in str(field.type) and not field.metadata.get("schedule")
        value = getattr(value, key) if dataclasses.is_dataclass(value) else value[key]
    return isinstance(value, str)


def _finish_values(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        for section in sections(value).values():
            _finish_values(section)
        if value and field.metadata.get("path"):
            object.__setattr__(config, field.name, type(value)(to_absolute_path(str(Path(value).expanduser()))))
        elif isinstance(value, list) and str(field.type).lower().removeprefix("typing.").startswith("tuple"):
            object.__setattr__(config, field.name, tuple(value))  # OmegaConf has only lists


def _whole_numbers(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """People write `stop.env_steps=1e6`, which parses as a float."""
    values = dict(values)
    for name, annotation in typing.get_type_hints(config_class).items():
        value = values.get(name)
        if isinstance(value, dict) and dataclasses.is_dataclass(annotation):
            values[name] = _whole_numbers(annotation, value)
        elif isinstance(value, float) and value.is_integer() and annotation in (int, int | None):
            values[name] = int(value)
        elif isinstance(value, list) and int in typing.get_args(annotation):
            values[name] = [int(item) if isinstance(item, float) and item.is_integer() else item for item in value]
    return values


def _with_absolute_code_paths(value: Any) -> Any:
    """`maze.py:Maze` means the same file after the job, a worker or a later command has changed directory."""
    if isinstance(value, dict):
        return {
            key: item if str(key).endswith("kwargs") else _with_absolute_code_paths(item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_absolute_code_paths(item) for item in value]
    if isinstance(value, str) and "${" not in value and (match := LOCAL_CODE.fullmatch(value)):
        return to_absolute_path(str(Path(match[1]).expanduser())) + (match[2] or "")
    return value
