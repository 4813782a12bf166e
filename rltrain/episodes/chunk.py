"""`Chunk`: a window onto the rows of one agent, and the storage behind both episode classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np

from rltrain.episodes.values import at, filled_like, same, snapshot, stack
from rltrain.episodes.views import follows_observations
from rltrain.trees import Tree

Row = dict[str, Any]
"""Items by column name."""


def observation_row(observation: Any, infos: Any) -> Row:
    return {"obs": snapshot(observation), "infos": {} if infos is None else snapshot(infos)}


def action_row(action: Any, extra_model_outputs: Mapping[str, Any] | None) -> Row:
    row = {"actions": snapshot(action)}
    for name, output in extra_model_outputs.items() if extra_model_outputs else ():
        row[checked_output_name(name)] = snapshot(output)
    return row


@cache
def is_model_output(name: str) -> bool:
    return name not in ("actions", "rewards") and not follows_observations(name)


@cache
def _outputs_among(*names: str) -> frozenset[str]:
    return frozenset(filter(is_model_output, names))


def checked_output_name(name: str) -> str:
    if not isinstance(name, str) or not is_model_output(name):
        raise ValueError(f"{name!r} cannot name an extra model output: that takes a string which no other column uses.")
    return name


@dataclass(slots=True, eq=False)
class Chunk:
    """Rows `first` to `last` of columns that may be shared, laid out as in `Episodes`.

    A column is a tree of arrays or, while it grows, a list. Stored rows never change, and only the chunk that owns
    the lists appends to them. So a window stays valid whatever happens to the chunk it came from.
    """

    columns: dict[str, Tree]
    first: int
    """The oldest row of the lookback."""
    start: int
    last: int
    """The row of the newest observation, or -1 before the reset."""
    t_started: int
    terminated: bool
    truncated: bool
    as_arrays: bool
    """Whether sequences are read as arrays, even while the columns are lists."""
    examples: Row
    """An item for each column that may be empty, to give fill values their shape."""
    owned: bool = False

    @classmethod
    def of_lists(cls, columns: dict[str, list], *, lookback: int = 0, t_started: int = 0) -> Chunk:
        """A chunk that takes over `columns`. Those that every chunk has may be left out if they are empty."""
        columns = {"obs": [], "infos": [], "actions": [], "rewards": [], **columns}
        return cls(columns, 0, lookback, len(columns["obs"]) - 1, t_started, False, False, False, {}, owned=True)

    @property
    def steps(self) -> int:
        return max(0, self.last - self.start)

    @property
    def lookback(self) -> int:
        return self.start - self.first

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    @property
    def stores_steps(self) -> bool:
        return self.last > self.first

    @property
    def outputs(self) -> frozenset[str]:
        return _outputs_among(*self.columns)

    def positions(self, name: str) -> range:
        """Where a column has items, counted from step 0."""
        if name not in self.columns and name != "infos":
            return range(0)
        return range(self.first - self.start, self._stop(name) - self.start)

    def total_reward(self) -> float:
        return float(np.sum(self.columns["rewards"][self.start : self.start + self.steps], dtype=np.float64))

    def window(self, first: int, start: int, last: int) -> Chunk:
        """Other rows of the same columns. The end flags stay if the last row does."""
        terminated, truncated = (self.terminated, self.truncated) if last == self.last else (False, False)
        t_started = self.t_started + start - self.start
        return Chunk(self.columns, first, start, last, t_started, terminated, truncated, self.as_arrays, self.examples)

    def shared(self) -> Chunk:
        """The same rows, for someone whose changes must not show here."""
        return self.window(self.first, self.start, self.last)

    def item(self, name: str, row: int) -> Any:
        return {} if name == "infos" and name not in self.columns else at(self.columns[name], row)

    def items(self, name: str, start: int, stop: int) -> list:
        column = self.columns.get(name)
        if isinstance(column, list):
            return column[start:stop]
        return [self.item(name, row) for row in range(start, stop)]

    def arrays(self, name: str) -> Tree:
        """All the chunk's items of a column, lookback included, as a tree of arrays."""
        return self._run(name, self.first, self._stop(name), as_arrays=True)

    def observation_at(self, row: int) -> Row:
        """What the env gave at `row`: the observation and the columns that go with it."""
        return {name: self.item(name, row) for name in (*filter(follows_observations, self.columns), "infos")}

    def action_at(self, row: int) -> Row:
        """What the policy gave at `row`: the action and the extra outputs."""
        return {name: at(self.columns[name], row) for name in ("actions", *self.outputs)}

    def read_one(self, name: str, position: int | None, fill: Any, pending: Sequence[Any] = ()) -> Any:
        """The item at a position from step 0. `pending` continues the column, and anything else is `fill`."""
        stored = self.positions(name)
        if position is None or not stored.start <= position < stored.stop + len(pending):
            return fill if name == "infos" else filled_like(pending[0] if pending else self._example(name), fill)
        return self.item(name, self.start + position) if position < stored.stop else pending[position - stored.stop]

    def read(self, name: str, positions: int | Sequence[int | None], fill: Any, pending: Sequence[Any] = ()) -> Any:
        """As `read_one`, for one position or several."""
        if isinstance(positions, int):
            return self.read_one(name, positions, fill, pending)
        if isinstance(positions, range) and positions and positions.step == 1:
            stored = self.positions(name)
            if positions[0] in stored and positions[-1] in stored:
                start = self.start + positions.start
                return self._run(name, start, start + len(positions), as_arrays=self.as_arrays)
        items = [self.read_one(name, position, fill, pending) for position in positions]
        return self._stacked(name, items) if self.as_arrays and name != "infos" else items

    def check_outputs(self, names: Collection[str]) -> None:
        """Refuse steps with columns other than those of the stored steps."""
        if self.stores_steps and (given := _outputs_among(*names)) != self.outputs:
            raise ValueError(
                f"Every step needs the same extra model outputs: the stored steps have {sorted(self.outputs)}, "
                f"and the new ones {sorted(given)}."
            )

    def append(self, row: Row) -> None:
        """Add an observation, with the step that led to it unless it is the first."""
        if not self.owned or row.keys() != self.columns.keys():
            if "actions" in row:
                self.check_outputs(row)
            self._prepare_for(row if "actions" in row else ())
            implied = [name for name in self.columns if name not in row and follows_observations(name)]
            row = {name: row[name] for name in self.columns if name in row}
            row |= {name: self._implied(name, row["infos"]) for name in implied}
        columns = self.columns
        for name, item in row.items():
            columns[name].append(item)
        self.last += 1

    def check_continues_with(self, other: Chunk, whose: str = "") -> None:
        if self.t_started + self.steps != other.t_started:
            raise ValueError(
                f"The chunks{whose} do not meet: the first ends at t={self.t_started + self.steps}, "
                f"and the second starts at t={other.t_started}."
            )
        if not same(self.item("obs", self.last), other.item("obs", other.start)):
            raise ValueError(f"The chunks{whose} do not meet: they have different observations at t={other.t_started}.")
        if other.steps:
            if self.done:
                raise ValueError(f"The first chunk{whose} is done, so no steps can follow it.")
            self.check_outputs(other.columns)

    def extend(self, other: Chunk) -> None:
        """Add the steps of a chunk that `check_continues_with` has accepted."""
        if other.steps:
            self._prepare_for(other.columns)
            infos = other.items("infos", other.start + 1, other.last + 1)
            for name, column in self.columns.items():
                if name in other.columns or name == "infos":
                    column.extend(other.items(name, other.start + follows_observations(name), other._stop(name)))
                else:
                    for info in infos:
                        column.append(self._implied(name, info))
            self.last += other.steps
        self.terminated |= other.terminated
        self.truncated |= other.truncated

    def to_arrays(self) -> Chunk:
        return self._rebased({name: self.arrays(name) for name in self.columns}, as_arrays=True)

    def get_state(self) -> dict[str, Any]:
        trimmed = self._rebased(
            {name: at(column, slice(self.first, self._stop(name))) for name, column in self.columns.items()},
            as_arrays=self.as_arrays,
        )
        return {field.name: getattr(trimmed, field.name) for field in fields(self)}

    def _stop(self, name: str) -> int:
        return max(self.first, self.last + follows_observations(name))

    def _run(self, name: str, start: int, stop: int, *, as_arrays: bool) -> Any:
        if name == "infos":
            return self.items(name, start, stop)
        run = at(self.columns[name], slice(start, stop))
        return self._stacked(name, run) if as_arrays and isinstance(run, list) else run

    def _stacked(self, name: str, items: list) -> Tree:
        if items:
            return stack(items, name)
        example = self._example(name)
        return at(stack([0.0 if example is None else example], name), slice(0))

    def _example(self, name: str) -> Any:
        try:
            return at(self.columns[name], 0)
        except LookupError:
            return self.examples.get(name)

    def _implied(self, name: str, infos: Any) -> Any:
        """The next value of a column that goes with observations, where the caller has given none."""
        previous = self.columns[name][-1]
        if name == "env_t":
            return previous + 1
        return filled_like(previous, infos.get(name.removeprefix("infos."), 0))

    def _rebased(self, columns: dict[str, Tree], *, as_arrays: bool) -> Chunk:
        """This chunk over `columns`, which begin at its first row."""
        examples = self.examples if self.stores_steps else {name: self._example(name) for name in self.columns}
        rows = 0, self.lookback, self.last - self.first
        return Chunk(columns, *rows, self.t_started, self.terminated, self.truncated, as_arrays, examples)

    def _prepare_for(self, step_columns: Collection[str]) -> None:
        """Move into lists of its own, and let the first step decide which extra outputs there are."""
        if not self.owned:
            names = dict.fromkeys([*self.columns, "infos"])
            self.columns = {name: self.items(name, self.first, self._stop(name)) for name in names}
            self.first, self.start, self.last, self.owned = 0, self.lookback, self.last - self.first, True
        if step_columns and not self.stores_steps:
            kept = {name: column for name, column in self.columns.items() if not is_model_output(name)}
            self.columns = kept | {name: [] for name in filter(is_model_output, step_columns)}
