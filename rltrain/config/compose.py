"""From command-line overrides to a composed Hydra config, with short errors."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import references, source
from rltrain.config.registry import CONF, LIST_KINDS, SINGLE_KINDS, Registry
from rltrain.errors import UserError, unknown


def prepare(overrides: Sequence[str]) -> Registry:
    """Load the plugins that the overrides name, and show them to Hydra, which composes next."""
    parsed = [parse(override) for override in overrides]
    files = [file for override in parsed if override.key_or_group == "plugins" for file in _plugin_files(override)]
    registry = Registry([str(Path(file).resolve()) if file.endswith(".py") else file for file in files])
    for override in parsed:
        if override.key_or_group in LIST_KINDS:
            for names in filter(lambda value: isinstance(value, list), values_of(override)):
                for name in (name for name in names if names.count(name) > 1):
                    raise UserError(f"{override.input_line} lists {name} twice. Each option can run once.")
    source.install(registry)
    return registry


def compose(overrides: Sequence[str]) -> DictConfig:
    registry = prepare(overrides)
    # A Hydra app that calls rltrain keeps its own Hydra.
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with short_errors(registry), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose("config", list(overrides), return_hydra_config=True)
    finally:
        GlobalHydra.instance().hydra = outer


@contextlib.contextmanager
def short_errors(registry: Registry) -> Iterator[None]:
    """Turn Hydra's complaints about the config into one line that names the nearest valid choice."""
    try:
        yield
    except MissingConfigException as error:
        kind, _, name = (error.missing_cfg_file or "").partition("/")
        if registry.options(kind) or kind in LIST_KINDS:
            registry.get(kind, name)
        raise UserError(str(error).split("\n\nConfig search path")[0]) from None
    except HydraException as error:
        cause = error.__cause__
        if isinstance(cause, OmegaConfBaseException):
            raise explain(cause) from None
        raise UserError(str(error)) from None


def explain(error: OmegaConfBaseException, prefix: str = "") -> UserError:
    key, parent = f"{prefix}{error.full_key}", error.parent_node
    if not isinstance(error, KeyError | AttributeError) or not isinstance(parent, DictConfig):
        return UserError(f"Bad value for {key}: {str(error).splitlines()[0]}")
    above = key.removesuffix(str(error.key))
    known = [*map(str, parent), *(() if above else (*SINGLE_KINDS, *LIST_KINDS, "experiment"))]
    hint = f"To tune it, select it too: {above[:-1]}=[{error.key!s}]" if above[:-1] in LIST_KINDS else ""
    nearest = unknown("setting", str(error.key), (name for name in known if name not in ("name", "usual")), hint=hint)
    return UserError(str(nearest).replace(" '", f" '{above}"))


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read '{override}': {str(error).splitlines()[0]}. An override is key=value; "
            "a value with special characters needs quotes of its own, as in \"key='a b'\"."
        ) from None


def task_overrides(hydra_node: Any) -> list[str]:
    """As they were typed. Reading them from Hydra's config in the usual way would fill in their references."""
    return cast(list[str], OmegaConf.to_container(hydra_node.overrides.task, resolve=False))


def without_secrets(line: str) -> str:
    """An argument of a command, with references in place of the secrets that are typed out in it."""
    try:
        override = parse(line)
    except UserError:
        return line
    for path, text in references.strings([{override.key_or_group: value} for value in values_of(override)]):
        path = (*override.key_or_group.split("."), *path[2:])
        if (safe := references.concealed(path, text)) != text:
            escaped = re.search("".join(rf"\\?{re.escape(character)}" for character in text), line)
            if escaped:
                line = line.replace(escaped[0], safe if escaped[0] == text else _escaped(safe))
    return line


def _escaped(text: str) -> str:
    return re.sub(r"(\$\{[^}]*\})|([=,()\[\] ])", lambda found: found[1] or f"\\{found[2]}", text)


def values_of(override: Override) -> list[Any]:
    if override.is_discrete_sweep():
        return list(override.sweep_iterator())
    return [] if override.is_sweep_override() else [override.value()]


def _plugin_files(override: Override) -> list[str]:
    values = values_of(override)
    if len(values) != 1 or not isinstance(values[0], list):
        raise UserError(f"plugins takes one list, as in plugins=[my_plugin.py], not {override.input_line}.")
    return [str(file) for file in values[0]]
