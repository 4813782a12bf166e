"""`Episodes`: the one layout in which experience travels."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.episodes.chunk import Chunk
from rltrain.episodes.multi_agent import MultiAgentEpisode
from rltrain.episodes.packing import Stretch, id_array, joined_columns, offsets_of, stretch_of, unpacked
from rltrain.episodes.single_agent import SingleAgentEpisode
from rltrain.episodes.values import object_array
from rltrain.episodes.views import ABSENT, PRESENT, Gather, View, follows_observations, take
from rltrain.trees import Tree

DEFAULT_POLICY = "default"
_CHUNK_FIELDS = ("lookback", "ids", "t_started", "terminated", "truncated", "agents", "game_notes")


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`start, ..., start + count - 1` for each pair, end to end."""
    shifts = (starts - counts.cumsum() + counts).repeat(counts)
    return np.arange(len(shifts)) + shifts


def takes_tensors[Method: Callable[..., Any]](method: Method) -> Method:
    """Marks a `process`, or a buffer's `add`, that copes with `Episodes` whose columns but the rewards are on a GPU.

    `view`, `locate` and `minibatches` do. Where all of a learner's parts are marked, a fragment that was sampled on the
    GPU stays there. Otherwise they all get arrays.
    """
    method.takes_tensors = True  # type: ignore[attr-defined]
    return method


class _Remembering:
    """A slot that is no field, so that it is neither copied nor saved."""

    __slots__ = ("_step_rows",)


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Episodes(_Remembering):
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
    game_notes: np.ndarray | None = None
    """For each chunk packed from a `MultiAgentEpisode`, what closed steps omit: hanging actions, times of payments."""

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[SingleAgentEpisode | MultiAgentEpisode],
        *,
        policy: str = DEFAULT_POLICY,
        agents: Collection[Any] | None = None,
    ) -> Episodes:
        """Copy episodes into the layout, lookback included. A game gives one chunk per agent (among `agents`)."""
        views, notes = unpacked(episodes, agents)
        stretches = [stretch_of(view.chunk) for view in views]
        agent_ids = [view.agent_id for view in views]
        return cls(
            columns=joined_columns(stretches),
            offsets=offsets_of([stretch.rows for stretch in stretches]),
            lookback=np.array([view.chunk.lookback for view in views], np.int64),
            ids=id_array([view.id_ for view in views]),
            t_started=np.array([view.t_started for view in views], np.int64),
            terminated=np.array([view.is_terminated for view in views], bool),
            truncated=np.array([view.is_truncated for view in views], bool),
            agents=object_array(agent_ids) if any(agent is not None for agent in agent_ids) else None,
            policy=policy,
            game_notes=object_array(notes) if any(notes) else None,
        )

    @classmethod
    def concatenate(cls, parts: Iterable[Episodes]) -> Episodes:
        """The chunks of all `parts`, in order. Chunks of one episode stay separate chunks."""
        parts = list(parts)
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(policies := {part.policy for part in parts}) > 1:
            raise ValueError(f"An Episodes holds the data of one policy, and these parts have {sorted(policies)}.")
        if not parts:
            return cls.from_episodes([])

        def joined(field: str) -> Any:
            arrays = [getattr(part, field) for part in parts]
            if all(array is None for array in arrays):
                return None
            pairs = zip(parts, arrays, strict=True)
            return np.concatenate([np.full(len(part), None) if array is None else array for part, array in pairs])

        stretches = [Stretch(part.columns, int(part.offsets[-1]), part.offsets[-1] > len(part)) for part in parts]
        return cls(
            columns=joined_columns(stretches),
            offsets=offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            policy=parts[0].policy,
            **{field: joined(field) for field in _CHUNK_FIELDS},
        )

    def select(self, chunks: Sequence[int] | np.ndarray | slice) -> Episodes:
        """A copy of the chunks that indices, a mask or a slice name."""
        if not isinstance(chunks, slice):
            chunks = np.asarray(chunks) if len(chunks) else slice(0)
        row_counts = np.diff(self.offsets)[chunks]
        rows = concatenated_ranges(self.offsets[:-1][chunks], row_counts)
        arrays = {field: getattr(self, field) for field in _CHUNK_FIELDS}
        return Episodes(
            columns={name: take(column, rows) for name, column in self.columns.items()},
            offsets=offsets_of(row_counts),
            policy=self.policy,
            **{field: array[chunks] for field, array in arrays.items() if array is not None},
        )

    def games(self) -> Iterator[MultiAgentEpisode]:
        """A view of each game in multi-agent data. `MultiAgentEpisode.from_chunks` does this across policies."""
        return iter(MultiAgentEpisode.from_chunks([self]))

    def __getitem__(self, index: int) -> SingleAgentEpisode:
        """A view of one chunk. It copies the rows when it is first changed."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Chunk {index} is out of range: there are {len(self)} chunks.")
        index %= len(self)
        first = self.offsets.item(index)
        chunk = Chunk(
            self.columns,
            first=first,
            start=first + self.lookback.item(index),
            last=self.offsets.item(index + 1) - 1,
            t_started=self.t_started.item(index),
            terminated=bool(self.terminated[index]),
            truncated=bool(self.truncated[index]),
            as_arrays=True,
            examples={},
        )
        agent = None if self.agents is None else self.agents.item(index)
        return SingleAgentEpisode.over(chunk, self.ids.item(index), agent)

    def __iter__(self) -> Iterator[SingleAgentEpisode]:
        return map(self.__getitem__, range(len(self)))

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
        known = getattr(self, "_step_rows", None)  # an iteration asks several times
        if known is None or known[0] is not self.offsets or known[1] is not self.lookback:
            known = self.offsets, self.lookback, concatenated_ranges(self.starts, self.lengths)
            object.__setattr__(self, "_step_rows", known)
        return known[2].copy()

    @property
    def learning_rewards(self) -> np.ndarray:
        """The rewards to learn from. Setting them adds the column `shaped_rewards`, and the env's own stay."""
        return self.columns["shaped_rewards" if "shaped_rewards" in self.columns else "rewards"]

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
        column, rows = self.locate(view, self.step_rows if rows is None else rows)
        return column if rows is None else take(column, rows)

    def locate(self, view: View, rows: np.ndarray) -> Gather:
        """Where the view's values at each of `rows` lie."""
        if view.shifts != (0,) or view.stacked or not follows_observations(view.column):
            rows = self.shifted(rows, view.shifts, with_last=follows_observations(view.column))
            rows = rows if view.stacked else rows[..., 0]
        return (rows != ABSENT, None) if view.column == PRESENT else (self.columns[view.column], rows)

    def shifted(self, rows: np.ndarray, shifts: tuple[int, ...], *, with_last: bool) -> np.ndarray:
        """`rows + shifts` along a new last axis, and `ABSENT` where that leaves the chunk and its lookback."""
        chunks = np.repeat(np.arange(len(self)), np.diff(self.offsets))[rows]
        first, stop = self.offsets[chunks], self.offsets[chunks + 1] - (not with_last)
        moved = rows[..., None] + shifts
        inside = (moved >= first[..., None]) & (moved < stop[..., None]) & (rows != ABSENT)[..., None]
        return np.where(inside, moved, ABSENT)
