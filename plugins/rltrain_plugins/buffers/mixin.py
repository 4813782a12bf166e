"""Mix-in replay: every new step is learnt from once, in a batch with replayed ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain import Batch, Episodes, setting

from .replay import ReplayBuffer, ReplayBufferConfig


@dataclass(kw_only=True)
class MixinConfig(ReplayBufferConfig):
    replay_ratio: float = setting(0.66, "The share of a batch that is replayed, not fresh.", at_least=0, at_most=1)


class MixinBuffer(ReplayBuffer):
    """A batch starts with fresh steps, in order of arrival. If too few wait, it shrinks to keep the ratio."""

    config_class = MixinConfig
    _first_fresh = 0

    def _sample(self) -> Batch:
        first, ratio = max(self._first_fresh, self._ring.oldest), self.config.replay_ratio
        waiting, wanted = self._ring.added - first, self.batch_size * (1 - ratio)
        if waiting >= wanted:
            fresh = min(self._round(wanted), waiting)
            replayed = self.batch_size - fresh
        else:
            fresh, replayed = waiting, self._round(waiting * ratio / (1 - ratio))
        self._first_fresh = first + fresh
        ids = np.concatenate([np.arange(first, first + fresh), self._draw_uniformly(replayed)])
        return self._batch(ids[: self.batch_size])

    def __iter__(self) -> Iterator[Batch]:
        """A pass of replayed steps only: fresh ones come just once, so they could not fill a second pass."""
        for _ in range(0, len(self), self.batch_size):
            yield self._batch(self._draw_uniformly(self.batch_size))

    def refill(self, episodes: Episodes) -> None:
        super().refill(episodes)
        self._first_fresh = self._ring.added

    def _round(self, value: float) -> int:
        """Up or down at random, so that the mean is `value`."""
        return int(value + self._random.random())

    def checkpoint_state(self) -> dict[str, Any]:
        return super().checkpoint_state() | {"first_fresh": self._first_fresh}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._first_fresh = state["first_fresh"]
