"""The env-time bookkeeping of a multi-agent episode: its clock, its payments and each agent's player."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from rltrain.episodes.chunk import Chunk, Row
from rltrain.episodes.views import follows_observations

type AgentId = Hashable
type Flags = tuple[bool, bool]
"""Terminated, truncated."""


@dataclass(slots=True)
class Payments:
    """Rewards in order of env time. One paid on the way from t to t + 1 has time t.

    Slices share these lists with their parent, which only appends, and read no further than their own end.
    """

    times: list[int] = field(default_factory=list)
    amounts: list[float] = field(default_factory=list)

    def between(self, start: int, stop: int) -> Payments:
        found = self._span(start, stop)
        return Payments(self.times[found], self.amounts[found])

    def total(self, start: int, stop: int) -> float:
        return sum(self.amounts[self._span(start, stop)], 0.0)

    def _span(self, start: int, stop: int) -> slice:
        return slice(bisect_left(self.times, start), bisect_left(self.times, stop))

    def add(self, time: int, amount: float) -> None:
        if amount:
            self.times.append(time)
            self.amounts.append(amount)

    def extend(self, later: Payments) -> None:
        self.times += later.times
        self.amounts += later.amounts


@dataclass(slots=True)
class Timeline:
    """What belongs to a chunk of a game as a whole, not to one of its agents."""

    first: int = 0
    """The oldest env time of the lookback."""
    start: int = 0
    now: int = 0
    lookback: int = 0
    """As asked for. `first` may lie further back, or less far."""
    terminated: bool = False
    truncated: bool = False
    exits: dict[AgentId, tuple[int, bool]] = field(default_factory=dict)
    """For all that have finished, even before `first`: the env time, and whether it had joined and terminated."""
    entry_rewards: Payments = field(default_factory=Payments)

    def window(self, first: int, start: int, stop: int, lookback: int) -> Timeline:
        terminated, truncated = (self.terminated, self.truncated) if stop == self.now else (False, False)
        exits = {agent: exit_ for agent, exit_ in self.exits.items() if exit_[0] <= stop}
        return Timeline(first, start, stop, lookback, terminated, truncated, exits, self.entry_rewards)

    def end_if_deserted(self, players: dict[AgentId, Player]) -> None:
        """End the game once all who joined have finished: as terminated if any of them terminated."""
        if players and all(player.chunk.done for player in players.values()):
            self.terminated = any(terminated for _, terminated in self.exits.values())
            self.truncated = not self.terminated

    def copy(self) -> Timeline:
        return replace(self, exits=dict(self.exits), entry_rewards=self.entry_rewards.between(self.start, self.now))

    def get_state(self) -> dict[str, Any]:
        return asdict(self.copy())

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(cls(**state), entry_rewards=Payments(**state["entry_rewards"]))


@dataclass(slots=True, eq=False)
class Player:
    """One agent in a game: its closed steps, with the column `env_t`, and the step that still hangs."""

    chunk: Chunk
    payments: Payments = field(default_factory=Payments)
    hanging: Row | None = None
    """The action and extra outputs that answered the newest observation."""

    def time(self, row: int) -> int:
        return int(self.chunk.columns["env_t"][row])

    @property
    def observed_at(self) -> int:
        return int(self.chunk.columns["env_t"][self.chunk.last])

    def latest_row(self, time: int) -> int:
        """The row of the latest observation at or before `time`, or of the first one if the agent joins later."""
        chunk = self.chunk
        return bisect_right(chunk.columns["env_t"], time, chunk.start + 1, chunk.last + 1) - 1

    def first_row_from(self, time: int) -> int:
        return bisect_left(self.chunk.columns["env_t"], time, self.chunk.first, self.chunk.last + 1)

    def finished_by(self, time: int) -> bool:
        return self.chunk.done and self.observed_at <= time

    def hanging_reward(self, now: int) -> float:
        return self.payments.total(self.observed_at, now)

    def pending(self, name: str, now: int) -> list[Any]:
        """The hanging step's item for a column, as a list of one or none."""
        if self.hanging is None or follows_observations(name):
            return []
        if name == "rewards":
            return [self.hanging_reward(now)]
        return [self.hanging[name]] if name in self.hanging else []

    def close(self, observed: Row, flags: Flags) -> None:
        """Turn the hanging step into a closed one that leads to `observed`."""
        assert self.hanging is not None
        self.chunk.append({**observed, **self.hanging, "rewards": self.hanging_reward(observed["env_t"])})
        self.chunk.terminated, self.chunk.truncated = flags
        self.hanging = None

    def window(self, first: int, start_row: int, stop: int) -> Player:
        """The player from env time `first` as it stood at env time `stop`, with its step 0 at `start_row`."""
        last = self.latest_row(stop)
        hanging = None
        if self.time(last) < stop:
            hanging = self.hanging if last == self.chunk.last else self.chunk.action_at(last)
        return Player(self.chunk.window(self.first_row_from(first), start_row, last), self.payments, hanging)

    def notes(self, timeline: Timeline) -> dict[str, Any]:
        """All that the chunk does not hold, as plain data."""
        return {"payments": asdict(self.payments.between(timeline.first, timeline.now)), "hanging": self.hanging}

    @classmethod
    def from_notes(cls, chunk: Chunk, notes: dict[str, Any]) -> Self:
        return cls(chunk, Payments(**notes["payments"]), notes["hanging"])
