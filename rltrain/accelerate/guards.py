"""Cheap tests that the Python values behind a record are still what they were."""

import linecache
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rltrain.accelerate.purity import ATOMS

MISSING: Any = object()
_MOST_SPELT_OUT = 16  # items of a container that get a test each


class Site(NamedTuple):
    """Where a value was read."""

    name: str
    file: str
    line: int
    by_plugin: bool

    @property
    def key(self) -> str:
        """It stays the same when the file is moved."""
        return f"{os.path.basename(self.file)}: {self.name}"

    def says(self, what: str) -> str:
        """`what` has a place for the value's name."""
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} {what.format(f'`{self.name}`')}" + (f": `{code}`" if code else ".")


@dataclass
class Guard:
    test: str
    """An expression, with a place for each of the `values`."""
    values: tuple[Any, ...]
    site: Site
    blank: bool = False
    """Nothing is there yet, so a write may only be filling a cache."""


class Guards:
    def __init__(self) -> None:
        self._guards: dict[Hashable, Guard] = {}

    def add(self, key: Hashable, site: Site, test: str, *values: Any, blank: bool = False) -> None:
        """The first sight of a value counts, since it comes before any write."""
        guard = self._guards.setdefault(key, Guard(test, values, site, blank))
        if site.by_plugin and not guard.site.by_plugin:
            guard.site = site

    def value(self, key: Hashable, site: Site, place: str, holders: Sequence[Any], value: Any) -> None:
        """`place` is an expression of the `holders`, numbered from 1."""
        equal = isinstance(value, (*ATOMS, tuple)) and not (value is None or type(value) is bool)
        test = f"((x := {place}) is {{0}} or same(x, {{0}}))" if equal else f"{place} is {{0}}"
        self.add(key, site, test, value, *holders, blank=value is None or value is MISSING)

    def entry(self, table: Any, key: Hashable, site: Site) -> Any:
        """Guard one entry of a dict, and return it."""
        value = dict.get(table, key, MISSING)
        if value is MISSING:
            self.add((id(table), key), site, "{1} not in {0}", table, key, blank=True)
        else:
            place = "{1}[{2}]" if type(table) is dict else "dict.get({1}, {2}, MISSING)"
            self.value((id(table), key), site, place, (table, key), value)
        return value

    def contents(self, container: Any, site: Site) -> list[Any]:
        """Guard all that a container holds, and return it."""
        items = list(dict.values(container) if isinstance(container, dict) else container)
        if isinstance(container, dict):
            self.add(id(container), site, "len({0}) == {1}", container, len(items), blank=True)
            if len(items) > _MOST_SPELT_OUT or (site.by_plugin and len(items) > 1):
                self.add((id(container), list), site, "[*{0}] == {1}", container, list(container), blank=True)
            if len(items) > _MOST_SPELT_OUT:
                self.add((id(container), all), site, "identical(dict.values({0}), {1})", container, items)
            for key in list(container) if len(items) <= _MOST_SPELT_OUT else ():
                self.entry(container, key, site)
            return [*container, *items]
        if isinstance(container, set):
            self.add(id(container), site, "{0} == {1}", container, set(container))
        elif not isinstance(container, tuple | frozenset):
            self.add(id(container), site, "len({0}) == {1}", container, len(items))
            if len(items) > _MOST_SPELT_OUT:
                self.add((id(container), all), site, "identical({0}, {1})", container, items)
            for i, item in enumerate(items) if len(items) <= _MOST_SPELT_OUT else ():
                self.value((id(container), i), site, "{1}[{2}]", (container, i), item)
        return items

    def test(self, *, by_plugin: bool = False) -> Callable[[], bool]:
        """All guards as one function, or only those of values that a plugin's own code has read."""
        return _joined([guard for guard in self._guards.values() if guard.site.by_plugin or not by_plugin])

    def sites(self) -> list[Site]:
        return [guard.site for guard in self._guards.values()]

    def broken(self) -> list[Guard]:
        return [guard for guard in self._guards.values() if not _joined([guard])()]


def _same(now: Any, then: Any) -> bool:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, but tensors treat them differently."""
    if type(now) is type(then) and isinstance(now, tuple):
        return len(now) == len(then) and all(map(_same, now, then, strict=True))
    return now is then or (type(now) is type(then) and isinstance(now, ATOMS) and repr(now) == repr(then))


def _identical(now: Iterable[Any], then: list[Any]) -> bool:
    return all(map(operator.is_, now, then))  # noqa: B912, as the length has a guard of its own


def _joined(guards: Sequence[Guard]) -> Callable[[], bool]:
    """Written out as source, a test takes about 15 ns."""
    names: dict[str, Any] = {"same": _same, "identical": _identical, "MISSING": MISSING}

    def name(value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        names[f"v{id(value)}"] = value
        return f"v{id(value)}"

    tests = "".join(f"  if not ({guard.test.format(*map(name, guard.values))}): return False\n" for guard in guards)
    errors = "(LookupError, AttributeError, ValueError)"  # it has been deleted
    exec(f"def holds():\n try:\n{tests}  return True\n except {errors}: return False", names)
    return names["holds"]
