"""Reads settings as people write them, in a YAML file or a dict: `algorithm: sac`, `connector: [frame_stack]`."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import references
from rltrain.config.dataset import minari_root
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, Registry
from rltrain.errors import UserError, unknown

SUFFIXES = (".yaml", ".yml")
_CODE = re.compile(r"(.+\.py)(:[\w./-]+)?|(\w+)(:[\w./-]+)")
_PATH_KEYS = re.compile(r"init_from|dataset\.path|buffer\.directory|policies\.[^.]+\.load|hydra\.(run|sweep)\.dir")


@dataclasses.dataclass
class Written:
    selections: dict[str, Any] = dataclasses.field(default_factory=dict)
    """By group, an option's name or a list of them."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*") if other.suffix.lower() in SUFFIXES]
        raise unknown(f"file in {path.parent}:", path.name, nearby)
    try:
        with path.open("rb") as file:
            values = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict) or not values or (len(values) == 1 and "=" in str(*values)):
        raise UserError(f"{path} holds no settings. Write one on each line, as in `algorithm: sac`.")
    return {str(key): value for key, value in values.items()}


def read(values: Mapping[str, Any], folder: Path | None, *, including: tuple[Path, ...] = ()) -> Written:
    """Paths count from the `folder`. A `defaults` list may select options, and name other files to start from."""
    values, written = _nested(values), Written()
    for entry in values.pop("defaults", None) or ():
        if isinstance(entry, Mapping):
            written.selections |= {re.sub(r"^((override|optional) +)*/?", "", k): v for k, v in entry.items()}
        elif entry not in ("_self_", "settings"):
            _include(written, str(entry), folder or Path(), including)
    for key, value in values.items():
        if key in LIST_KINDS:
            value = _select_many(written, key, value)
        elif key in (*SINGLE_KINDS, "experiment"):
            value = _select_one(written, key, value)
        elif key == "plugins" and isinstance(value, str):
            value = [value]
        elif key == "dataset" and isinstance(value, str):
            value = {"path": value}
        if value not in (None, {}) or key in ("threads", "init_from"):
            written.settings = _merged(written.settings, {key: value})
    if folder is not None:
        written.selections = references.map_strings(lambda _, text: _code_in(folder, text), written.selections)
        written.settings = _anchored(written, folder)
    return written


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """`algorithm.gamma: 0.9` may stand beside `algorithm: sac`."""
    nested: dict[str, Any] = {key: _plain(value, key) for key, value in values.items() if "." not in key}
    for key in (key for key in values if "." in key):
        first, *rest = key.split(".")
        value, node = _plain(values[key], key), nested.get(first)
        for name in reversed(rest):
            value = {name: value}
        if first in LIST_KINDS and not isinstance(node, dict):
            node = {"select": node}
        nested[first] = _merged(node if isinstance(node, dict) else {"name": node} if node else {}, value)
    return nested


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    value = os.fspath(value) if isinstance(value, os.PathLike) else value.tolist() if hasattr(value, "dtype") else value
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key} is a {type(value).__name__}, which no config can hold. Name code as file.py:Name.")
    return value


def _merged(base: Any, more: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(more, dict)):
        return more
    return base | {key: _merged(base.get(key), item) for key, item in more.items()}


def _include(written: Written, name: str, folder: Path, including: tuple[Path, ...]) -> None:
    file = (folder / (name if name.endswith(SUFFIXES) else f"{name}.yaml")).resolve()
    if name.lstrip("/") == "config" and (file in including or not file.is_file()):
        return  # rltrain's own, which is always underneath
    if file in including:
        raise UserError(f"{file} is among its own defaults. Take it out of that list.")
    other = read(load(file), file.parent, including=(*including, file))
    written.selections |= other.selections
    written.settings = _merged(written.settings, other.settings)


def _select_one(written: Written, kind: str, value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1 and Registry().find(kind, str(*value)):
        ((name, settings),) = value.items()  # `algorithm: {sac: {gamma: 0.9}}`
        value = {"name": name, **(settings or {})}
    settings = dict(value) if isinstance(value, dict) else {"name": value}
    if isinstance(value, dict) and value.get("name", True) is None:
        raise UserError(f"The name of the {kind} is empty. Fill it in, or take that line out.")
    name = settings.pop("name", None)
    if not isinstance(name, str | None):
        raise UserError(f"{kind} takes one name, or a `name` with settings, not {name}. To sweep, use rltrain -m.")
    known = name and next((text for text in (name, name.lower()) if Registry().find(kind, text)), None)
    if kind == "env" and name and not known and not name.isidentifier():
        settings["id"] = name
    elif name:
        written.selections[kind] = known or name
    return settings


def _select_many(written: Written, kind: str, value: Any) -> dict[str, Any]:
    """A name, a list of names or of `{name: settings}`, or a dict of those."""
    tuned = dict(value) if isinstance(value, dict) and "select" in value else {}
    value = tuned.pop("select") if tuned else value
    if tuned and value is None:
        return tuned
    several = isinstance(value, dict) and not isinstance(value.get("name"), str)
    names: list[str] = []
    settings: dict[str, Any] = {}
    if several:
        value = [{name: own} for name, own in value.items()]
    for item in value if isinstance(value, list) else [value] * bool(value):
        if isinstance(item, dict) and not isinstance(item.get("name"), str):
            (name, own), *beside = item.items()
            item = {**(own if isinstance(own, dict) else {}), **dict(beside), "name": name}
            if not isinstance(own, dict | None):
                raise UserError(f"The {kind} {name} takes settings by name, as in `{name}: {{key: {own}}}`.")
        own = dict(item) if isinstance(item, dict) else {"name": item}
        names.append(str(own.pop("name")))
        settings |= {names[-1].rpartition(":")[2]: own} if own else {}
    written.selections[kind] = names
    return _merged(settings, tuned)


def _code_in(folder: Path, text: str) -> str:
    match = _CODE.fullmatch(text)
    if not match or "${" in text:
        return text
    if match[1]:
        return f"{folder / Path(match[1]).expanduser()}{match[2] or ''}"
    beside = folder / f"{match[3]}.py"
    return f"{beside}{match[4]}" if beside.is_file() and folder != Path.cwd() else text


def _anchored(written: Written, folder: Path) -> dict[str, Any]:
    plugins = [_code_in(folder, text) for text in written.settings.get("plugins") or ()]
    declared = set(_declared_paths(written.selections, plugins))

    def anchor(path: references.KeyPath, text: str) -> str:
        key = references.dotted(path)
        if not text or text.startswith(("$", "~")) or key.startswith("hydra.sweeper"):
            return text
        if text.startswith("sqlite:///"):
            return f"sqlite:///{folder / text.removeprefix('sqlite:///')}"
        if key == "dataset.path" and not os.path.exists(folder / text):
            if os.path.isdir(minari_root() / text):
                return text
            if glob.escape(text) != text:
                return os.path.join(glob.escape(str(folder)), text)
        # An env's argument may be any text, so only one that looks like a path and leads somewhere counts.
        is_there = os.path.exists(folder / text) and text.strip("./") and folder != Path.cwd()
        if _PATH_KEYS.fullmatch(key) or key in declared or (is_there and (key == "eval.opponent" or {*"./"} & {*text})):
            return str(folder / text)
        return text if "kwargs" in key else _code_in(folder, text)

    return references.map_strings(anchor, written.settings)


def _declared_paths(selections: Mapping[str, Any], plugins: list[str]) -> Iterator[str]:
    registry = Registry(plugins)
    for kind, names in selections.items():
        for name in names if isinstance(names, list) else [names]:
            if (plugin := registry.find(kind, str(name))) and plugin.factory and plugin.package != "rltrain":
                fields = dataclasses.fields(plugin.config_class)
                yield from (plugin.prefix + field.name for field in fields if field.metadata.get("path"))
