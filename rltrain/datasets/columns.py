"""Which columns of a file play which role."""

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.datasets.files import abridged
from rltrain.datasets.table import Block, Table
from rltrain.errors import unknown
from rltrain.trees import Tree, leaves

USUAL_NAMES = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "new_obs", "next_states", "next_state"),
    "terminated": ("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
    "truncated": ("timeouts", "timeout", "truncated", "truncateds", "truncations", "truncation"),
    "done": ("episode_terminals", "dones", "done"),
    "episode": ("episode_id", "episode", "eps_id", "episode_index"),
    "step": ("step", "timestep", "t", "step_index"),
}
FLAGS = ("terminated", "truncated", "done")
VECTORS = ("obs", "actions", "next_obs")


def find_columns(role: str, names: Sequence[str], chosen: Mapping[str, Any]) -> list[str]:
    """The columns that play a role, in order: those that `dataset.columns` chose, or else those of a usual name."""
    if role in chosen:
        found = [_named(wanted, names) for wanted in _as_list(chosen[role])]
        return [name for group in found for name in group] if all(found) else []
    usual = next(filter(None, (_named(wanted, names, vector=role in VECTORS) for wanted in USUAL_NAMES[role])), [])
    if role == "next_obs" and "obs" in chosen:
        # They must pair up with the chosen observations, column by column.
        obs = find_columns("obs", names, chosen)
        twins = [_named(f"next_{name}", names) or _named(f"{name}_next", names) for name in obs]
        return [twin[0] for twin in twins] if all(twins) else usual
    return usual


def _as_list(value: Any) -> list[str]:
    return [] if value is None else [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


@functools.lru_cache(1 << 16)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _named(wanted: str, names: Sequence[str], *, vector: bool = True) -> list[str]:
    """One column, or else the entries of a Dict, numbered columns (obs_0, obs[1]) or the matches of a pattern."""
    exact = [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]
    if exact or not vector:
        return exact
    entries = [name for name in names if _plain(name).startswith(f"{_plain(wanted)}/")]
    pattern = re.compile(re.escape(_plain(wanted)) + r"[.\[(]?([0-9]+)[\])]?")
    numbered = sorted((int(match[1]), name) for name in names if (match := pattern.fullmatch(_plain(name))))
    matching = [name for name in names if fnmatch.fnmatchcase(name.casefold(), wanted.casefold())]
    return entries or [name for _, name in numbered] or matching


class Layout:
    """One file's columns by role."""

    def __init__(self, table: Table) -> None:
        self._table, chosen = table, table.config.columns
        for role in chosen:
            if role not in USUAL_NAMES:
                raise unknown("role in dataset.columns:", role, USUAL_NAMES)
        self.roles = {role: found for role in USUAL_NAMES if (found := find_columns(role, table.names, chosen))}
        # A column that the user gave a role plays no other by its name.
        taken = {name for role in chosen for name in self.roles.get(role, ())}
        self.roles = {role: names for role, names in self.roles.items() if role in chosen or taken.isdisjoint(names)}
        self.names = list(dict.fromkeys(name for names in self.roles.values() for name in names))
        self.labels = self.roles.get("episode", [])
        self._check_complete(chosen)
        for role, names in self.roles.items():
            self._check_unambiguous(role, names)

    def _check_complete(self, chosen: Mapping[str, Any]) -> None:
        table, listing = self._table, f"The columns are: {abridged(self._table.names)}."
        for role, wanted in chosen.items():
            for name in _as_list(wanted):
                if not _named(name, table.names):
                    raise table.error(f"there is no column '{name}', which dataset.columns.{role} names. {listing}")
        required = ["obs", "actions"] + ["rewards"] * ("rewards" not in chosen)
        if self.roles.keys().isdisjoint(("terminated", "done", "episode", "step")) and "terminated" not in chosen:
            required.append("terminated")
        for role in required:
            if role not in self.roles:
                raise table.error(
                    f"the column '{USUAL_NAMES[role][0]}' is missing. {listing} If it has another name, pass "
                    f"dataset.columns.{role}={'[NAME,NAME]' if role in VECTORS else 'NAME'}."
                )

    def _check_unambiguous(self, role: str, names: list[str]) -> None:
        if len({_plain(name) for name in names}) < len(names) and role not in self._table.config.columns:
            raise self._table.error(f"two of the columns {abridged(names)} have one name. Rename or remove one.")
        if len(names) > 1 and role not in VECTORS:
            raise self._table.error(f"{role} must be one column, not {abridged(names)}. Set dataset.columns.{role}.")
        numbers = [int(match[1]) for name in names if (match := re.search(r"([0-9]+)\W?$", name)) and "/" not in name]
        if role not in self._table.config.columns and numbers and numbers[-1] - numbers[0] >= len(numbers):
            raise self._table.error(
                f"a column is missing among {abridged(names)}. If that is meant, list them in dataset.columns.{role}."
            )

    def gather(self, block: Block) -> dict[str, Tree]:
        """The block's values by role. Several columns become a vector, or a dict if they are the entries of one."""
        count = len(block.places)
        for name in self.names:
            for leaf in leaves(block.columns[name]):
                if len(leaf) != count:
                    raise self._table.error(
                        f"'{name}' has {len(leaf)} rows where there are {count} steps.",
                        block.places[min(len(leaf), count - 1)],
                    )
        rows: dict[str, Tree] = {"rewards": np.zeros(count)}
        for role, names in self.roles.items():
            values = [block.columns[name] for name in names]
            listed = _as_list(self._table.config.columns.get(role))
            groups = {name.partition("/")[0] if "/" in name and name not in listed else None for name in names}
            if len(groups) == 1 and None not in groups:
                rows[role] = _nested([name.split("/")[1:] for name in names], values)
            else:
                rows[role] = values[0] if len(names) == 1 else np.hstack([v.reshape(count, -1) for v in values])
        return rows


def _nested(paths: list[list[str]], values: list[np.ndarray]) -> Tree:
    tree: dict[str, Tree] = {}
    for (*parents, key), value in zip(paths, values, strict=True):
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
    return tree
