"""How far a run has come: its counters, its clock, and whether it is over."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from rltrain.training.budget import Budget

_COUNTERS = ("env_steps", "updates", "iterations", "seconds", "metrics")


class Progress:
    def __init__(self, budget: Budget, *, online: bool) -> None:
        self.budget, self.online = budget, online
        self.env_steps = self.updates = self.iterations = 0
        self.seconds = 0.0
        """Time spent training, without evaluation and checkpoints."""
        self.timers = dict.fromkeys(("sample_seconds", "eval_seconds", "checkpoint_seconds"), 0.0)
        self.metrics: dict[str, float] = {}
        """The latest value of everything that has been logged."""
        self.stop_reason: str | None = None
        self.start_clock()

    @property
    def steps(self) -> int:
        """What `every_steps` counts: env steps, or updates in an offline run."""
        return self.env_steps if self.online else self.updates

    @property
    def spent(self) -> float:
        """The share of the budget. It stays 0 in a run that only a return can stop."""
        return min(1.0, self.budget.progress(self.env_steps, self.updates, self.seconds))

    def stop(self, reason: str | None) -> None:
        """The first reason stands."""
        self.stop_reason = self.stop_reason or reason

    def check_budget(self) -> None:
        self.stop(self.budget.reached(self.env_steps, self.updates, self.seconds))

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def tick(self) -> float:
        """Count the time since the last tick as training, and return it."""
        start, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - start
        return self._clock - start

    @contextlib.contextmanager
    def off_the_clock(self, timer: str) -> Iterator[None]:
        self.tick()
        yield
        start, self._clock = self._clock, time.perf_counter()
        self.timers[timer] += self._clock - start

    def counters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COUNTERS}

    def restore(self, counters: dict[str, Any], timers: dict[str, float]) -> None:
        for name in _COUNTERS:
            setattr(self, name, counters[name])
        self.timers = timers
