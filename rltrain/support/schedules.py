"""How a value moves during a run."""

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rltrain.errors import UserError, unknown

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 0.0,
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
}
_FORMS = "a name such as linear, {shape:cosine,floor:1e-5,warmup:0.05}, or breakpoints such as [[0,1e-3],[0.5,1e-4]]"


@dataclass(frozen=True)
class Schedule:
    """Times up to 1 are shares of the run's budget, and larger ones are steps."""

    shape: str = "linear"
    floor: float | None = None
    warmup: float = 0
    breakpoints: tuple[tuple[float, float], ...] = ()

    @classmethod
    def parse(cls, given: Any, key: str) -> Schedule:
        if isinstance(given, list | tuple):
            pairs = all(
                isinstance(point, list | tuple) and len(point) == 2 and all(map(_amount, point)) for point in given
            )
            if not (given and pairs and all(a[0] < b[0] for a, b in itertools.pairwise(given))):
                raise UserError(f"{key}={given} must be [time,value] pairs from 0 up, with rising times.")
            if given[-1][0] > 1 and any(0 < time < 1 for time, _ in given):
                raise UserError(f"{key}={given} mixes shares of the budget with steps. Use one or the other.")
            return cls(breakpoints=tuple((time, value) for time, value in given))
        if not isinstance(given, str | Mapping):
            raise UserError(f"{key}={given} is no schedule. Give {_FORMS}.")
        parts: dict[str, Any] = {"shape": given} if isinstance(given, str) else dict(given)
        for name, value in parts.items():
            if name not in ("shape", "floor", "warmup"):
                raise unknown(f"entry in {key}:", str(name), ("shape", "floor", "warmup"))
            if name == "shape" and str(value) not in SCHEDULES:
                raise unknown(key, str(value), SCHEDULES, hint=f"A schedule is {_FORMS}.")
            if name != "shape" and not _amount(value):
                raise UserError(f"The {name} of {key} is {value!r}. It must be a number from 0 up.")
        return cls(**parts)

    @property
    def moves(self) -> bool:
        return self.shape != "constant" or self.warmup > 0

    def at(self, start: float, final: float, span: int | None, *, progress: float, steps: int) -> float:
        """From `start` to the floor, or else to `final`, over `span` steps, or else over the budget."""
        if self.breakpoints:
            return _between(self.breakpoints, progress if self.breakpoints[-1][0] <= 1 else steps)
        done = min(1.0, progress if span is None else steps / span)
        value = start + ((final if self.floor is None else self.floor) - start) * SCHEDULES[self.shape](done)
        return value * min(1.0, (progress if self.warmup <= 1 else steps) / self.warmup) if self.warmup else value


def _amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _between(points: tuple[tuple[float, float], ...], time: float) -> float:
    after = bisect.bisect_right(points, time, key=lambda point: point[0])
    if after in (0, len(points)):
        return points[max(0, after - 1)][1]
    (first, start), (last, end) = points[after - 1 : after + 1]
    return start + (end - start) * (time - first) / (last - first)
