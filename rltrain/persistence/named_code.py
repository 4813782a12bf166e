"""Finds what in a stored config would run code, beyond installed plugins and registered envs."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rltrain.config import compose, references
from rltrain.config.registry import KINDS
from rltrain.config.typed import LOCAL_CODE
from rltrain.errors import UserError
from rltrain.support.imports import import_object

IN_MODULE = re.compile(r"([^\W\d][\w.]*):([\w.][\w./-]*)")
_ENV_PACKAGES = ("gymnasium", "pettingzoo")
_PLAIN_HYDRA = re.compile(
    r"hydra/(launcher|sweeper|sweeper/sampler)=\w+|hydra\.sweep\.dir=.*|\+*hydra\.(launcher|sweeper)\.[a-z_.]+=[\d.]+|"
    r"hydra\.sweeper\.direction=\w+"
)


def in_config(values: Mapping[str, Any], used: Collection[str] | None = None) -> list[str]:
    """As `key=value`. Groups that are not `used` are only read, which no more than a resolver can make unsafe."""
    found = []
    for path, text in references.strings(dict(values)):
        key = references.dotted(path).removeprefix("usual.")
        is_used = used is None or key.partition(".")[0] in used
        if not references.only_variables(text) or (is_used and _is_unsafe(key, text)):
            found.append(f"{re.sub(r'[.][0-9]+$', '', key)}={text}")
    return found


def in_arguments(lines: Iterable[str]) -> list[str]:
    """The same for a command line, where Hydra's own settings and flags can name code too."""
    return [line for line in lines if line not in ("-m", "--multirun") and _is_unsafe_line(line)]


def _is_unsafe_line(line: str) -> bool:
    try:
        override = compose.parse(line)
    except UserError:
        return True
    key = override.key_or_group
    if "${" in line or not re.fullmatch(r"[\w./-]+", key) or override.package is not None:
        return True
    if key.startswith("hydra") or "/" in key:
        return not _PLAIN_HYDRA.fullmatch(line)
    if key in (*KINDS, "experiment"):  # a path would load a YAML file, with all of Hydra's powers
        return not re.fullmatch(r"[^=]+=\[?(\w[\w-]*(/\w[\w-]*)*[,\[\] ]*)*\]?", line)
    return any(in_config({key: value}) for value in compose.values_of(override))


def _is_unsafe(key: str, text: str) -> bool:
    parts = key.split(".")
    if "${" in text or "plugins" in parts or "_target_" in parts or LOCAL_CODE.fullmatch(text):
        return True  # a variable's value could be sent anywhere
    if parts[0] == "policies" and "overrides" in parts:
        return _is_unsafe_line(text)
    if key == "runner.address":  # a cluster's answers are unpickled
        return True
    names_code = parts[0] == "env" and parts[1:2] in (["id"], ["wrappers"]) and "kwargs" not in parts
    if match := IN_MODULE.fullmatch(text):
        return key != "device" and not (names_code and _is_installed_env(*match.groups()))
    return names_code and (":" in text or (parts[1] == "wrappers" and not text.isidentifier()))


def _is_installed_env(module: str, name: str) -> bool:
    """An id of a package of envs, or an env class or wrapper of an installed plugin or of Gymnasium."""
    import gymnasium

    package = module.partition(".")[0]
    if not name.isidentifier():
        return module == package and re.fullmatch(r"[\w/-]+-v\d+", name) is not None and _provides_envs(package)
    if package not in (*_ENV_PACKAGES, *plugin_packages()) or "__" in module:
        return False
    try:
        found = import_object(f"{module}:{name}")
    except ImportError, UserError:
        return False
    return isinstance(found, type) and issubclass(found, gymnasium.Env)


def plugin_packages() -> Iterator[str]:
    return (entry.module.partition(".")[0] for entry in importlib.metadata.entry_points(group="rltrain"))


def _provides_envs(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    for name in importlib.metadata.packages_distributions().get(package, ()):
        installed = importlib.metadata.distribution(name)
        is_that = spec and spec.origin and Path(spec.origin).is_relative_to(str(installed.locate_file("")))
        if is_that and any(need.lower().startswith(_ENV_PACKAGES) for need in (name, *(installed.requires or ()))):
            return True
    return False
