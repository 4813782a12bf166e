"""Between a composed or saved config and the typed `Config`. Parts never see a `DictConfig`."""

import dataclasses
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.compose import explain
from rltrain.config.fields import check_ranges, sections
from rltrain.config.schema import Config, Part, Settings
from rltrain.errors import UserError
from rltrain.registry import LIST_KINDS, SINGLE_KINDS, Registry

LOCAL_CODE = re.compile(r"(.+\.py)(:[\w./-]+)?")


def from_composed(composed: DictConfig) -> Config:
    values = {}
    try:
        for key in map(str, composed):
            if key not in ("hydra", "usual"):
                node = composed[key]
                values[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        raise explain(error) from None
    return from_dict(values)


def from_dict(values: Mapping[str, Any]) -> Config:
    rest = _with_absolute_code_paths(dict(values))
    groups = {kind: rest.pop(kind, None) or {} for kind in SINGLE_KINDS + LIST_KINDS}
    rest["compile"] = str(rest["compile"]).lower()
    settings = _typed(Settings, rest, "")
    registry = Registry(settings.plugins)
    if settings.eval.opponent and not registry.find("algorithm", settings.eval.opponent):
        settings.eval.opponent = to_absolute_path(settings.eval.opponent)

    def part(kind: str, node: dict[str, Any], key: str) -> Part:
        if "name" not in node:
            raise UserError(f"No {kind} is selected. Pass {kind}=NAME; `rltrain plugins` lists the names.")
        plugin = registry.get(kind, node["name"])
        return Part(plugin, _typed(plugin.config_class, {k: v for k, v in node.items() if k != "name"}, f"{key}."))

    parts: dict[str, Any] = {kind: part(kind, groups[kind], kind) for kind in SINGLE_KINDS}
    for kind in LIST_KINDS:
        for name in groups[kind]:
            registry.get(kind, name)
        parts[kind] = [part(kind, node, f"{kind}.{name}") for name, node in groups[kind].items() if "name" in node]
    return Config(**vars(settings), **parts)


def to_dict(config: Config) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Part):
            return {"name": value.plugin.name, **plain(value.config)}
        return OmegaConf.to_container(OmegaConf.structured(value), enum_to_str=True)

    settings = Settings(**{field.name: getattr(config, field.name) for field in dataclasses.fields(Settings)})
    values = {kind: plain(getattr(config, kind)) for kind in SINGLE_KINDS}
    values |= {kind: {part.plugin.name: plain(part) for part in getattr(config, kind)} for kind in LIST_KINDS}
    return values | plain(settings)


def _typed(config_class: Any, values: dict[str, Any], prefix: str) -> Any:
    try:
        merged = OmegaConf.merge(OmegaConf.structured(config_class), _whole_numbers(config_class, values))
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        raise explain(error, prefix) from None
    check_ranges(config, prefix)
    _make_paths_absolute(config)
    return config


def _make_paths_absolute(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        for section in sections(value).values():
            _make_paths_absolute(section)
        if value and field.metadata.get("path"):
            object.__setattr__(config, field.name, to_absolute_path(str(Path(value).expanduser())))


def _whole_numbers(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """People write `stop.env_steps=1e6`, which parses as a float."""
    values = dict(values)
    for name, annotation in typing.get_type_hints(config_class).items():
        value = values.get(name)
        if isinstance(value, dict) and dataclasses.is_dataclass(annotation):
            values[name] = _whole_numbers(annotation, value)
        elif isinstance(value, float) and value.is_integer() and annotation in (int, int | None):
            values[name] = int(value)
    return values


def _with_absolute_code_paths(value: Any) -> Any:
    """`maze.py:Maze` means the same file after the job, a worker or a later command has changed directory."""
    if isinstance(value, dict):
        return {
            key: item if str(key).endswith("kwargs") else _with_absolute_code_paths(item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_absolute_code_paths(item) for item in value]
    if isinstance(value, str) and (match := LOCAL_CODE.fullmatch(value)):
        return to_absolute_path(str(Path(match[1]).expanduser())) + (match[2] or "")
    return value
