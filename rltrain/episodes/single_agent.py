"""`SingleAgentEpisode`: one agent's chunk of a trajectory."""

import builtins
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from gymnasium import Space

from rltrain.episodes.base import Episode
from rltrain.episodes.chunk import Chunk, action_row, checked_output_name, observation_row
from rltrain.episodes.indexing import IndexOptions, Indices, checked_lookback, resolve, slice_bounds
from rltrain.episodes.values import as_reward, check_shape, example_of, snapshot


class SingleAgentEpisode(Episode):
    """n steps: n + 1 observations and infos, and n actions, rewards and extra model outputs.

    Lookback steps lie before step 0. Getters reach them, while `len` and returns leave them out.
    """

    __slots__ = ("action_space", "agent_id", "chunk", "observation_space")

    def __init__(
        self,
        id_: Hashable = None,
        *,
        observations: Sequence[Any] | None = None,
        infos: Sequence[Any] | None = None,
        actions: Sequence[Any] | None = None,
        rewards: Sequence[float] | None = None,
        extra_model_outputs: Mapping[str, Sequence[Any]] | None = None,
        terminated: bool = False,
        truncated: bool = False,
        t_started: int = 0,
        len_lookback_buffer: int | Literal["auto"] = "auto",
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> None:
        """The first `len_lookback_buffer` of the given steps are lookback; with `"auto"`, all of them are."""
        given = {"obs": observations, "infos": infos, "actions": actions, "rewards": rewards}
        given |= {checked_output_name(name): column for name, column in (extra_model_outputs or {}).items()}
        columns = _copied_columns(given)
        for observation in columns["obs"]:
            check_shape(observation, observation_space, "The observation")
        for action in columns["actions"]:
            check_shape(action, action_space, "The action")
        steps = len(columns["actions"])
        lookback = steps if len_lookback_buffer == "auto" else min(steps, checked_lookback(len_lookback_buffer))

        self.id_ = uuid.uuid4().hex if id_ is None else id_
        self.agent_id: Hashable = None
        self.observation_space, self.action_space = observation_space, action_space
        self.chunk = Chunk.of_lists(columns, lookback=lookback, t_started=t_started)
        self.chunk.terminated, self.chunk.truncated = bool(terminated), bool(truncated)
        self.chunk.examples = {"obs": example_of(observation_space), "actions": example_of(action_space)}

    @classmethod
    def over(
        cls,
        chunk: Chunk,
        id_: Hashable,
        agent_id: Hashable = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> Self:
        """An episode that views `chunk`."""
        episode = cls.__new__(cls)
        episode.chunk, episode.id_, episode.agent_id = chunk, id_, agent_id
        episode.observation_space, episode.action_space = observation_space, action_space
        return episode

    def __len__(self) -> int:
        return self.chunk.steps

    def __repr__(self) -> str:
        agent = "" if self.agent_id is None else f" agent={self.agent_id!r},"
        return (
            f"SingleAgentEpisode(id={self.id_!r},{agent} t={self.t_started}..{self.t}, "
            f"lookback={self.chunk.lookback}, return={self.get_return():g}, {self._status})"
        )

    @property
    def t_started(self) -> int:
        return self.chunk.t_started

    @property
    def t(self) -> int:
        return self.t_started + len(self)

    @property
    def is_reset(self) -> bool:
        return self.chunk.last >= 0

    @property
    def is_terminated(self) -> bool:
        return self.chunk.terminated

    @property
    def is_truncated(self) -> bool:
        return self.chunk.truncated

    def agent_steps(self) -> int:
        return len(self)

    def get_return(self) -> float:
        """The undiscounted sum of the chunk's own rewards."""
        return self.chunk.total_reward()

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        self._check_fresh()
        check_shape(observation, self.observation_space, "The observation")
        self.chunk.append(observation_row(observation, infos))

    def add_env_step(
        self,
        observation: Any,
        action: Any,
        reward: float,
        infos: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Store copies of an action and of what followed it."""
        self._check_can_step()
        if self.observation_space is not None or self.action_space is not None:
            check_shape(observation, self.observation_space, "The observation")
            check_shape(action, self.action_space, "The action")
        row = observation_row(observation, infos)
        row |= action_row(action, extra_model_outputs)
        row["rewards"] = as_reward(reward)
        flags = bool(terminated), bool(truncated)
        self.chunk.append(row)
        self.chunk.terminated, self.chunk.truncated = flags

    def get_observations(self, indices: Indices = None, **options: Unpack[IndexOptions]) -> Any:
        """One item for an int, a sequence for a list or a slice, and all but the lookback for None."""
        return self._get("obs", indices, **options)

    def get_infos(self, indices: Indices = None, **options: Unpack[IndexOptions]) -> Any:
        return self._get("infos", indices, **options)

    def get_actions(self, indices: Indices = None, **options: Unpack[IndexOptions]) -> Any:
        return self._get("actions", indices, **options)

    def get_rewards(self, indices: Indices = None, **options: Unpack[IndexOptions]) -> Any:
        return self._get("rewards", indices, **options)

    def get_extra_model_outputs(self, key: str, indices: Indices = None, **options: Unpack[IndexOptions]) -> Any:
        if checked_output_name(key) not in self.chunk.columns and self.chunk.stores_steps:
            raise ValueError(f"There is no extra model output {key!r}, only {sorted(self.chunk.outputs)}.")
        return self._get(key, indices, **options)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> Self:
        """Steps a to b - 1 as a new chunk that shares this one's data. By default it has as much lookback."""
        chunk = self.chunk
        start, stop = slice_bounds(slice_, chunk.steps)
        lookback = chunk.lookback if len_lookback_buffer is None else checked_lookback(len_lookback_buffer)
        start, stop = chunk.start + start, min(chunk.start + stop, chunk.last)
        window = chunk.window(max(chunk.first, start - lookback), start, stop)
        return self.over(window, self.id_, self.agent_id, self.observation_space, self.action_space)

    def concat_episode(self, other: Self) -> None:
        """Append the chunk that starts where this one ends, and take over its flags."""
        self._check_same_trajectory(other)
        if self.agent_id != other.agent_id and None not in (self.agent_id, other.agent_id):
            raise ValueError(f"The chunks belong to different agents, {self.agent_id!r} and {other.agent_id!r}.")
        self.chunk.check_continues_with(other.chunk)
        self.chunk.extend(other.chunk)

    def to_numpy(self) -> Self:
        """From now on, getters give arrays in place of lists, infos aside."""
        self.chunk = self.chunk.to_arrays()
        return self

    def get_state(self) -> dict[str, Any]:
        names = ("id_", "agent_id", "observation_space", "action_space")
        return {"chunk": self.chunk.get_state(), "labels": {name: getattr(self, name) for name in names}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls.over(Chunk(**state["chunk"]), **state["labels"])

    def _get(self, name: str, indices: Indices, *, neg_index_as_lookback: bool = False, fill: Any = None) -> Any:
        stored = self.chunk.positions(name)
        positions = resolve(indices, stored, neg_index_as_lookback=neg_index_as_lookback, filled=fill is not None)
        return self.chunk.read(name, positions, fill)


def _copied_columns(given: Mapping[str, Sequence[Any] | None]) -> dict[str, list]:
    """The constructor's data as lists whose lengths agree."""
    columns = {}
    for name, column in given.items():
        if isinstance(column, Mapping):
            raise ValueError(f"'{name}' takes a list with one item for each step, not a dict.")
        columns[name] = [] if column is None else list(map(as_reward if name == "rewards" else snapshot, column))
    observations = len(columns["obs"])
    columns["infos"] = [{} if info is None else info for info in columns["infos"] or [None] * observations]
    for name, items in columns.items():
        expected = observations if name in ("obs", "infos") else max(0, observations - 1)
        if len(items) != expected:
            raise ValueError(
                f"Column lengths disagree: {observations} observations go with {expected} '{name}', not {len(items)}."
            )
    return columns
