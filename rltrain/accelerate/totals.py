"""A phase's metrics. They stay on the device until they are read: a sync at each update would undo a CUDA graph."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rltrain.accelerate.watching import unwatched


class Totals:
    CAPACITY = 64

    def __init__(self, device: torch.device) -> None:
        self.names: list[str] = []
        self.table = torch.zeros(2, self.CAPACITY, device=device)  # the sums and the latest values; a count first
        self.loss = self.table[0, 1]

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        if len(metrics) >= self.CAPACITY:
            raise ValueError(f"A loss can log {self.CAPACITY - 2} metrics at most. Split them between phases.")
        self._name(metrics)
        values = torch.stack([self.table.new_ones(()), *metrics.values()])
        values = torch.nn.functional.pad(values, (0, self.CAPACITY - len(values)))
        self.table.copy_(torch.stack([self.table[0] + values, values]))

    @unwatched
    def _name(self, metrics: Mapping[str, Tensor]) -> None:
        self.names = list(metrics)

    def latest(self, name: str) -> float:
        return self.table[1, 1 + self.names.index(name)].item()

    def means(self) -> dict[str, float]:
        count, *sums = self.table[0].tolist()
        return {name: total / count for name, total in zip(self.names, sums, strict=False) if count}
