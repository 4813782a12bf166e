"""Gymnasium's vector envs spend the step after an end on the reset. It ignores the action, and its reward is 0."""

import numpy as np

from rltrain.datasets.assembly import Steps, end_flags, select
from rltrain.datasets.table import Table

_COINCIDENCE = 1e-3


class ResetRows:
    """For one pass over one file."""

    def __init__(self, table: Table, *, asking: bool) -> None:
        """Only the logs of several envs are worth `asking` about."""
        self._table, self._config = table, table.config
        self._ended = np.zeros(0, int)  # the envs whose latest row is an end
        self._after_ends = self._others = self._other_zeros = 0
        self._possible = asking and self._config.reset_rows is None

    @property
    def wanted(self) -> bool:
        return self._possible or bool(self._config.reset_rows)

    def without(self, rows: Steps, envs: np.ndarray) -> Steps:
        """The rows, less the resets if `dataset.reset_rows` says that there are some."""
        after_end, zero = self._follow_an_end(end_flags(rows), envs), rows["rewards"] == 0
        rewarded = after_end & ~zero
        if not self._config.reset_rows:
            self._possible = not rewarded.any()
            self._after_ends += int(after_end.sum())
            self._others += int((~after_end).sum())
            self._other_zeros += int((zero & ~after_end).sum())
            return rows
        if rewarded.any():
            problem = "it follows an end and has a reward, so it is no reset. Pass dataset.reset_rows=false."
            raise self._table.error(problem, rows["place"][rewarded.argmax()])
        return select(rows, np.flatnonzero(~after_end))

    def check(self) -> None:
        """At the file's end: asks if rewards of 0 follow the ends more regularly than chance explains."""
        chance = (self._other_zeros + 1) / (self._others + 1)
        if self._possible and chance**self._after_ends < _COINCIDENCE:
            raise self._table.error(
                "the row after each end has a reward of 0, as when a Gymnasium vector env spends that step on its "
                "reset. To leave those rows out, pass dataset.reset_rows=true. If they are steps, pass false."
            )

    def _follow_an_end(self, ends: np.ndarray, envs: np.ndarray) -> np.ndarray:
        order = np.argsort(envs, kind="stable")
        ends, envs = ends[order], envs[order]
        firsts = np.append(True, envs[1:] != envs[:-1])
        after_end, lasts = np.roll(ends, 1), np.roll(firsts, -1)
        after_end[firsts] = np.isin(envs[firsts], self._ended)
        self._ended = np.union1d(np.setdiff1d(self._ended, envs[lasts]), envs[lasts & ends])
        after_end[order] = after_end.copy()
        return after_end
