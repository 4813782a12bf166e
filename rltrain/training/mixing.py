"""Logged and fresh steps in fixed shares of each batch; Ball et al. 2023."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rltrain.episodes.buffer import Batch, BatchSpec, Buffer
from rltrain.episodes.columnar import Episodes
from rltrain.trees import tree_map


def checkpoint_state(buffer: Buffer) -> dict[str, Any]:
    return getattr(buffer, "checkpoint_state", buffer.state_dict)()


def stores_of(buffer: Buffer) -> list[Any]:
    return [buffer.logged, buffer._fresh] if isinstance(buffer, MixedBuffer) else [buffer]


class MixedBuffer:
    """Two buffers of one kind. `add` takes fresh steps, and the logged ones have indices below 0."""

    def __init__(self, build: Callable[[BatchSpec], Buffer], spec: BatchSpec, share: float, logged_steps: int) -> None:
        self._rows, rows = spec.batch_size, min(max(round(share * spec.batch_size), 1), spec.batch_size - 1)
        hyperparameters: dict[str, Any] = {}

        def shared(name: str, *arguments: Any, **options: Any) -> Any:
            if name not in hyperparameters:
                hyperparameters[name] = spec.hyperparameter(name, *arguments, **options)
            return hyperparameters[name]

        own = functools.partial(dataclasses.replace, spec, hyperparameter=shared)
        self.logged = build(own(batch_size=rows, least_capacity=logged_steps, seed=(spec.seed or 0) + 1))
        self._fresh = build(own(batch_size=spec.batch_size - rows, least_capacity=0))
        self.prioritized = self._fresh.prioritized

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fresh, name)

    def __len__(self) -> int:
        return len(self.logged) + len(self._fresh)

    def __iter__(self) -> Iterator[Batch]:
        return (self.sample() for _ in range(0, len(self), self._rows))

    def add(self, episodes: Episodes) -> None:
        self._fresh.add(episodes)

    def sample(self) -> Batch:
        logged = self.logged.sample()
        logged["index"] = -1 - logged["index"]
        return tree_map(lambda *parts: torch.cat(parts), logged, self._fresh.sample())

    def update_priorities(self, *, index: torch.Tensor, priority: torch.Tensor) -> None:
        logged = index < 0
        self.logged.update_priorities(index=-1 - index[logged], priority=priority[logged])
        self._fresh.update_priorities(index=index[~logged], priority=priority[~logged])

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self.logged.state_dict(), "fresh": self._fresh.state_dict()}

    def checkpoint_state(self) -> dict[str, Any]:
        return {"logged": checkpoint_state(self.logged), "fresh": checkpoint_state(self._fresh)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.logged.load_state_dict(state["logged"])
        self._fresh.load_state_dict(state["fresh"])

    def close(self) -> None:
        self.logged.close()
        self._fresh.close()
