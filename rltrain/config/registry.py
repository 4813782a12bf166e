"""The plugin registry. Hooks only register; the training loop calls plain objects."""

import dataclasses
import functools
import glob
import inspect
import os
import re
import sys
from annotationlib import Format, get_annotations
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

import pluggy

from rltrain.errors import UserError, unknown
from rltrain.support.imports import import_module, import_object

hookimpl = pluggy.HookimplMarker("rltrain")
"""The decorator of a plugin's hook, `rltrain_register(register)`."""

SINGLE_KINDS = ("algorithm", "buffer", "runner", "model", "env")
LIST_KINDS = ("connector", "logger", "callback")
KINDS = (*SINGLE_KINDS, *LIST_KINDS, "dataset")

_PART = re.compile(rf"(.+):({'|'.join(KINDS)})/([\w.]+)")
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@dataclass
class NoSettings:
    pass


@dataclass(frozen=True)
class Plugin:
    """One option of a group. `factory` and `config` may be `"module:name"` strings, imported when it is selected."""

    kind: str
    name: str
    factory: Any
    config: Any = NoSettings
    _: dataclasses.KW_ONLY
    package: str = ""
    brings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Options of other groups that come with this one, such as `{"buffer": "uniform"}`."""
    usual: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Other defaults for any settings, such as `{"runner.num_envs": 1}`."""
    needs: Collection[str] = ()
    """What some other selected part must give, such as `"replay"`."""
    gives: Collection[str] = ()
    actions: Collection[str] | None = None
    """The kinds of action space that it takes (see `rltrain.spaces.action_kind`); `None` for all."""

    @property
    def prefix(self) -> str:
        """Of its settings' keys."""
        return f"{self.kind}.{self.name}." if self.kind in LIST_KINDS else f"{self.kind}."

    @property
    def config_class(self) -> Any:
        return _resolve(self.config)

    def build(self, *arguments: Any) -> Any:
        return _resolve(self.factory)(*arguments)


def _resolve(target: Any) -> Any:
    return import_object(target) if isinstance(target, str) else target


def plugin_entry(kind: str, reference: str) -> str:
    """The entry of `plugins` that registers `file.py:Name` as an option of this kind."""
    module, _, name = reference.rpartition(":")
    return f"{module}:{kind}/{name}"


def _first_annotation(factory: Any) -> Any:
    function = factory.__init__ if inspect.isclass(factory) else factory
    hint = next(iter(get_annotations(function, format=Format.FORWARDREF).values()), None)
    return getattr(function, "__globals__", {}).get(hint) if isinstance(hint, str) else hint


class Register:
    """What a plugin's `rltrain_register` hook is handed."""

    def __init__(self, registry: Registry, package: str) -> None:
        self._registry, self._package = registry, package

    def __call__(self, kind: str, name: str, factory: Any, config: Any = NoSettings, **declarations: Any) -> None:
        """Add an option to a group. The declarations are the keyword fields of `Plugin`."""
        if kind not in KINDS:
            raise unknown(f"plugin kind in {self._package}:", kind, KINDS)
        if "needs" not in declarations and (base := self._registry.base_of(kind, factory)):
            declarations["needs"] = base.needs
        self._registry.add(Plugin(kind, name, factory, config, package=self._package, **declarations))

    def config_dir(self, folder: str | Path) -> None:
        """Add a folder of Hydra configs, such as `experiment/fast.yaml`."""
        root = Path(folder).resolve()
        self._registry.config_dirs.append(root)
        for path in sorted(glob.glob("*/**/*.yaml", root_dir=root, recursive=True)):
            kind, *name = path.removesuffix(".yaml").split(os.sep)
            self._registry.add(Plugin(kind, "/".join(name), None, package=self._package))


class _Hooks:
    @pluggy.HookspecMarker("rltrain")
    def rltrain_register(self, register: Register) -> None:
        """Call `register(kind, name, factory, config)` for each option."""


@functools.cache
def _hook_of(module: object, package: str) -> pluggy.HookCaller:
    """Each package has a manager of its own, so that what it registers can be told from the others'."""
    manager = pluggy.PluginManager("rltrain")
    manager.add_hookspecs(_Hooks)
    try:
        manager.register(module, package)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise UserError(f"{package} has a bad hook: {error}\nThe hook is rltrain_register(register).") from None
    return manager.hook.rltrain_register


@functools.lru_cache(1)
def _installed(*folders: tuple[str, int]) -> list[tuple[str, EntryPoint]]:
    """Finding them reads every package's metadata, so it is done again only when a folder on the path has changed."""
    entries = sorted(entry_points(group="rltrain"), key=lambda entry: (entry.name != "rltrain", entry.name))
    return [(entry.dist.name if entry.dist else entry.module, entry) for entry in entries]


class Registry:
    """Everything that installed packages and the given local files register."""

    def __init__(self, files: Sequence[str] = ()) -> None:
        self.files = list(files)
        self.config_dirs: list[Path] = []
        self.broken: dict[str, str] = {}
        """The error of each installed package that failed to import. Runs that do not use it go on."""
        self._plugins: dict[tuple[str, str], Plugin] = {}
        Register(self, "rltrain").config_dir(CONF)
        folders = filter(os.path.exists, map(os.path.abspath, sys.path))
        for package, entry in _installed(*((path, os.stat(path).st_mtime_ns) for path in folders)):
            try:
                module = entry.load()
            except Exception as error:
                self.broken[package] = f"{type(error).__name__}: {error}"
            else:
                _hook_of(module, package)(register=Register(self, package))
        for file in files:
            if entry_of_part := _PART.fullmatch(file):
                self.add(self._named_part(*entry_of_part.groups(), package=file))
            else:
                _hook_of(import_module(file), file)(register=Register(self, file))

    def base_of(self, kind: str, factory: Any) -> Plugin | None:
        """The option whose class this one is or extends. Options are compared by name, so that none is imported."""
        for base in getattr(factory, "__mro__", ()):
            for plugin in self.options(kind):
                name = plugin.factory if isinstance(plugin.factory, str) else ""
                if plugin.factory is base or f"{name}.".startswith(f"{base.__module__}:{base.__qualname__}."):
                    return plugin
        return None

    def _named_part(self, module_name: str, kind: str, name: str, *, package: str) -> Plugin:
        """A class or factory that no hook need register. It is declared as its module's hook or its base class says."""
        module, factory = import_module(module_name), import_object(f"{module_name}:{name}")
        if hasattr(module, "rltrain_register"):
            for plugin in (self if module_name in self.files else Registry([module_name])).options(kind):
                if plugin.factory is factory:
                    return dataclasses.replace(plugin, name=name, package=package)
        base = self.base_of(kind, factory) or Plugin(kind, name, None)
        candidates = [_first_annotation(factory), getattr(module, f"{name}Config", None)]
        candidates = sorted(filter(dataclasses.is_dataclass, candidates), key=lambda c: c.__module__ != module.__name__)
        if isinstance(base.factory, str) and (method := base.factory.partition(":")[2].partition(".")[2]):
            factory = getattr(factory, method)
        elif not inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters:
            factory = functools.partial(lambda make, *_: make(), factory)
        return dataclasses.replace(
            base, name=name, factory=factory, config=[*candidates, base.config][0], package=package
        )

    def add(self, plugin: Plugin) -> None:
        other = self._plugins.setdefault((plugin.kind, plugin.name), plugin)
        if other is not plugin:
            raise UserError(
                f"{other.package} and {plugin.package} both define {plugin.kind}={plugin.name}. "
                "Rename one, or uninstall one."
            )

    def options(self, kind: str | None = None) -> list[Plugin]:
        return [plugin for plugin in self._plugins.values() if kind in (None, plugin.kind)]

    def find(self, kind: str, name: str) -> Plugin | None:
        return self._plugins.get((kind, name))

    def get(self, kind: str, name: str) -> Plugin:
        plugin = self.find(kind, name)
        if plugin is None and ":" in name:
            return self._named_part(name.rpartition(":")[0], kind, name.rpartition(":")[2], package=name)
        if plugin is None:
            hint = " ".join(f"{package} failed to import ({error})." for package, error in self.broken.items())
            raise unknown(kind, name, (option.name for option in self.options(kind)), hint=hint)
        return plugin
