"""What a buffer is, and what a learner asks of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rltrain.episodes.columnar import Episodes
from rltrain.episodes.views import View
from rltrain.support.fields import setting
from rltrain.trees import Tree

Batch = dict[str, Any]
"""What one update learns from: tensors, or trees of them, by name."""


class Stateful(Protocol):
    """State is nested dicts, lists and tuples of arrays, tensors and plain values."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """What a learner asks of its buffer. docs/buffers.md describes the batches that follow from it."""

    batch_size: int = setting(1, at_least=1)
    """Rows in a batch: steps, or sequences where `seq_len` is set."""
    gamma: float = setting(0.99, at_least=0, at_most=1)
    views: Mapping[str, View] = field(default_factory=lambda: {"obs": View("obs")})
    """Gathered at every step."""
    seq_len: int | None = setting(None, at_least=1)
    burn_in: int = setting(0, at_least=0)
    start_views: Mapping[str, View] = field(default_factory=dict)
    """Gathered once for each sequence, at its first position, burn-in included: a memory model's state."""
    columns: Mapping[str, Tree] | None = None
    """Zero-row arrays with the shape and dtype of each column, so that a buffer can check its size at the start."""
    seed: int = 0
    fragment_length: int | None = None
    """The most steps of one env that arrive together, where the runner says."""
    least_capacity: int = 0
    """Room that a dataset needs. A buffer that loses any of its steps is refused."""
    hyperparameter: Callable[..., Any] = lambda name, value, *_, **__: value
    """As an algorithm's `setup.hyperparameter`; read the result with `float`. Outside a run it stays as it is."""
    agents: Sequence[Any] = (None,)
    """Those that share the policy."""
    open_env: Callable[[], Any] | None = None
    """Makes one more env, whose methods `call(name, ...)[0]` reaches. The buffer must `close` it."""
    expect_return: Callable[[float], None] = lambda size: None
    """For a buffer that changes rewards: tells the run's scaling of a return that the env's own may never reach."""


class Buffer(Stateful, Protocol):
    """The `buffer` plugin: `factory(config, BatchSpec)`.

    A large one can add `checkpoint_state()`, which is `state_dict()` with its rows as `StampedRows`.
    """

    prioritized: bool

    def add(self, episodes: Episodes) -> None: ...
    def sample(self) -> Batch: ...
    def __iter__(self) -> Iterator[Batch]: ...
    def __len__(self) -> int: ...
    def update_priorities(self, *, index: Any, priority: Any) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class StampedRows:
    """In a state, an array whose rows never change between writes. A checkpoint stores only the new ones.

    It comes back as an iterable of `{"slots": ..., "data": ...}`, to be assigned in order.
    """

    data: np.ndarray
    stamps: np.ndarray
    """The clock's value when each row was written, or -1 for a row that is not in use."""
    clock: int
    """Above every stamp so far, and at most any later one."""
