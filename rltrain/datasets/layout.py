"""Which columns of a file play which role, and how they join into vectors and dicts."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rltrain.datasets.columns import USUAL_NAMES, VECTORS, as_list, by_key, find_columns, named, plain
from rltrain.datasets.files import abridged
from rltrain.datasets.table import Block, Table
from rltrain.errors import unknown
from rltrain.trees import Tree, leaves

if TYPE_CHECKING:
    from rltrain.spaces import Spaces

Form = list[str] | dict[str, "Form"]
"""The columns of a vector, or a form for each entry of a dict."""

_ALSO = {
    "obs": " For a Dict, pass dataset.columns.obs={KEY:NAME,KEY:NAME}.",
    "terminated": " For a flag on each episode's first row, and not its last, pass dataset.columns.start=NAME.",
}


class Layout:
    """One file's columns by role."""

    def __init__(self, table: Table, spaces: Spaces | None = None, first: Layout | None = None) -> None:
        """`first` is the layout of the dataset's first file, which sets the order of a pattern's matches."""
        self._table = table
        self._chosen = chosen = _choices(table, spaces)
        roles = {role: found for role in USUAL_NAMES if (found := find_columns(role, table.names, chosen))}
        # A column that the user gave a role plays no other by its name.
        taken = {name for role in chosen for name in roles.get(role, ())}
        self.roles = {role: names for role, names in roles.items() if role in chosen or taken.isdisjoint(names)}
        self._check_complete()
        for role, names in self.roles.items():
            self._check_unambiguous(role, names)
            if first and role in VECTORS and role in first.roles:
                self.roles[role] = self._in_order_of(first, role)
        self.names = list(dict.fromkeys(name for names in self.roles.values() for name in names))
        self.labels = self.roles.get("env", []) + self.roles.get("episode", [])
        self._forms = {
            role: _form(chosen.get(role), names) for role, names in self.roles.items() if role not in ("env", "episode")
        }
        if "next_obs" in self.roles:
            self._pair_next_obs()

    def _in_order_of(self, first: Layout, role: str) -> list[str]:
        """A pattern matches in the file's order, but a feature must have one place throughout the dataset."""
        names = self.roles[role]
        ordered = _reordered(names, first.roles[role], lambda group: list(map(plain, group)))
        if not ordered and re.search(r"[*?]", "".join(as_list(self._chosen.get(role)))):
            raise self._table.error(
                f"dataset.columns.{role} matches {abridged(names)} here, but {abridged(first.roles[role])} in "
                f"{first._table.path}. List the columns that all files have."
            )
        return ordered or names

    def _pair_next_obs(self) -> None:
        """With a column for each of the observation's, the next one takes that form."""
        obs, following, wanted = self.roles["obs"], self.roles["next_obs"], self._chosen.get("next_obs")
        if len(obs) != len(following) or isinstance(wanted, Mapping):
            return
        if as_list(wanted) != following:  # a list pairs them by position
            following = _reordered(following, obs, _distinctions) or following
        twins = dict(zip(obs, following, strict=True))
        self._forms["next_obs"] = _mapped(self._forms["obs"], lambda names: [twins[name] for name in names])

    def _check_complete(self) -> None:
        table, chosen = self._table, self._chosen
        listing = f"The columns are: {abridged(self._table.names)}."
        for role, wanted in chosen.items():
            for name in as_list(wanted):
                if not named(name, table.names):
                    raise table.error(f"there is no column '{name}', which dataset.columns.{role} names. {listing}")
        required = ["obs", "actions"] + ["rewards"] * ("rewards" not in chosen)
        ends_known = self.roles.keys() & {"terminated", "done", "start", "episode", "step"}
        if not ends_known and "terminated" not in chosen:
            required.append("terminated")
        for role in required:
            if role not in self.roles:
                raise table.error(
                    f"the column '{USUAL_NAMES[role][0]}' is missing. {listing} If it has another name, pass "
                    f"dataset.columns.{role}={'[NAME,NAME]' if role in VECTORS else 'NAME'}.{_ALSO.get(role, '')}"
                )

    def _check_unambiguous(self, role: str, names: list[str]) -> None:
        if len({plain(name) for name in names}) < len(names) and role not in self._chosen:
            raise self._table.error(f"two of the columns {abridged(names)} have one name. Rename or remove one.")
        if role == "env":
            return
        if len(names) > 1 and role not in VECTORS:
            raise self._table.error(f"{role} must be one column, not {abridged(names)}. Set dataset.columns.{role}.")
        numbers = [int(match[1]) for name in names if (match := re.search(r"([0-9]+)\W?$", name)) and "/" not in name]
        if role not in self._chosen and numbers and numbers[-1] - numbers[0] >= len(numbers):
            raise self._table.error(
                f"a column is missing among {abridged(names)}. If that is meant, list them in dataset.columns.{role}."
            )

    def gather(self, block: Block) -> dict[str, Tree]:
        """The block's values by role, but for the labels."""
        count = len(block.places)
        for name in self.names:
            for leaf in leaves(block.columns[name]):
                if len(leaf) != count:
                    problem = f"'{name}' has {len(leaf)} rows where there are {count} steps."
                    raise self._table.error(problem, block.places[min(len(leaf), count - 1)])

        def vector(names: list[str]) -> Tree:
            values = [block.columns[name] for name in names]
            if len(values) == 1:
                return values[0]
            if not all(isinstance(value, np.ndarray) for value in values):
                raise self._table.error("dicts or tuples cannot join other columns. Use {KEY:NAME} in dataset.columns.")
            return np.hstack([value.reshape(count, -1) for value in values])

        return {"rewards": np.zeros(count)} | _mapped(self._forms, vector)


def _choices(table: Table, spaces: Spaces | None) -> dict[str, Any]:
    """`dataset.columns`, and the columns that are named after the entries of a Dict space."""
    chosen = dict(table.config.columns)
    for role in chosen:
        if role not in USUAL_NAMES:
            raise unknown("role in dataset.columns:", role, USUAL_NAMES)
    for role, space in {"obs": spaces.observation, "actions": spaces.action}.items() if spaces else ():
        found = find_columns(role, table.names, chosen)
        if isinstance(chosen.get(role), Mapping) or (found and role not in chosen):
            continue
        entries = by_key(space, found if role in chosen else table.names, [*USUAL_NAMES[role], ""])
        if entries and (not found or {*found} == {*as_list(entries)}):
            chosen[role] = entries
    return chosen if table.config.by_env else chosen | {"env": None}


def _form(wanted: Any, names: list[str]) -> Form:
    """Columns form a vector, unless `wanted` is a mapping, or they are the entries of one group and not listed."""
    if isinstance(wanted, Mapping):
        return _mapped(wanted, lambda part: [name for item in as_list(part) for name in named(item, names)])
    groups = {name.partition("/")[0] if "/" in name and name not in as_list(wanted) else None for name in names}
    if len(groups) > 1 or None in groups:
        return names
    form: dict[str, Any] = {}
    for name in names:
        _, *parents, key = name.split("/")
        node = form
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = [name]
    return form


def _mapped(form: Any, change: Callable[[Any], Any]) -> Any:
    return {key: _mapped(part, change) for key, part in form.items()} if isinstance(form, Mapping) else change(form)


def _reordered(names: list[str], model: list[str], keys: Callable[[list[str]], list[str]]) -> list[str] | None:
    """The names in the order of the model's, if both have the same keys."""
    by_their_key, order = dict(zip(keys(names), names, strict=True)), keys(model)
    same = len(by_their_key) == len(names) and sorted(by_their_key) == sorted(order)
    return [by_their_key[key] for key in order] if same else None


def _distinctions(names: Sequence[str]) -> list[str]:
    """The names without the start and the end that they share."""
    start, end = (len(os.path.commonprefix([name[::way] for name in names])) for way in (1, -1))  # noqa: RUF071
    return [name[start : len(name) - end] for name in names]
