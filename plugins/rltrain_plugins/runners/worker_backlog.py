"""The fragments that wait for the learner, and which of them are dropped."""

import collections
import logging
from typing import NamedTuple

from rltrain.protocols import Sample


class Fragment(NamedTuple):
    sample: Sample
    worker: int
    version: int
    """Of the weights that acted."""


class Backlog:
    """An iteration takes as many fragments as there are workers, oldest first, from whichever workers sent them."""

    def __init__(self, workers: int, max_lag: int) -> None:
        self._workers, self._max_lag = workers, max_lag
        self._fragments: list[Fragment] = []
        self._warned = False
        self.totals = {"stale_steps": 0, "surplus_steps": 0, "policy_lag_max": 0}

    @property
    def ready(self) -> bool:
        return len(self._fragments) >= self._workers

    def add(self, fragment: Fragment) -> None:
        """It holds two iterations' worth. The worker with the most in here makes room, so never a slow one."""
        self._fragments.append(fragment)
        if len(self._fragments) > 2 * self._workers:
            workers = [waiting.worker for waiting in self._fragments]
            ((busiest, _),) = collections.Counter(workers).most_common(1)
            self.totals["surplus_steps"] += self._fragments.pop(workers.index(busiest)).sample.env_steps

    def _drop_stale(self, version: int) -> None:
        for fragment in self._fragments:
            if (lag := version - fragment.version) > self._max_lag:
                self.totals["stale_steps"] += fragment.sample.env_steps
                self._warn(fragment.worker, lag)
        self._fragments = [fragment for fragment in self._fragments if version - fragment.version <= self._max_lag]

    def take(self, version: int) -> list[Fragment]:
        """An iteration's fragments for a learner at this version, or none if too few are young enough."""
        self._drop_stale(version)
        if not self.ready:
            return []
        taken, self._fragments = self._fragments[: self._workers], self._fragments[self._workers :]
        oldest = min(fragment.version for fragment in taken)
        self.totals["policy_lag_max"] = max(self.totals["policy_lag_max"], version - oldest)
        return taken

    def _warn(self, worker: int, lag: int) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("rltrain").warning(
                "A fragment of worker %d was %d iterations behind, and runner.max_lag=%d. Such fragments are dropped, "
                "and counted in stale_steps. To keep them, raise runner.max_lag.",
                *(worker, lag, self._max_lag),
            )
