"""Shows the registry to Hydra as config groups.

Hydra's ConfigStore wants every option's dataclass up front, which would import every plugin for every run.
This source imports only the selected ones, and lists names without importing anything.
"""

import copy
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from rltrain.config import plain_files, sweepers
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, Plugin, Registry
from rltrain.config.schema import Settings
from rltrain.errors import UserError

_SETTINGS = "settings"
_PLAIN = re.compile(r"[^{}\\]*")  # JSON that means the same inside an interpolation
UNSET = "${oc.select:usual."
"""How the value of a key begins until the user sets it. It stands for a plugin's `usual` value, or else the default."""


def install(registry: Registry, folders: list[Path]) -> None:
    """Make the next Hydra that starts see this registry, and these folders of the user's."""
    _SearchPath.registry, _SearchPath.folders = registry, folders
    Plugins.instance().register(_SearchPath)
    Plugins.instance().register(RegistrySource)
    Plugins.instance().register(FolderSource)
    sweepers.store()  # after Hydra has found its plugins, so that an installed Optuna plugin gives way


class _SearchPath(SearchPathPlugin):
    registry: Registry
    folders: list[Path]

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("rltrain", f"rltrain://{quote(json.dumps(self.registry.files))}")
        for folder in self.registry.config_dirs[1:]:
            search_path.append("rltrain", f"plain://{folder}")
        for folder in reversed(self.folders):  # the user's presets come before rltrain's of the same name
            search_path.prepend("rltrain", f"plain://{folder}", SearchPathQuery(provider="main"))


class FolderSource(FileConfigSource):
    """A folder of configs, whose experiments may be written as plain files are."""

    def __init__(self, provider: str, path: str) -> None:
        ConfigSource.__init__(self, provider, path)

    @staticmethod
    def scheme() -> str:
        return "plain"

    def is_config(self, config_path: str) -> bool:
        return "/" in config_path and super().is_config(config_path)  # the primary config is always rltrain's

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        if not config_path.startswith("experiment/") or result.header.get("package") not in (None, "_global_"):
            return result
        values: Any = OmegaConf.to_container(result.config)
        defaults = [entry for entry in values.pop("defaults", ()) if entry != "_self_"]
        written = plain_files.read(values, None)  # paths count from the working directory, as elsewhere in Hydra
        if "plugins" in written.settings or ":" in str(list(written.selections.values())):
            raise UserError(f"{config_path} names local code, which must be loaded first. Run that file: rltrain FILE.")
        defaults += [{f"override /{group}": names} for group, names in written.selections.items()]
        node = OmegaConf.create({"defaults": [*defaults, "_self_"], **written.settings})
        return ConfigResult(result.provider, result.path, node, header={"package": "_global_"})


class RegistrySource(ConfigSource):
    """Its path names the local plugin files, so that a launcher's worker can rebuild the registry."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._registry = Registry(json.loads(unquote(self.path)))

    def __reduce__(self) -> tuple[Any, ...]:
        return RegistrySource, (self.provider, self.full_path())

    def __deepcopy__(self, memo: object) -> RegistrySource:
        return self

    @staticmethod
    def scheme() -> str:
        return "rltrain"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", *SINGLE_KINDS, *LIST_KINDS)

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") == _SETTINGS or self._plugin(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        plugin = self._plugin(config_path)
        node = _option(plugin) if plugin else copy.deepcopy(_defaults(Settings, ""))
        return ConfigResult(self.provider, self.full_path(), node, header={"package": "_global_"})

    def _plugin(self, config_path: str) -> Plugin | None:
        kind, _, name = config_path.removesuffix(".yaml").partition("/")
        plugin = self._registry.find(kind, name)
        return plugin if plugin and plugin.factory else None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "":
            return [] if results_filter == ObjectType.CONFIG else sorted(SINGLE_KINDS + LIST_KINDS)
        return [] if results_filter == ObjectType.GROUP else [p.name for p in self._registry.options(config_path)]


def _option(plugin: Plugin) -> DictConfig:
    """The option's defaults. Only a selected option has a `name`, so keys that a preset merely tuned select nothing."""
    node = OmegaConf.create()
    if plugin.brings:
        node.defaults = [{f"override /{kind}": choice} for kind, choice in plugin.brings.items()]
    for key, value in plugin.usual.items():
        OmegaConf.update(node, f"usual.{key}", value)
    settings = _defaults(plugin.config_class, plugin.prefix, name=plugin.name)  # which assigning copies
    node[plugin.kind] = {plugin.name: settings} if plugin.kind in LIST_KINDS else settings
    return node


@functools.lru_cache(maxsize=512)  # a sweep composes once for each job
def _defaults(config_class: Any, prefix: str, **first: str) -> DictConfig:
    node, typed = OmegaConf.create(first), OmegaConf.to_container(OmegaConf.structured(config_class))
    assert isinstance(typed, dict)
    for field in dataclasses.fields(config_class):
        default = typed[field.name]
        if dataclasses.is_dataclass(field.type):
            node[field.name] = _defaults(cast(Any, field.type), f"{prefix}{field.name}.")
        elif _PLAIN.fullmatch(text := json.dumps(default, default=lambda _: "{}")):
            node[field.name] = f"{UNSET}{prefix}{field.name},{text}}}"
        else:
            node[field.name] = default
            if isinstance(default, dict):
                OmegaConf.set_struct(node[field.name], False)  # `env.kwargs.size=5` needs no `+`
    return node
