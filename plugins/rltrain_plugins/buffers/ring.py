"""The ring: which steps are stored, in which slots, and which episodes can still be continued."""

from array import array
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from rltrain import Episodes, UserError
from rltrain.trees import leaves, tree_map

from .links import FREE, NO_ROW, NONE, STATUS, link_chunks
from .memory import allocate, enlarged

BYTES_PER_ROW = 28
"""What the ring itself takes: a row's links and id, and a step's entry in a table."""

_NO_PLACES = np.zeros(0, np.int64)
_MOST_SLOTS = np.iinfo(np.uint32).max


class Ring:
    """Steps get ids that only grow. `recent[id % len(recent)]` is the slot of a step's row, until it is overwritten.

    `kept` is a second table, for steps that are to outlive their turn in the first. A row stays for as long as a step
    in either table reads it, which is from `behind` rows before that step's own to `ahead` rows after.
    """

    def __init__(self, *, recent: int, kept: int, behind: int, ahead: int) -> None:
        self.recent, self.kept = allocate((recent,), np.uint32), allocate((kept,), np.uint32)
        self.behind, self.ahead = behind, ahead if kept else 0  # in `recent`, later steps outlive earlier ones anyway
        self.usual_rows = recent + kept * (behind + 1 + ahead)
        self._most_rows = (recent + kept + 1) * (behind + 1 + self.ahead) + 1
        self.links, self.step_ids = allocate((1, 4), np.uint32), allocate((1,), np.int64)
        self.added, self.used, self._free = 0, 1, int(NO_ROW)
        self._open: dict[tuple[Any, Any, int], int] = {}  # (episode, agent, time) -> id of the step that ends there
        self._prune_at = 0

    @property
    def oldest(self) -> int:
        return max(0, self.added - len(self.recent))

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return self.recent[ids % len(self.recent)]

    def reserve(self, rows: int) -> int:
        """Make room for so many more rows, and return the number of slots."""
        needed = min(self.used + rows, self._most_rows)
        if needed > len(self.links):
            # Slots never written cost only address space, so take enough even for episodes of one step.
            slots = max(needed, min(2 * max(needed, self.usual_rows) + 2, self._most_rows, _MOST_SLOTS))
            if slots > _MOST_SLOTS:
                raise UserError(f"A replay buffer holds at most {_MOST_SLOTS} rows. Lower buffer.capacity.")
            self.links = enlarged(self.links, slots, self.used)
            self.step_ids = enlarged(self.step_ids, slots, self.used)
        return len(self.links)

    def append(
        self, episodes: Episodes, data: np.ndarray, choose_kept: Callable[[int], np.ndarray] | None
    ) -> np.ndarray:
        """Link the chunks in, after `reserve`, and return the moves that will fill their rows.

        `choose_kept(steps)` gives each new step its place in `kept`, or NONE. The rows' `data` is only prefetched.
        """
        chunks, steps = self._match(episodes)
        keep_at = _NO_PLACES if choose_kept is None else choose_kept(steps)
        moves = np.empty((episodes.offsets.item(-1), 2), np.int64)
        count, self.used, self._free = link_chunks(
            *(chunks, keep_at, data, self.links, self.step_ids, self.recent, self.kept, moves),
            *(self.behind, self.ahead, self.added, self.used, self._free),
        )
        self.added += steps
        if len(self._open) > self._prune_at:
            oldest = self.oldest
            self._open = {end: step for end, step in self._open.items() if step >= oldest}
            self._prune_at = 2 * len(self._open) + 16
        return moves[:count]

    def _match(self, episodes: Episodes) -> tuple[np.ndarray, int]:
        """Find the step that each chunk follows. Returns the table for `link_chunks`, and the number of steps."""
        offsets, lookbacks = episodes.offsets.tolist(), episodes.lookback.tolist()
        lengths = [offsets[i + 1] - offsets[i] - lookback - 1 for i, lookback in enumerate(lookbacks)]
        if min(offsets[0], 0, *lookbacks, *lengths) < 0 or len(offsets) != len(lengths) + 1:
            raise UserError("These episodes' offsets do not leave each chunk its lookback and a final observation.")
        table: list[int] = []
        open_ends, newest = self._open, self.added - 1
        for episode, agent, t, stop, steps, lookback, terminated, truncated in zip(
            episodes.ids.tolist(),
            repeat(None) if episodes.agents is None else episodes.agents.tolist(),
            episodes.t_started.tolist(),
            offsets[1:],
            lengths,
            lookbacks,
            episodes.terminated.tolist(),
            episodes.truncated.tolist(),
            strict=False,
        ):
            follows = open_ends.pop((episode, agent, t), NONE)
            newest += steps
            if not (terminated or truncated):
                open_ends[episode, agent, t + steps] = newest if steps else follows
            table += stop - steps - 1, steps, lookback, follows, terminated
        return np.frombuffer(array("q", table), np.int64), newest + 1 - self.added

    def stamps(self) -> np.ndarray:
        """For each slot, the id of the step that its row arrived with, or -1 if it is free."""
        return np.where(self.links[: self.used, STATUS] != FREE, self.step_ids[: self.used], -1)

    def shape(self) -> dict[str, int]:
        """What two rings must have in common for one to load the other's state."""
        return {"capacity": len(self.recent), "kept": len(self.kept), "behind": self.behind, "ahead": self.ahead}

    def state_dict(self) -> dict[str, Any]:
        # An episode with any other kind of id goes on unlinked after a load, from the lookback of its next chunk.
        ends = [tree_map(lambda x: x.item() if isinstance(x, np.generic) else x, end) for end in self._open.items()]
        ends = [end for end in ends if all(isinstance(part, int | float | str | None) for part in leaves(end))]
        return {
            "shape": self.shape(),
            "added": self.added,
            "free": self._free,
            "links": self.links[: self.used].copy(),
            "step_ids": self.step_ids[: self.used].copy(),
            "recent": self.recent[: self.added].copy(),
            "kept": self.kept[: self.added].copy(),
            "open": ends,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Fill an empty ring."""
        if state["shape"] != self.shape():
            raise UserError(
                f"The saved buffer has {state['shape']}, and this one {self.shape()}. "
                "Load it with the buffer type, capacity, views and burn-in that it was saved with."
            )
        self.reserve(len(state["links"]))
        self.added, self.used, self._free = state["added"], len(state["links"]), state["free"]
        for name in ("links", "step_ids", "recent", "kept"):
            getattr(self, name)[: len(state[name])] = state[name]
        self._open = dict(state["open"])
