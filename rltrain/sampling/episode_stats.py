"""Returns, lengths and info metrics of episodes that span fragments."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError, unknown
from rltrain.sampling.summaries import LABELS
from rltrain.sampling.tape import CutPlan
from rltrain.trees import flattened

_REDUCTIONS = ("last", "sum", "mean")


def info_metrics(named: Mapping[str, Any]) -> dict[str, str]:
    """`metrics.info` as dotted keys with their reductions."""
    flat = flattened(named)
    for key, value in flat.items():
        if value not in _REDUCTIONS:
            raise unknown(f"metrics.info.{key}", str(value), _REDUCTIONS)
        if key in ("return", "length", *LABELS):
            raise UserError(f"metrics.info.{key} would hide the built-in episode metric. Rename that info key.")
    return flat


def read_info(info: Mapping[str, Any], key: str, missing: float) -> Any:
    """The entry at a dotted key, which may be nested."""
    if key in info:
        return missing if info[key] is None else info[key]
    outer, _, inner = key.partition(".")
    return read_info(info[outer], inner, missing) if isinstance(info.get(outer), Mapping) else missing


class EpisodeStats:
    def __init__(self, seats: np.ndarray, metrics: Mapping[str, str], soft_horizon: int | None) -> None:
        """`seats` has the env and the agent's number of each slot."""
        self._seats, slots = seats, len(seats)
        self._metrics, self._soft_horizon = metrics, soft_horizon
        self._carried = {"return": np.zeros(slots)}
        self._carried |= {f"{part} {key}": np.zeros(slots) for key in metrics for part in ("total", "count")}

    def add(self, episodes: Episodes, plan: CutPlan) -> dict[str, np.ndarray] | None:
        """Take the columns `metric.<key>` out of the chunks, and return the episodes that ended, if any did."""
        returns = self._carry("return", _chunk_sums(episodes.columns["rewards"], plan), plan)
        values = {key: self._reduce(key, episodes.columns.pop(f"metric.{key}"), plan) for key in self._metrics}
        if not len(plan.closed):
            return None
        lengths = episodes.t_started + episodes.lengths
        if self._soft_horizon:
            lengths = (lengths - 1) % self._soft_horizon + 1
        env, agent = self._seats[plan.slots].T
        results = {"return": returns, "length": lengths, "env": env, "agent": agent, "id": episodes.ids, **values}
        # In order of time, so that "the latest episodes" are not those of the last envs.
        closed = plan.closed[np.argsort(plan.rows[plan.offsets[plan.closed + 1] - 1])]
        return {name: column[closed] for name, column in results.items()}

    def _reduce(self, key: str, column: np.ndarray, plan: CutPlan) -> np.ndarray:
        # A step's info comes with the observation after it.
        values = np.append(column[1:], np.nan)
        known = ~np.isnan(values)
        counts = _chunk_sums(known, plan)
        if self._metrics[key] == "last":
            latest = np.maximum.accumulate(np.arange(len(values)) * known)[plan.bounds[1::2] - 1]
            totals = self._carry(f"total {key}", np.where(counts > 0, values[latest], 0), plan, add=counts == 0)
        else:
            totals = self._carry(f"total {key}", _chunk_sums(np.where(known, values, 0), plan), plan)
        counts = self._carry(f"count {key}", counts, plan)
        totals = totals / np.maximum(counts, 1) if self._metrics[key] == "mean" else totals
        return totals if self._metrics[key] == "sum" else np.where(counts > 0, totals, np.nan)

    def _carry(self, name: str, values: np.ndarray, plan: CutPlan, add: np.ndarray | None = None) -> np.ndarray:
        """Add what each slot's first chunk inherits, and keep what its last chunk leaves open."""
        carried = self._carried[name]
        totals = values + carried[plan.slots] * (plan.opens_slot if add is None else plan.opens_slot & add)
        carried[plan.slots[plan.closed]] = 0
        carried[plan.open_slots] = totals[plan.left_open]
        return totals

    def state_dict(self) -> dict[str, Any]:
        return {name: values.copy() for name, values in self._carried.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._carried = dict(state)


def _chunk_sums(column: np.ndarray, plan: CutPlan) -> np.ndarray:
    return np.add.reduceat(column, plan.bounds, dtype=np.float64)[::2]
