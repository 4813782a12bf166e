"""The buffer of on-policy algorithms."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rltrain import (
    ABSENT,
    Batch,
    BatchSpec,
    Episodes,
    Gather,
    UserError,
    concatenated_ranges,
    follows_observations,
    minibatches,
    takes_tensors,
)


class RolloutBuffer:
    """Holds the latest fragment. Each pass is a shuffled epoch, spread evenly over minibatches of one shape."""

    prioritized = False

    def __init__(self, config: object, spec: BatchSpec) -> None:
        if spec.seq_len and spec.fragment_length and spec.seq_len > spec.fragment_length:
            raise UserError(
                f"A sequence of model.max_seq_len={spec.seq_len} steps does not fit in a fragment. Pass "
                f"model.max_seq_len={spec.fragment_length} or less, or runner.fragment_length={spec.seq_len} or more."
            )
        self._spec = spec
        self._rng = np.random.default_rng(spec.seed)
        self._first_index = 0
        self._episodes: Episodes | None = None
        self._starts = np.zeros(0, np.int64)

    @takes_tensors
    def add(self, episodes: Episodes) -> None:
        if self._episodes is not None:
            self._first_index += int(self._episodes.offsets[-1])
        self._episodes = episodes
        # Each chunk splits into sequences; a step is a sequence of one.
        length = self._spec.seq_len or 1
        counts = -(-episodes.lengths // length)
        self._starts = np.repeat(episodes.starts, counts) + concatenated_ranges(np.zeros_like(counts), counts) * length
        self._columns = {
            name: column
            for name, column in episodes.columns.items()
            if not follows_observations(name) and not name.startswith(("state.", "shaped_rewards"))
        }
        self._columns["rewards"] = episodes.learning_rewards.astype(np.float32)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Batch]:
        if not len(self):
            return iter(())
        count = -(-len(self) // self._spec.batch_size)
        rows = np.full(count * self._spec.batch_size, ABSENT)
        rows[: len(self)] = self._rng.permutation(self._starts)
        rows = np.ascontiguousarray(rows.reshape(-1, count).T)  # dealt like cards, so each gets a share of the padding
        return minibatches(self._gathers(rows), count)

    def sample(self) -> Batch:
        if not len(self):
            raise ValueError("The buffer is empty. Add episodes before sampling.")
        return next(iter(self))

    def _gathers(self, starts: np.ndarray) -> dict[str, Gather]:
        spec, episodes = self._spec, self._episodes
        assert episodes is not None
        ready = {"index": self._first_index + starts, "weights": np.ones(starts.shape, np.float32)}
        steps = window = starts
        gathers = {}
        if spec.seq_len:
            steps = episodes.shifted(starts, tuple(range(spec.seq_len)), with_last=False)
            window = episodes.shifted(starts, tuple(range(-spec.burn_in, spec.seq_len)), with_last=True)
            ready["seq_lens"] = (steps != ABSENT).sum(-1)
            ready["started"] = (window != ABSENT) | (np.arange(window.shape[-1]) >= spec.burn_in)
            gathers = {name: episodes.locate(view, window[..., 0]) for name, view in spec.start_views.items()}
        ready["mask"] = (steps != ABSENT).astype(np.float32)
        gathers |= {name: (column, steps) for name, column in self._columns.items()}
        gathers |= {name: episodes.locate(view, window) for name, view in spec.views.items()}
        return gathers | {name: (values, None) for name, values in ready.items()}

    def update_priorities(self, *, index: Any, priority: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """A fragment is used up within its iteration, so only the generator carries over."""
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]

    def close(self) -> None:
        pass
