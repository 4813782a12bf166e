"""`Episodes`: the one layout in which experience travels."""

from dataclasses import dataclass

import numpy as np

from rltrain.trees import Tree
from rltrain.views import ABSENT, PRESENT, View, follows_observations, take

DEFAULT_POLICY = "default"


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`start, ..., start + count - 1` for each pair, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Episodes:
    """Chunks of episodes, back to back in flat columns.

    A chunk of n steps takes `lookback + n + 1` rows of every column. A row holds an observation, the action that
    answered it and the reward that followed. The chunk's last row holds only the final observation and its info;
    its other columns are padding, whose values mean nothing. Arrays are never changed once they are in here.
    """

    columns: dict[str, Tree]
    """`obs`, `actions` and `rewards`; also `infos` (objects), model outputs and whatever connectors add."""
    offsets: np.ndarray
    """Chunk i takes rows `offsets[i]` to `offsets[i + 1] - 1`."""
    lookback: np.ndarray
    ids: np.ndarray
    """Episode ids, as ints or objects. The chunks of one episode share an id."""
    t_started: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    agents: np.ndarray | None = None
    """The agent id of each chunk, in multi-agent data."""
    policy: str = DEFAULT_POLICY

    def __len__(self) -> int:
        return len(self.lookback)

    def __repr__(self) -> str:
        return f"Episodes({len(self)} chunks, {self.steps} steps, columns={list(self.columns)})"

    @property
    def starts(self) -> np.ndarray:
        """The row of each chunk's step 0."""
        return self.offsets[:-1] + self.lookback

    @property
    def last_rows(self) -> np.ndarray:
        """The row of each chunk's final observation."""
        return self.offsets[1:] - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.last_rows - self.starts

    @property
    def steps(self) -> int:
        return int(self.offsets[-1]) - len(self.lookback) - sum(self.lookback.tolist())

    @property
    def step_rows(self) -> np.ndarray:
        """The rows that are steps: neither lookback nor a final observation."""
        return concatenated_ranges(self.starts, self.lengths)

    @property
    def learning_rewards(self) -> np.ndarray:
        """The rewards to learn from. Setting them adds the column `shaped_rewards`, and the env's own stay."""
        return self.columns.get("shaped_rewards", self.columns["rewards"])

    @learning_rewards.setter
    def learning_rewards(self, rewards: np.ndarray) -> None:
        if np.shape(rewards) != self.columns["rewards"].shape:
            raise ValueError(f"Shaped rewards need one value per row, {self.offsets[-1]}, not {np.shape(rewards)}.")
        self.columns["shaped_rewards"] = np.asarray(rewards)

    def returns(self) -> np.ndarray:
        """The undiscounted sum of each chunk's own rewards."""
        chunks = np.repeat(np.arange(len(self)), self.lengths)
        return np.bincount(chunks, self.columns["rewards"][self.step_rows], minlength=len(self))

    def view(self, view: View, rows: np.ndarray | None = None) -> Tree:
        """The view at each of `rows` (by default the steps), as new arrays. An `ABSENT` row gives zeros."""
        rows = self.step_rows if rows is None else rows
        if view.shifts != (0,) or view.stacked or not follows_observations(view.column):
            rows = self.shifted(rows, view.shifts, with_last=follows_observations(view.column))
            rows = rows if view.stacked else rows[..., 0]
        return rows != ABSENT if view.column == PRESENT else take(self.columns[view.column], rows)

    def shifted(self, rows: np.ndarray, shifts: tuple[int, ...], *, with_last: bool) -> np.ndarray:
        """`rows + shifts` along a new last axis, and `ABSENT` where that leaves the chunk and its lookback."""
        chunks = np.repeat(np.arange(len(self)), np.diff(self.offsets))[rows]
        first, stop = self.offsets[chunks], self.offsets[chunks + 1] - (not with_last)
        moved = rows[..., None] + shifts
        inside = (moved >= first[..., None]) & (moved < stop[..., None]) & (rows != ABSENT)[..., None]
        return np.where(inside, moved, ABSENT)
