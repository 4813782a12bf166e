"""What single-agent and multi-agent episodes have in common."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Self


class Episode(ABC):
    """One chunk of a trajectory. The chunks of one trajectory share `id_`."""

    __slots__ = ("id_",)
    __iter__ = None  # `__getitem__` takes only slices, so Python's fallback iteration must not try it

    id_: Hashable

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def is_reset(self) -> bool: ...

    @property
    @abstractmethod
    def is_terminated(self) -> bool: ...

    @property
    @abstractmethod
    def is_truncated(self) -> bool: ...

    @abstractmethod
    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> Self: ...

    @abstractmethod
    def get_state(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: dict[str, Any]) -> Self: ...

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def env_steps(self) -> int:
        return len(self)

    def __getitem__(self, steps: builtins.slice) -> Self:
        return self.slice(steps)

    def cut(self, len_lookback_buffer: int = 0) -> Self:
        """The empty successor in which collection goes on."""
        self._check_running("cut it")
        return self.slice(slice(len(self), None), len_lookback_buffer=len_lookback_buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles and copies take this chunk's rows, not all the storage that it shares.
        return self.from_state, (self.get_state(),)

    @property
    def _status(self) -> str:
        if self.is_done:
            return "terminated" if self.is_terminated else "truncated"
        return "running" if self.is_reset else "not reset"

    def _check_fresh(self) -> None:
        if self.is_reset:
            raise ValueError(f"Episode {self.id_!r} is already reset. Start a new episode for a new reset.")

    def _check_running(self, verb: str) -> None:
        if self.is_done:
            raise ValueError(f"Episode {self.id_!r} is done ({self._status}), so you cannot {verb}.")

    def _check_can_step(self) -> None:
        if not self.is_reset:
            raise ValueError(f"Episode {self.id_!r} has no first observation. Call add_env_reset before add_env_step.")
        self._check_running("add a step")

    def _check_same_trajectory(self, other: Self) -> None:
        if not isinstance(other, type(self)):
            raise ValueError(f"A {type(self).__name__} cannot be continued by a {type(other).__name__}.")
        if self.id_ != other.id_:
            raise ValueError(f"The chunks belong to different episodes: their ids are {self.id_!r} and {other.id_!r}.")
        if not (self.is_reset and other.is_reset):
            raise ValueError("The chunks do not meet: one of them is not reset, so it has no observation.")
