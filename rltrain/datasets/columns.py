"""Finds columns by their names."""

import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.spaces import Dict, Space

USUAL_NAMES = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "new_obs", "next_states", "next_state"),
    "terminated": ("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
    "truncated": ("timeouts", "timeout", "truncated", "truncateds", "truncations", "truncation"),
    "done": ("episode_terminals", "dones", "done"),
    "start": ("episode_starts", "episode_start", "is_first"),
    "env": (
        *(f"{stem}{end}" for stem in ("env", "environment", "worker") for end in ("_id", "_index", "_idx", "_num", "")),
        "actor_id",
        "agent_id",
    ),
    "episode": ("episode_id", "episode", "eps_id", "episode_index", "episode_idx", "episode_num", "ep_id", "ep"),
    "step": ("step", "timestep", "t", "step_index"),
}
FLAGS = ("terminated", "truncated", "done")
VECTORS = ("obs", "actions", "next_obs")


def find_columns(role: str, names: Sequence[str], chosen: Mapping[str, Any]) -> list[str]:
    """The columns that play a role, in order: those that `dataset.columns` chose, or else those of a usual name."""
    if role in chosen:
        found = [named(wanted, names) for wanted in as_list(chosen[role])]
        return [name for group in found for name in group] if all(found) else []
    if role == "env":  # a worker's number and an env's number name one env together
        return [name for wanted in USUAL_NAMES[role] for name in named(wanted, names, vector=False)]
    usual = next(filter(None, (named(wanted, names, vector=role in VECTORS) for wanted in USUAL_NAMES[role])), [])
    if role == "next_obs" and "obs" in chosen:
        # They must pair up with the chosen observations, column by column.
        obs = find_columns("obs", names, chosen)
        forms = ("next_{}", "{}_next", "next.{}", "new_{}")
        twins = [next(filter(None, (named(form.format(name), names) for form in forms)), []) for name in obs]
        return [twin[0] for twin in twins] if all(twins) else usual
    return usual


def as_list(value: Any) -> list[str]:
    if isinstance(value, Mapping | list | tuple):
        return [name for item in (value.values() if isinstance(value, Mapping) else value) for name in as_list(item)]
    return [] if value is None else [str(value)]


def by_key(space: Space, names: Sequence[str], prefixes: Sequence[str]) -> dict[str, Any] | None:
    """The columns of each entry of a Dict space, if all have some that are named after it, as soc or obs.soc."""
    if not isinstance(space, Dict):
        return None
    entries: dict[str, Any] = {}
    for key, part in space.items():
        stems = [f"{prefix}{mark}{key}" if prefix else key for prefix in prefixes for mark in "_./"]
        found = (by_key(part, names, [stem]) if isinstance(part, Dict) else named(stem, names) for stem in stems)
        entries[key] = next(filter(None, found), None)
    return entries if all(entries.values()) else None


@functools.lru_cache(1 << 16)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def named(wanted: str, names: Sequence[str], *, vector: bool = True) -> list[str]:
    """One column, or else the entries of a Dict, numbered columns (obs_0, obs[1]) or the matches of a pattern."""
    exact = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
    if exact or not vector:
        return exact
    entries = [name for name in names if plain(name).startswith(f"{plain(wanted)}/")]
    pattern = re.compile(re.escape(plain(wanted)) + r"[.\[(]?([0-9]+)[\])]?")
    numbered = sorted((int(match[1]), name) for name in names if (match := pattern.fullmatch(plain(name))))
    matching = [name for name in names if fnmatch.fnmatchcase(name.casefold(), wanted.casefold())]
    return entries or [name for _, name in numbered] or matching
