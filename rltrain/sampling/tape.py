"""A log of observations in their order of arrival, and its cutting into `Episodes`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.episodes.views import take
from rltrain.protocols import Arrivals, Transition
from rltrain.trees import Tree, as_arrays, assign, blank_rows, branches, leaves, tree_map

_NO_HORIZON = 2**62


class Tape:
    """Each row is an observation, the reward that led to it, and the policy's answer. Appending is slice assignment."""

    def __init__(
        self,
        columns: Mapping[str, Tree],
        *,
        slots: int,
        lookback: int,
        soft_horizon: int | None = None,
        first_id: int = 0,
    ) -> None:
        marks = {"slots": np.int16 if slots < 2**15 else np.int32, "terminated": bool, "truncated": bool, "old": bool}
        self.columns = dict(columns)
        self.marks = {name: np.zeros(0, dtype) for name, dtype in marks.items()}
        self.size = 0
        self.newest = slice(0, 0)
        """The rows of the latest arrivals."""
        self._lookback, self._soft_horizon = lookback, soft_horizon
        self._ids = first_id + np.arange(slots)
        self._times = np.zeros(slots, np.int64)
        self._finals = np.zeros(0, np.int64)
        """After `extend`, the row before which each of the last rows arrived."""
        self._plan: tuple[object, CutPlan] | None = None

    def append(self, arrivals: Arrivals) -> None:
        rows = self.newest = self._claim(len(arrivals.slots))
        marks = self.marks
        assign(self.columns["obs"], rows, arrivals.obs)
        self.columns["rewards"][rows] = arrivals.rewards
        marks["slots"][rows] = arrivals.slots
        marks["terminated"][rows] = arrivals.terminated
        marks["truncated"][rows] = arrivals.truncated

    def extend(self, answers: Mapping[str, Tree], steps: Transition) -> None:
        """Many ticks of all slots, as [ticks * slots, ...]. Final observations go last, so only a cut may follow."""
        count = len(self._ids)
        ended = np.flatnonzero(steps.terminated | steps.truncated)
        rows, finals = self._claim(len(steps.rewards)), self._claim(len(ended))
        columns, marks = self.columns, self.marks
        for name, values in answers.items():
            assign(columns[name], slice(rows.start - count, rows.stop - count), values)
        assign(columns["obs"], rows, steps.obs)
        assign(columns["obs"], finals, take(steps.final_obs, ended))
        columns["rewards"][rows], columns["rewards"][finals] = steps.rewards, steps.rewards[ended]
        marks["slots"][rows].reshape(-1, count)[:], marks["slots"][finals] = np.arange(count), ended % count
        marks["terminated"][rows] = marks["truncated"][rows] = False
        marks["terminated"][finals] = terminated = steps.terminated[ended]
        marks["truncated"][finals] = ~terminated
        self.newest, self._finals = slice(rows.stop - count, rows.stop), rows.start + ended

    def _claim(self, count: int) -> slice:
        rows = slice(self.size, self.size + count)
        if rows.stop > len(self.marks["slots"]):
            self._reserve(rows.stop + rows.stop // 4 + 64)
        self.size = rows.stop
        return rows

    def cut(self, policy: str) -> tuple[Episodes, CutPlan]:
        """The steps since the last cut, in new arrays. What open episodes still need moves to the tape's start."""
        plan = self._current_plan()
        columns = {}
        for name, column in self.columns.items():
            columns[name] = _take_then_keep(column, plan.reward_rows if name == "rewards" else plan.rows, plan.kept)
        episodes = Episodes(
            columns=columns,
            offsets=plan.offsets,
            lookback=plan.lookback,
            ids=self._ids[plan.slots] + plan.id_offsets,
            t_started=self._times[plan.slots] * plan.continues + plan.time_offsets,
            terminated=plan.terminated,
            truncated=plan.truncated,
            policy=policy,
        )
        self._ids += plan.id_gains
        self._times = self._times * plan.unbroken + plan.time_gains
        self.marks["old"][: self.size] = False
        self.size, self._finals = len(plan.kept), self._finals[:0]
        self.newest = slice(self.size - (self.newest.stop - self.newest.start), self.size)
        for name, values in plan.kept_marks.items():
            self.marks[name][: self.size] = values
        return episodes, plan

    def _current_plan(self) -> CutPlan:
        # Short fragments mostly have the shape of the one before, and planning would cost more than stepping.
        marks = {name: values[: self.size] for name, values in self.marks.items()}
        phases = self._times % self._soft_horizon if self._soft_horizon else None
        key: tuple[Any, ...] = (
            self.newest,
            phases is None or phases.tobytes(),
            [values.tobytes() for values in marks.values()],
        )
        key += (self._finals.tobytes(),)
        if self._plan is None or self._plan[0] != key:
            phases = np.zeros_like(self._times) if phases is None else phases
            order = _by_slot(marks["slots"], self._finals)
            self._plan = (
                key,
                CutPlan(marks, order, self.newest, self._lookback, phases, self._soft_horizon or _NO_HORIZON),
            )
        return self._plan[1]

    def _reserve(self, capacity: int) -> None:
        def grown(array: Any) -> Any:
            bigger = blank_rows(array, capacity)
            bigger[: self.size] = array[: self.size]
            return bigger

        self.columns, self.marks = tree_map(grown, self.columns), tree_map(grown, self.marks)

    def state_dict(self) -> dict[str, Any]:
        arrays = [as_arrays(array[: self.size]).copy() for array in leaves((self.columns, self.marks))]
        arrays = [_plain_infos(array) if array.dtype == object else array for array in arrays]
        return {"arrays": arrays, "newest": self.newest.start, "ids": self._ids.copy(), "times": self._times}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = 0
        self._reserve(len(state["arrays"][0]))
        self.size = len(state["arrays"][0])
        for array, saved in zip(leaves((self.columns, self.marks)), state["arrays"], strict=True):
            array[:] = saved if isinstance(array, np.ndarray) else array.new_tensor(saved)
        self.newest, self._ids, self._times = slice(state["newest"], self.size), state["ids"], state["times"]


def _plain_infos(infos: np.ndarray) -> np.ndarray:
    """A checkpoint holds no objects, so it keeps those entries of an info that are data."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if type(value) in (bool, int, float, str) or isinstance(value, np.ndarray | np.generic) else None

    return np.fromiter(map(plain, infos), object, len(infos))


def _take_then_keep(column: Tree, rows: np.ndarray, kept: np.ndarray) -> Tree:
    if type(column) is np.ndarray:
        taken = column.take(rows, axis=0)
        column[: len(kept)] = column.take(kept, axis=0)
    elif branches(column) is None:
        taken, column[: len(kept)] = column[rows], column[kept]
    else:
        taken = tree_map(lambda leaf: _take_then_keep(leaf, rows, kept), column)
    return taken


def _by_slot(slots: np.ndarray, finals: np.ndarray) -> np.ndarray:
    """The rows by slot, and then by their arrival. The last rows have each arrived before one of `finals`."""
    if not len(finals):
        return np.argsort(slots, kind="stable")
    others = len(slots) - len(finals)
    arrived = np.insert(np.arange(others), finals, np.arange(others, len(slots)))
    return arrived[np.argsort(slots[arrived], kind="stable")]


class CutPlan:
    """Where the chunks lie on a tape. A *run* is one slot's rows of one episode; soft horizons split it into chunks.

    `order` has the rows by slot and time. `phases` is each slot's time modulo the soft horizon.
    """

    def __init__(
        self,
        marks: Mapping[str, np.ndarray],
        order: np.ndarray,
        newest: slice,
        lookback: int,
        phases: np.ndarray,
        horizon: int,
    ) -> None:
        slots, done = marks["slots"][order], (marks["terminated"] | marks["truncated"])[order]
        new_slot = np.ones(len(order), bool)
        new_slot[1:] = slots[1:] != slots[:-1]
        begins = np.flatnonzero(new_slot | np.roll(done, 1))
        ends = np.append(begins, len(order))[1:] - 1
        starts = begins + np.add.reduceat(marks["old"][order], begins, dtype=np.int64)
        run_slots, steps, continues, ended = slots[begins].astype(np.int64), ends - starts, new_slot[begins], done[ends]

        # Chunks: the pieces of each run between soft horizons.
        phase = phases[run_slots] * continues
        pieces = np.where(steps > 0, (phase + steps - 1) // horizon + 1, 0)
        run = np.repeat(np.arange(len(begins)), pieces)
        boundary = concatenated_ranges(np.zeros_like(pieces), pieces) * horizon - phase[run]
        self.time_offsets = np.maximum(boundary, 0)
        first, last = starts[run] + self.time_offsets, np.minimum(starts[run] + boundary + horizon, ends[run])
        self.slots, self.continues = run_slots[run], continues[run]
        self.lookback = np.minimum(first - begins[run], lookback)
        self.terminated, self.truncated = marks["terminated"][order[last]], marks["truncated"][order[last]]
        closes = done[last] | (last == starts[run] + boundary + horizon)
        self.closed, self.left_open = np.flatnonzero(closes), np.flatnonzero(~closes)
        """The chunks with which a reported episode ends, and the others."""
        self.opens_slot, self.open_slots = self.continues & (self.time_offsets == 0), self.slots[self.left_open]
        sizes = self.lookback + last - first + 1
        self.offsets = np.append(0, sizes.cumsum())
        positions = concatenated_ranges(first - self.lookback, sizes)
        self.rows = order[positions]
        self.reward_rows = order[np.minimum(positions + 1, np.repeat(last, sizes))]
        self.bounds = np.stack([self.offsets[:-1] + self.lookback, self.offsets[1:] - 1], axis=1).ravel()
        """Each chunk's first step and final observation, as rows of the `Episodes`."""

        # An id grows by the number of slots at each end, so no two slots ever share one.
        earlier_runs = np.arange(len(begins)) - np.maximum.accumulate(np.arange(len(begins)) * continues)
        self.id_offsets = earlier_runs[run] * len(phases)
        ends_in_slot = np.bincount(run_slots[ended], minlength=len(phases))
        self.id_gains, self.unbroken = ends_in_slot * len(phases), ends_in_slot == 0
        self.time_gains = np.bincount(run_slots[~ended], steps[~ended], len(phases)).astype(np.int64)

        carried = np.minimum(ends - begins, lookback)[~ended]
        old = np.zeros(len(order), bool)
        old[order[concatenated_ranges(ends[~ended] - carried, carried)]] = True
        keep = old.copy()
        keep[order[ends[~ended]]] = keep[newest] = True
        self.kept = np.flatnonzero(keep)
        self.kept_marks = {name: values[self.kept] for name, values in marks.items()} | {"old": old[self.kept]}
