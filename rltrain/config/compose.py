"""From command-line overrides to a composed Hydra config, with short errors."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import arguments, source
from rltrain.config.overrides import parse as parse
from rltrain.config.overrides import task_overrides as task_overrides
from rltrain.config.overrides import values_of as values_of
from rltrain.config.overrides import without_secrets as without_secrets
from rltrain.config.registry import CONF, LIST_KINDS, SINGLE_KINDS, Registry
from rltrain.errors import UserError, unknown


def prepare(overrides: Sequence[str]) -> Registry:
    """Load the plugins that the overrides name, and show them to Hydra, which composes next."""
    folders = [Path(item.partition("=")[2]) for item in overrides if item.startswith(f"{arguments.CONFIG_DIR}=")]
    parsed = [parse(override) for override in overrides if not override.startswith(f"{arguments.CONFIG_DIR}=")]
    files = [file for override in parsed if override.key_or_group == "plugins" for file in _plugin_files(override)]
    registry = Registry([re.sub(r"^.+\.py(?=:|$)", lambda path: str(Path(path[0]).resolve()), file) for file in files])
    for override in parsed:
        if override.key_or_group in LIST_KINDS:
            for names in filter(lambda value: isinstance(value, list), values_of(override)):
                for name in (name for name in names if names.count(name) > 1):
                    raise UserError(f"{override.input_line} lists {name} twice. Each option can run once.")
    source.install(registry, folders)
    return registry


def compose(given: Sequence[arguments.Argument]) -> DictConfig:
    registry = prepare(lines := arguments.expand(given))
    overrides = [line for line in lines if not line.startswith(f"{arguments.CONFIG_DIR}=")]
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
    if not above and error.key == "experiment":
        return UserError(
            "That experiment file needs `# @package _global_` as its first line, or its folder in --config-dir."
        )
    nearest = unknown("setting", str(error.key), (name for name in known if name not in ("name", "usual")), hint=hint)
    return UserError(str(nearest).replace(" '", f" '{above}"))


def _plugin_files(override: Override) -> list[str]:
    values = values_of(override)
    if len(values) != 1 or not isinstance(values[0], list):
        raise UserError(f"plugins takes one list, as in plugins=[my_plugin.py], not {override.input_line}.")
    return [str(file) for file in values[0]]
