"""Follows a name to its value, and guards every lasting place on the way.

An object lasts if it was reached from the recorded function or from a global. All others were made during the call.
"""

import functools
import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rltrain.accelerate import purity
from rltrain.accelerate.guards import MISSING, Guards, Site
from rltrain.accelerate.reads import Item

_LARGEST_ARRAY = 2**20  # bytes, which are compared at every call
_MEMOIZED = type(functools.cache(len))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_UNKNOWN: Any = object()


class Hookless:
    """True while these layers and weights have no hooks. They are looked at only when some hook has been made."""

    def __init__(self) -> None:
        self.tables: dict[int, dict[Any, Any]] = {}
        self.weights: list[Tensor] = []
        self._made = -1

    def __bool__(self) -> bool:
        if self._made != RemovableHandle.next_id:
            if any(self.tables.values()) or any(weight._backward_hooks for weight in self.weights):
                return False
            self._made = RemovableHandle.next_id
        return True


class Reach:
    def __init__(self) -> None:
        self.guards = Guards()
        self.refusal: str | None = None
        self.functions: set[types.CodeType] = set()
        self.tensors: dict[int, tuple[Tensor, Site]] = {}
        self._lasting: dict[int, Any] = {}
        self._used: set[tuple[int, bool]] = set()
        # Where an attribute is read from a value with no name, any object that was handed around may be meant.
        self._handed_around: list[Any] = []
        self._loose_names: dict[tuple[str, bool], Site] = {}
        self.hookless = Hookless()
        self.resting: set[int] = set()

    def lasts(self, value: Any) -> bool:
        return id(value) in self._lasting or isinstance(value, type | types.ModuleType)

    def keep(self, value: Any) -> Any:
        return self._lasting.setdefault(id(value), value)

    def refuse(self, site: Site, what: str) -> None:
        self.refusal = self.refusal or site.says(what)

    def follow(self, value: Any, steps: Sequence[str | Item], site: Site, *, writes: bool = False) -> None:
        for i, step in enumerate(steps):
            value = self._item(value, step.key, site) if isinstance(step, Item) else self._attribute(value, step, site)
            if value is _UNKNOWN or value is MISSING:
                for later in steps[i + 1 :]:
                    self.anywhere(later, site, writes=writes)
                return
        if not writes and self.lasts(value):
            self.use(value, site)

    def anywhere(self, name: str | Item, site: Site, *, writes: bool) -> None:
        if isinstance(name, Item):  # all of a container that was handed around is guarded
            return
        known = self._loose_names.get((name, writes))
        if known is None or site.by_plugin > known.by_plugin:
            self._loose_names[name, writes] = site
            for value in list(self._handed_around):
                self._look_for(name, writes, value, site)

    def whole(self, value: Any, site: Site) -> None:
        """All attributes of an object are read."""
        if self.lasts(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
            self.use(vars(value), site)

    def called(self, module: nn.Module, site: Site) -> None:
        """What `nn.Module.__call__` reads."""
        self.follow(module, ["forward"], site)
        for name in _HOOKS:
            for table in (vars(module)[name], getattr(nn.modules.module, f"_global{name}")):
                if table:
                    self.use(table, site)
                else:
                    self.hookless.tables[id(table)] = table

    def use(self, value: Any, site: Site) -> None:
        """A lasting value goes where it cannot be followed by name: into a call, a loop or an operator."""
        if (isinstance(value, purity.CONSTANTS) and not hasattr(value, "_value_")) or value is MISSING:
            return
        if (id(value), site.by_plugin) in self._used:
            return
        self._used.add((id(self.keep(value)), site.by_plugin))
        for part in self._parts(value, site):
            self.use(part, site)
        if isinstance(value, type | types.ModuleType) or (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
            self._handed_around.append(value)
            for (name, writes), where in list(self._loose_names.items()):
                self._look_for(name, writes, value, where)

    def _parts(self, value: Any, site: Site) -> Iterator[Any]:
        """Guard what can be seen of a value without naming an attribute, and yield what comes with it."""
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), (value, site))
            yield value._backward_hooks
        elif isinstance(value, np.ndarray):
            if value.dtype.hasobject or value.nbytes > _LARGEST_ARRAY:
                self.refuse(site, "reads {}, an array that is too large to watch; keep it in a buffer")
            else:
                now = (value.shape, value.dtype, value.tobytes())
                self.guards.add(id(value), site, "({0}.shape, {0}.dtype, {0}.tobytes()) == {1}", value, now)
        elif type(value) in _WRAPPERS:
            yield from (getattr(value, name) for name in _WRAPPERS[type(value)])
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value, site)
        elif isinstance(value, _MEMOIZED):
            # It refers to its function and its dict of results, or with a maxsize to a dict of links and each result.
            for part in (part for part in gc.get_referents(value) if part is not vars(value)):
                held = self.guards.contents(part, site) if type(part) is dict else [part]
                yield from (item for item in held if purity.package_of(type(item).__module__) != "functools")
        elif isinstance(value, purity.NATIVE_FUNCTIONS):
            if not purity.is_pure(value):
                self.refuse(site, "calls {}, whose result or effect cannot be followed")
            yield getattr(value, "__self__", None)
        elif isinstance(value, type):
            if not all(map(purity.is_pure, purity.native_bases(value))):
                self.refuse(site, "uses {}, whose state cannot be followed")
        elif not isinstance(value, types.ModuleType):
            if _is_native(value):
                self.refuse(site, f"uses {{}}, a {type(value).__name__} whose state cannot be followed")
            if isinstance(value, purity.CONTAINERS):
                yield from self.guards.contents(value, site)

    def _function_parts(self, function: types.FunctionType, site: Site) -> Iterator[Any]:
        code = function.__code__
        self.functions.add(code)
        library = purity.is_library(function.__globals__.get("__name__"))
        if library and purity.package_of(function.__module__) in ("torch", "numpy") and not purity.is_pure(function):
            self.refuse(site, "calls {}, whose result or effect cannot be followed")
        if not library:
            self.guards.value((id(function), "code"), site._replace(by_plugin=False), "{1}.__code__", [function], code)
            for name in ("__defaults__", "__kwdefaults__"):
                if (defaults := getattr(function, name)) is not None:
                    self.guards.value((id(function), name), site, f"{{1}}.{name}", [function], defaults)
                    yield defaults
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for content in gc.get_referents(cell) if name != "__class__" else ():
                where = Site(name, code.co_filename, code.co_firstlineno, not library)
                self.guards.value(id(cell), where, "{1}.cell_contents", [cell], self.keep(content))
                if library:  # a decorator, say, whose own code is not followed
                    yield content

    def _look_for(self, name: str, writes: bool, value: Any, site: Site) -> None:
        cls = value if isinstance(value, type) else type(value)
        if (writes and site.by_plugin) or _in_class(cls, name) or _table_with(value, name) is not None:
            self.follow(value, [name], site)

    def _item(self, container: Any, key: Any, site: Site) -> Any:
        lasts = self.lasts(container)
        if type(container) is dict and key in container:
            return self.keep(self.guards.entry(container, key, site)) if lasts else container[key]
        if lasts:
            self.use(container, site)
        return _UNKNOWN

    def _attribute(self, holder: Any, name: str, site: Site) -> Any:
        lasts = self.lasts(holder) and not (name == "training" and id(holder) in self.resting)
        if isinstance(holder, types.ModuleType):
            if purity.is_library(holder.__name__) and not holder.__name__.startswith("torch.backends"):
                return self.keep(getattr(holder, name, MISSING))
            return self.keep(self.guards.entry(vars(holder), name, site))
        if isinstance(holder, type):
            value = self._class_attribute(holder, name, site, even_absent=True)
            return self._run_by(value, site) if hasattr(type(value), "__get__") else value
        inherited = self._class_attribute(type(holder), name, site)
        if isinstance(inherited, types.MemberDescriptorType) and not _is_native(holder):
            value = getattr(holder, name, MISSING)
            if lasts:
                self.guards.value((id(holder), name), site, "getattr({1}, {2}, MISSING)", [holder, name], value)
            return self.keep(value) if lasts else value
        if (table := _table_with(holder, name)) is not None and not hasattr(type(inherited), "__set__"):
            return self.keep(self.guards.entry(table, name, site)) if lasts else table[name]
        if lasts and name == "grad" and isinstance(holder, Tensor):
            self.guards.value((id(holder), name), site, "{1}.grad", [holder], holder.grad)
            return self.keep(holder.grad)
        native = isinstance(holder, (Tensor, *purity.CONTAINERS)) or _is_native(holder)
        if lasts and native:
            self.use(holder, site)
        fixed = native or (isinstance(inherited, types.FunctionType) and purity.is_library(inherited.__module__))
        if lasts and hasattr(holder, "__dict__") and (inherited is MISSING or name == "forward" or not fixed):
            self.guards.entry(vars(holder), name, site)  # it is absent, and might be set
            for registry in _registries(holder) if inherited is MISSING else ():
                self.guards.entry(registry, name, site)
        if name in ("__dict__", "__reduce_ex__", "__getstate__", "__getattribute__"):
            self.whole(holder, site)
            return _UNKNOWN
        if native and isinstance(inherited, purity.NATIVE_FUNCTIONS):
            return _UNKNOWN
        return self._run_by(inherited, site) if hasattr(type(inherited), "__get__") else inherited

    def _run_by(self, descriptor: Any, site: Site) -> Any:
        """A method or a property. Its code is followed when it runs."""
        if isinstance(descriptor, (types.FunctionType, *purity.NATIVE_FUNCTIONS, *_WRAPPERS, _MEMOIZED)):
            self.use(descriptor, site)
        return _UNKNOWN

    def _class_attribute(self, cls: type, name: str, site: Site, *, even_absent: bool = False) -> Any:
        owners = _in_class(cls, name)
        # A class before the first owner may gain the name, and `super()` reaches those after it.
        for base in cls.__mro__ if (owners or even_absent) and not purity.is_library(cls.__module__) else ():
            if not purity.is_library(base.__module__) and (not owners or base in owners or issubclass(base, owners[0])):
                value = vars(base).get(name, MISSING)
                if value is MISSING:
                    self.guards.add((id(base), name), site, "{1} not in {0}", vars(base), name, blank=True)
                else:
                    self.guards.value((id(base), name), site, "{1}[{2}]", [vars(base), name], self.keep(value))
        return self.keep(vars(owners[0])[name]) if owners else MISSING


def _is_native(value: Any) -> bool:
    return bool(purity.native_bases(value.__class__))


def _in_class(cls: type, name: str) -> list[type]:
    return [base for base in cls.__mro__ if name in vars(base)]


def _table_with(holder: Any, name: str) -> dict[str, Any] | None:
    """The dict in which an object keeps an attribute of its own."""
    if isinstance(holder, type) or not _in_class(type(holder), "__dict__"):
        return None
    own = object.__getattribute__(holder, "__dict__")
    return next((table for table in (own, *_registries(holder)) if name in table), None)


def _registries(holder: Any) -> list[dict[str, Any]]:
    keys = ("_parameters", "_buffers", "_modules") if isinstance(holder, nn.Module) else ()
    return [vars(holder)[key] for key in keys if key in vars(holder)]
