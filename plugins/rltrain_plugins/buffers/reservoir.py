"""Reservoir replay: a uniform sample of all the steps ever added."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rltrain import Batch, Episodes, UserError

from .batches import reach
from .links import NONE
from .replay import ReplayBuffer, ReplayBufferConfig
from .ring import Ring

_LEAST_RECENT, _MOST_RECENT = 1 << 12, 1 << 16


@dataclass(kw_only=True)
class ReservoirConfig(ReplayBufferConfig):
    """The reservoir has no settings of its own."""


class ReservoirBuffer(ReplayBuffer):
    """Once it is full, the k-th step replaces a random one with probability capacity / k (Vitter's algorithm R).

    Each kept step holds on to the rows around it that its views and its n-step return read.
    """

    def __init__(self, **shared: Any) -> None:
        if shared.get("seq_len") is not None:
            raise UserError(
                "The reservoir keeps scattered steps, so it has no sequences for a memory model. "
                "Use buffer=uniform, buffer=prioritized or buffer=mixin."
            )
        super().__init__(**shared)

    def _empty_ring(self) -> Ring:
        # The latest steps stay for a while, kept or not, so that their episodes can be continued.
        recent = min(max(self.capacity, _LEAST_RECENT), _MOST_RECENT)
        behind, ahead = reach(self.spec, self.n_step)
        return Ring(recent=recent, kept=self.capacity, behind=behind, ahead=ahead)

    def _choose_kept(self, steps: int) -> np.ndarray:
        ids = np.arange(self._ring.added, self._ring.added + steps)
        places = np.where(ids < self.capacity, ids, (self._random.random(steps) * (ids + 1)).astype(np.int64))
        return np.where(places < self.capacity, places, NONE)

    def refill(self, episodes: Episodes) -> None:
        """The steps still stand for all that they were drawn from, so new ones replace them no faster than before."""
        columns = dict(episodes.columns)
        seen = round(columns.pop("stands_for")[episodes.step_rows].sum())
        super().refill(replace(episodes, columns=columns))
        if len(self) == self.capacity:
            self._ring.added = max(self._ring.added, seen)

    def _held_slots(self) -> np.ndarray:
        return self._ring.kept[: len(self)]

    def _describe(self, columns: dict[str, Any], ids: np.ndarray) -> None:
        columns["stands_for"] = np.full(len(ids), self._ring.added / len(self))

    def _sample(self) -> Batch:
        ring = self._ring
        places = self._draw_uniformly(self.batch_size) % self.capacity  # consecutive ids cover every place once
        return self._gather(ring.kept, places, ring.step_ids[ring.kept[places]], None)
