"""Values that change during a run. They are tensors, so a schedule or a callback causes no recompile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.errors import unknown

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 0.0,
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - math.cos(math.pi * progress)) / 2,
}


@dataclass
class _Schedule:
    start: float
    final: float
    shape: str
    steps: int | None


class Hyperparameters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, float] = {}
        self._schedules: dict[str, _Schedule] = {}

    def add(
        self, name: str, value: float, schedule: str = "constant", *, final: float = 0.0, steps: int | None = None
    ) -> Tensor:
        """A scalar that moves from `value` to `final` over `steps` env steps, by default over the run's budget."""
        self.register_buffer(name, torch.tensor(float(value)))
        self.values[name] = value
        if schedule != "constant":
            self._schedules[name] = _Schedule(value, final, schedule, steps)
        return self.get_buffer(name)

    def advance(self, *, progress: float, env_steps: int) -> None:
        for name, schedule in self._schedules.items():
            done = min(1.0, progress if schedule.steps is None else env_steps / schedule.steps)
            self._write(name, schedule.start + (schedule.final - schedule.start) * SCHEDULES[schedule.shape](done))

    def set(self, name: str, value: float) -> None:
        """Fix a value, which ends its schedule."""
        if name not in self.values:
            raise unknown("hyperparameter", name, self.values)
        self._schedules.pop(name, None)
        self._write(name, float(value))

    def _write(self, name: str, value: float) -> None:
        if value != self.values[name]:
            self.values[name] = value
            getattr(self, name).fill_(value)

    def get_extra_state(self) -> dict[str, Any]:
        return {"values": dict(self.values), "scheduled": list(self._schedules)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.values = dict(state["values"])
        self._schedules = {name: item for name, item in self._schedules.items() if name in state["scheduled"]}
