"""Finds the episodes in rows of steps, and how each one ended."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rltrain.datasets.columns import FLAGS
from rltrain.datasets.table import Table
from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.episodes.packing import offsets_of
from rltrain.trees import Tree, leaves, tree_map

Steps = dict[str, Tree]
"""Columns by role, with episode ids as numbers, and each row's `file` and `place`."""

_END_FLAGS = (*FLAGS, "restarted")  # the last is made from `start`, where no other column marks the ends


def select(rows: Steps, which: np.ndarray) -> Steps:
    """The rows at some indices. A run of them from the first row on needs no copy."""
    if len(which) and which[-1] == len(which) - 1 and (np.diff(which) == 1).all():
        return tree_map(lambda leaf: leaf[: len(which)], rows)
    return tree_map(lambda leaf: leaf.take(which, axis=0), rows)


class Assembler:
    """Turns rows into `Episodes`, and tallies whatever it had to assume."""

    def __init__(self, tables: Sequence[Table], time_limit: int | None) -> None:
        self._tables, self._time_limit = tables, time_limit
        self._episodes = 0
        self._tally: Counter[str] = Counter()
        self._doubtful_lengths: Counter[int] = Counter()

    def unfinished(self, rows: Steps) -> np.ndarray:
        """Which rows, of data without episode ids, belong to an episode that later rows may continue."""
        if "env" not in rows:
            ends = self._ends(rows)
            return np.arange(len(ends)) > np.flatnonzero(ends).max(initial=-1)
        order = np.argsort(rows["env"], kind="stable")
        by_env = select(rows, order)
        ends = self._ends(by_env)
        ends[:-1] &= (np.diff(by_env["env"]) == 0) | end_flags(by_env)[:-1]
        if "restarted" in rows:
            rows["restarted"][order] = by_env["restarted"]
        last_ends = np.full(by_env["env"][-1] + 1, -1)
        np.maximum.at(last_ends, by_env["env"][ends], order[ends])
        return np.arange(len(ends)) > last_ends[rows["env"]]

    def unflagged(self, rows: Steps) -> np.ndarray:
        """Which rows, of data with episode ids, belong to an episode whose end flag is still to come."""
        return ~np.isin(rows["episode"], rows["episode"][end_flags(rows)])

    def assemble(self, rows: Steps) -> Episodes:
        """The rows must hold whole episodes. These come in the order of their first rows."""
        order = np.arange(len(rows["file"]))
        if "episode" in rows:
            order = np.lexsort([rows[key] for key in ("step", "file", "episode") if key in rows])
            rows = select(rows, order)
            self._check_one_env(rows)
        elif "env" in rows:
            rows = select(rows, order := np.argsort(rows["env"], kind="stable"))
        last = np.append(np.flatnonzero(self._ends(rows)[:-1]), len(order) - 1)
        lengths = np.diff(last, prepend=-1)
        by_appearance = np.argsort(order[last - lengths + 1])
        last, lengths = last[by_appearance], lengths[by_appearance]
        terminated = self._terminated(rows, last, lengths)
        if "next_obs" in rows:
            self._count_shifted(rows, last[~terminated & end_flags(rows)[last]])
            return self._pack(rows, last, lengths, terminated)
        # Nothing is known to follow an episode's last row. That matters only where the value after it is not 0.
        self._tally["final rows"] += int((~terminated).sum())
        steps = lengths - ~terminated
        self._tally["stepless"] += int((steps == 0).sum())
        return self._pack(rows, (last - ~terminated)[steps > 0], steps[steps > 0], terminated[steps > 0])

    def _ends(self, rows: Steps) -> np.ndarray:
        """Whether each row is known to be its episode's last."""
        new_file = np.diff(rows["file"]) != 0
        key = "episode" if "episode" in rows else "env"
        others = np.diff(rows[key]) != 0 if key in rows else np.zeros_like(new_file)
        if "restarted" in rows:
            rows["restarted"][:-1] |= rows["start"][1:] & ~others & ~new_file
        ends = end_flags(rows)
        inner = ends[:-1]
        inner |= others
        if "start" in rows:
            inner |= rows["start"][1:]
        if "step" in rows:
            jumps = np.diff(rows["step"])
            restarts = new_file if "episode" in rows else new_file | (jumps <= 0)
            self._check_steps(rows, ~inner & ~restarts & (jumps != 1))
            inner |= jumps != 1
        if "next_obs" in rows:
            inner |= ~_leads_on(rows, slice(None, -1), slice(1, None))
        elif "step" not in rows and not (self._tables[0].unique_ids and "episode" in rows):
            inner |= new_file
        if self._time_limit and _one_flag(rows) and rows.keys().isdisjoint(("episode", "step", "next_obs", "start")):
            index = np.arange(len(ends))
            starts = np.maximum.accumulate(np.where(np.append(True, inner), index, 0))
            ends |= (index - starts + 1) % self._time_limit == 0
        return ends

    def _check_one_env(self, rows: Steps) -> None:
        """Envs that each count their own episodes share ids, and the sign of that is an id that outlasts its end."""
        config = self._tables[0].config
        if not config.by_env or "env" in config.columns or "step" in rows:
            return
        bad = end_flags(rows)[:-1] & (np.diff(rows["episode"]) == 0) & (np.diff(rows["file"]) == 0)
        if bad.any():
            row = bad.argmax() + 1
            raise self._tables[rows["file"][row]].error(
                "its episode id has already ended. If several envs wrote the log, name the column that tells them "
                "apart: dataset.columns.env=NAME. If an id can span several episodes, pass dataset.by_env=false.",
                rows["place"][row],
            )

    def _check_steps(self, rows: Steps, bad: np.ndarray) -> None:
        if bad.any():
            row = bad.argmax() + 1
            raise self._tables[rows["file"][row]].error(
                f"step {rows['step'][row]} follows step {rows['step'][row - 1]} of its episode, so a row is missing "
                "or repeated. Correct that, name the column that tells several envs apart with dataset.columns.env, "
                "or take the rows in the file's order with dataset.columns.step=null.",
                rows["place"][row],
            )

    def _terminated(self, rows: Steps, last: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        marked = end_flags(rows)[last]
        if "terminated" in rows:
            terminated = rows["terminated"][last]
        else:
            terminated = marked & ~rows["truncated"][last] if "truncated" in rows else marked
        at_limit = np.zeros_like(marked)
        if _one_flag(rows):
            at_limit = lengths == self._time_limit
            terminated = terminated & ~at_limit
            self._tally["doubtful"] += len(last)
            self._tally["at limit"] += int(at_limit.sum())
            self._doubtful_lengths.update(lengths[terminated].tolist())
        self._tally["unmarked"] += int((~marked & ~at_limit).sum())
        return terminated

    def _count_shifted(self, rows: Steps, truncations: np.ndarray) -> None:
        """A next observation made by shifting a column is, at an episode's end, the next episode's first."""
        inner = truncations[truncations + 1 < len(rows["file"])]
        if any(leaf.dtype.kind == "f" for leaf in leaves(rows["obs"])):
            self._tally["shifted"] += int((_leads_on(rows, inner, inner + 1) & ~_leads_on(rows, inner, inner)).sum())

    def _pack(self, rows: Steps, last: np.ndarray, steps: np.ndarray, terminated: np.ndarray) -> Episodes:
        offsets, sources = offsets_of(steps + 1), concatenated_ranges(last - steps + 1, steps + 1)
        finals = offsets[1:] - 1
        sources[finals] = last if "next_obs" in rows else last + ~terminated

        def observations(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
            packed = obs.take(sources, axis=0).astype(np.result_type(obs, next_obs), copy=False)
            packed[finals] = next_obs[sources[finals]]
            return packed

        columns = {"obs": tree_map(observations, rows["obs"], rows.get("next_obs", rows["obs"]))}
        columns |= tree_map(lambda leaf: leaf.take(sources, axis=0), {key: rows[key] for key in ("actions", "rewards")})
        self._episodes += len(steps)
        return Episodes(
            columns=columns,
            offsets=offsets,
            lookback=np.zeros_like(steps),
            ids=np.arange(self._episodes - len(steps), self._episodes),
            t_started=np.zeros_like(steps),
            terminated=terminated,
            truncated=~terminated,
        )

    def assumptions(self) -> list[str]:
        tally, notes = self._tally, []
        if tally["doubtful"]:
            notes.append(self._time_limit_note())
        if tally["unmarked"]:
            notes.append(
                f"Episodes that break off without an end flag are taken as truncated: {tally['unmarked']:,} of them."
            )
        if tally["final rows"]:
            notes.append(
                "The data has no next observations, so the last row of a truncated episode serves only as its final "
                f"observation. Steps whose action and reward are therefore not used: {tally['final rows']:,}."
                + (f" Episodes that this leaves without a step: {tally['stepless']:,}." if tally["stepless"] else "")
            )
        if tally["shifted"]:
            notes.append(
                f"At {tally['shifted']:,} time limits, the next observation is the first of the following episode. "
                "If the env was reset there, leave those observations out with dataset.columns.next_obs=null."
            )
        return notes

    def _time_limit_note(self) -> str:
        note = "The data does not tell time limits from terminations. "
        if self._time_limit:
            note += f"Assumed: the {self._tally['at limit']:,} episodes of {self._time_limit} steps hit the time limit."
        else:
            note += "Assumed: there is no time limit, so every end flag is a termination."
        longest = max(self._doubtful_lengths, default=0)
        if self._doubtful_lengths[longest] > 1 and not self._tally["at limit"]:
            return (
                f"{note} But {self._doubtful_lengths[longest]:,} episodes have {longest} steps and none has more: "
                f"if that was the limit, pass dataset.time_limit={longest}."
            )
        return note if self._time_limit else f"{note} If there was one, pass env.id or dataset.time_limit."


def end_flags(rows: Steps) -> np.ndarray:
    flags = [rows[flag] for flag in _END_FLAGS if flag in rows]
    return np.logical_or.reduce([np.zeros(len(rows["file"]), bool), *flags])


def _one_flag(rows: Steps) -> bool:
    return [flag for flag in _END_FLAGS if flag in rows] in (["terminated"], ["done"], ["restarted"])


def _leads_on(rows: Steps, earlier: np.ndarray | slice, later: np.ndarray | slice) -> np.ndarray:
    """Whether the next observation of each earlier row is the observation of its later one, up to rounding."""

    def same(next_obs: np.ndarray, obs: np.ndarray) -> np.ndarray:
        next_obs, obs, axes = next_obs[earlier], obs[later], tuple(range(1, obs.ndim))
        equal = (next_obs == obs).all(axes)
        if obs.dtype.kind == "f":
            equal[~equal] = np.isclose(next_obs[~equal], obs[~equal], rtol=1e-6, atol=0).all(axes)
        return equal

    return np.logical_and.reduce(leaves(tree_map(same, rows["next_obs"], rows["obs"])))
