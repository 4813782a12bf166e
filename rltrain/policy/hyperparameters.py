"""Values that change during a run. They are tensors, so a schedule or a callback causes no recompile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.errors import unknown
from rltrain.support.schedules import Schedule


class Hyperparameters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, float] = {}
        self._schedules: dict[str, Callable[..., float]] = {}

    def add(
        self, name: str, value: float, schedule: Any = "constant", *, final: float = 0.0, steps: int | None = None
    ) -> Tensor:
        """A scalar that moves from `value` to `final` over `steps`, by default over the run's budget."""
        parsed = Schedule.parse(schedule, f"the schedule of {name}")
        self.register_buffer(name, torch.tensor(float(value)))
        self.values[name] = value
        if parsed.moves:
            self._schedules[name] = functools.partial(parsed.at, value, final, steps)
        return self.get_buffer(name)

    def add_for_buffer(self, name: str, *arguments: Any, **options: Any) -> Tensor:
        """As `add`, but no part of the weights, since a loaded policy has no buffer."""
        name = f"buffer_{name}" if name in self.values else name
        self.register_buffer(name, self.add(name, *arguments, **options), persistent=False)
        return self.get_buffer(name)

    def advance(self, *, progress: float, steps: int) -> None:
        for name, schedule in self._schedules.items():
            self._write(name, schedule(progress=progress, steps=steps))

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
        for name in self.values.keys() & state["values"].keys():
            self._write(name, state["values"][name])
        self._schedules = {name: item for name, item in self._schedules.items() if name in state["scheduled"]}
