"""`MultiAgentEpisode`: a chunk of a game, as one chunk per agent on a shared clock."""

import builtins
import uuid
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self, Unpack

from gymnasium import Space

from rltrain.episodes.base import Episode
from rltrain.episodes.chunk import Chunk, Row, action_row, checked_output_name, observation_row
from rltrain.episodes.game_assembly import Chunks, pieces_by_game
from rltrain.episodes.game_reading import GameIndexOptions, read_game
from rltrain.episodes.indexing import Indices, checked_lookback, slice_bounds
from rltrain.episodes.single_agent import SingleAgentEpisode
from rltrain.episodes.timeline import AgentId, Flags, Player, Timeline
from rltrain.episodes.values import as_reward, check_shape, example_of

ALL = "__all__"
ByAgent = Mapping[Any, Any]


class MultiAgentEpisode(Episode):
    """Env time counts `add_env_step` calls; agent time counts one agent's closed steps.

    An action hangs, gathering rewards, until its agent observes again. That closes the step.
    """

    __slots__ = ("_is_reset", "_owns_payments", "action_space", "observation_space", "players", "timeline")

    def __init__(
        self,
        id_: Hashable = None,
        *,
        observation_space: Mapping[Any, Space] | None = None,
        action_space: Mapping[Any, Space] | None = None,
    ) -> None:
        """The spaces are optional, and given by agent."""
        self.id_ = uuid.uuid4().hex if id_ is None else id_
        self.observation_space, self.action_space = dict(observation_space or {}), dict(action_space or {})
        self.timeline = Timeline()
        self.players: dict[AgentId, Player] = {}
        self._is_reset = self._owns_payments = False

    @classmethod
    def from_chunks(cls, parts: Iterable[Chunks]) -> list[Self]:
        """One game for each id among `parts`, such as the `Episodes` of several policies.

        The games view the step data. It is copied only where consecutive chunks of one agent have to be joined.
        """
        games = []
        for id_, pieces in pieces_by_game(parts).items():
            game, *later = (cls(id_)._over(*piece) for piece in pieces)
            for successor in later:
                game.concat_episode(successor)
            games.append(game)
        return games

    def __len__(self) -> int:
        return self.timeline.now - self.timeline.start

    def __repr__(self) -> str:
        steps = {agent: player.chunk.steps for agent, player in self.players.items()}
        return (
            f"MultiAgentEpisode(id={self.id_!r}, env_t={self.env_t_started}..{self.env_t}, steps={steps}, "
            f"return={self.get_return():g}, {self._status})"
        )

    @property
    def env_t_started(self) -> int:
        return self.timeline.start

    @property
    def env_t(self) -> int:
        return self.timeline.now

    @property
    def is_reset(self) -> bool:
        return self._is_reset

    @property
    def is_terminated(self) -> bool:
        return self.timeline.terminated

    @property
    def is_truncated(self) -> bool:
        return self.timeline.truncated

    @property
    def agent_ids(self) -> set[Any]:
        """The agents with an observation in the chunk or its lookback."""
        return set(self.players)

    @property
    def agent_episodes(self) -> dict[Any, SingleAgentEpisode]:
        """Each agent's closed steps so far. Changing one of these does not change the game."""
        return {
            agent: SingleAgentEpisode.over(
                player.chunk.shared(), self.id_, agent, self.observation_space.get(agent), self.action_space.get(agent)
            )
            for agent, player in self.players.items()
        }

    def agent_steps(self) -> int:
        return sum(player.chunk.steps for player in self.players.values())

    def get_terminateds(self) -> dict[Any, bool]:
        return {agent: player.chunk.terminated for agent, player in self.players.items()} | {ALL: self.is_terminated}

    def get_truncateds(self) -> dict[Any, bool]:
        return {agent: player.chunk.truncated for agent, player in self.players.items()} | {ALL: self.is_truncated}

    def get_agents_that_stepped(self) -> set[Any]:
        return {agent for agent, player in self.players.items() if player.observed_at == self.env_t}

    def get_agents_to_act(self) -> set[Any]:
        now = self.timeline.now
        return {agent for agent, player in self.players.items() if player.observed_at == now and not player.chunk.done}

    def get_return(self, include_hanging_rewards: bool = False) -> float:
        """The sum over closed steps; on request also hanging steps, and rewards paid to agents before they joined."""
        total = sum((player.chunk.total_reward() for player in self.players.values()), 0.0)
        if include_hanging_rewards:
            total += sum(player.hanging_reward(self.env_t) for player in self.players.values())
            total += self.timeline.entry_rewards.total(self.env_t_started, self.env_t)
        return total

    def add_env_reset(self, *, observations: ByAgent, infos: ByAgent | None = None) -> None:
        self._check_fresh()
        for agent, observed in self._observation_rows(observations, infos, self.env_t).items():
            self._join(agent, observed)
        self._is_reset = True

    def add_env_step(
        self,
        observations: ByAgent,
        actions: ByAgent,
        rewards: ByAgent,
        infos: ByAgent | None = None,
        *,
        terminateds: ByAgent | None = None,
        truncateds: ByAgent | None = None,
        extra_model_outputs: ByAgent | None = None,
    ) -> None:
        """Go from env time t to t + 1. Actions and extra outputs belong to t, observations and infos to t + 1."""
        self._check_can_step()
        players = self.players
        for agent in (*observations, *rewards):
            if agent in self.timeline.exits:
                raise ValueError(f"Agent {agent!r} has finished, so it can get no further observation or reward.")
        acted = self._action_rows(actions, extra_model_outputs or {})
        paid = {agent: as_reward(reward) for agent, reward in rewards.items()}
        observed = self._observation_rows(observations, infos, self.env_t + 1)
        ends = self._ends(observations, terminateds or {}, truncateds or {}) if terminateds or truncateds else {}
        game_end = ends.pop(ALL, None)
        for agent in players:
            if agent in ends and agent not in observed:
                observed[agent] = self._repeated_row(agent, ends[agent])
            if agent in observed and agent not in acted:
                self._check_can_close(agent)

        # Nothing below can fail, so a refused call has changed nothing.
        self._own_payments()
        timeline = self.timeline
        for agent, row in acted.items():
            players[agent].hanging = row
        for agent, amount in paid.items():
            payments = players[agent].payments if agent in players else timeline.entry_rewards
            payments.add(timeline.now, amount)
        timeline.now += 1
        for agent, row in observed.items():
            if agent in players:
                players[agent].close(row, ends.get(agent, (False, False)))
            elif agent not in ends:
                self._join(agent, row)
        for agent, (terminated, _) in ends.items():
            timeline.exits[agent] = (timeline.now, terminated and agent in players)
        if game_end:
            timeline.terminated, timeline.truncated = game_end
        elif ends:
            timeline.end_if_deserted(players)

    def get_observations(
        self, indices: Indices = None, agent_ids: Any = None, **options: Unpack[GameIndexOptions]
    ) -> Any:
        """A dict by agent: one item each for an int, a sequence for a list, a slice or None."""
        return self._get("obs", indices, agent_ids, options)

    def get_infos(self, indices: Indices = None, agent_ids: Any = None, **options: Unpack[GameIndexOptions]) -> Any:
        return self._get("infos", indices, agent_ids, options)

    def get_actions(self, indices: Indices = None, agent_ids: Any = None, **options: Unpack[GameIndexOptions]) -> Any:
        return self._get("actions", indices, agent_ids, options)

    def get_rewards(self, indices: Indices = None, agent_ids: Any = None, **options: Unpack[GameIndexOptions]) -> Any:
        return self._get("rewards", indices, agent_ids, options)

    def get_extra_model_outputs(
        self, key: str, indices: Indices = None, agent_ids: Any = None, **options: Unpack[GameIndexOptions]
    ) -> Any:
        return self._get(checked_output_name(key), indices, agent_ids, options)

    def slice(self, slice_: builtins.slice, *, len_lookback_buffer: int | None = None) -> Self:
        """Env steps a to b - 1 as a new chunk that shares this one's data. A step belongs to where it closes."""
        timeline = self.timeline
        start, stop = slice_bounds(slice_, len(self))
        start, stop = timeline.start + start, timeline.start + stop
        lookback = timeline.lookback if len_lookback_buffer is None else checked_lookback(len_lookback_buffer)

        start_rows = {agent: player.latest_row(start) for agent, player in self.players.items()}
        first = start - lookback
        for agent, player in self.players.items():
            if not player.finished_by(start):
                first = min(first, player.time(max(player.chunk.first, start_rows[agent] - lookback)))
        first = max(first, timeline.first)
        players = {
            agent: player.window(first, start_rows[agent], stop)
            for agent, player in self.players.items()
            if first <= player.time(start_rows[agent]) <= stop
        }
        return self._over(timeline.window(first, start, stop, lookback), players, is_reset=self.is_reset)

    def concat_episode(self, other: Self) -> None:
        """Append the chunk that starts where this one ends, and take over its flags and hanging steps."""
        self._check_continues_with(other)
        self._own_payments()
        timeline, start, stop = self.timeline, other.env_t_started, other.env_t
        for agent, later in other.players.items():
            if later.finished_by(start):
                continue
            if agent not in self.players:
                self._join(agent, later.chunk.observation_at(later.chunk.start))
            self.players[agent].chunk.extend(later.chunk)
            self.players[agent].payments.extend(later.payments.between(start, stop))
            self.players[agent].hanging = later.hanging
        timeline.entry_rewards.extend(other.timeline.entry_rewards.between(start, stop))
        timeline.exits |= other.timeline.exits
        timeline.now = stop
        timeline.terminated |= other.is_terminated
        timeline.truncated |= other.is_truncated

    def to_numpy(self) -> Self:
        """From now on, getters give arrays in place of lists, infos aside."""
        chunks = [player.chunk.to_arrays() for player in self.players.values()]
        for player, chunk in zip(self.players.values(), chunks, strict=True):
            player.chunk = chunk
        return self

    def get_state(self) -> dict[str, Any]:
        return {
            "id_": self.id_,
            "spaces": {"observation_space": self.observation_space, "action_space": self.action_space},
            "is_reset": self.is_reset,
            "timeline": self.timeline.get_state(),
            "seats": {
                agent: (player.chunk.get_state(), player.notes(self.timeline)) for agent, player in self.players.items()
            },
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        players = {agent: Player.from_notes(Chunk(**chunk), notes) for agent, (chunk, notes) in state["seats"].items()}
        timeline = Timeline.from_state(state["timeline"])
        return cls(state["id_"], **state["spaces"])._over(timeline, players, is_reset=state["is_reset"])

    def _over(self, timeline: Timeline, players: dict[AgentId, Player], *, is_reset: bool = True) -> Self:
        """Another chunk of this game."""
        game = type(self).__new__(type(self))
        game.id_, game.observation_space, game.action_space = self.id_, self.observation_space, self.action_space
        game.timeline, game.players, game._is_reset, game._owns_payments = timeline, players, is_reset, False
        return game

    def _get(self, name: str, indices: Indices, agent_ids: Any, options: GameIndexOptions) -> Any:
        return read_game(self.timeline, self.players, name, indices, agent_ids, is_reset=self.is_reset, **options)

    def _own_payments(self) -> None:
        if not self._owns_payments:
            self.timeline, self._owns_payments = self.timeline.copy(), True
            for player in self.players.values():
                player.payments = player.payments.between(self.timeline.first, self.env_t)

    def _join(self, agent: AgentId, observed: Row) -> None:
        chunk = Chunk.of_lists({name: [item] for name, item in observed.items()})
        chunk.examples = {"actions": example_of(self.action_space.get(agent))}
        chunk.as_arrays = any(player.chunk.as_arrays for player in self.players.values())
        self.players[agent] = Player(chunk)

    def _observation_rows(self, observations: ByAgent, infos: ByAgent | None, time: int) -> dict[AgentId, Row]:
        if ALL in observations:
            raise ValueError(f"'{ALL}' stands for the whole game, so it cannot name an agent.")
        rows = {}
        for agent, observation in observations.items():
            if agent in self.observation_space:
                check_shape(observation, self.observation_space[agent], f"The observation of agent {agent!r}")
            rows[agent] = observation_row(observation, infos.get(agent) if infos else None)
            rows[agent]["env_t"] = time
        return rows

    def _action_rows(self, actions: ByAgent, outputs: ByAgent) -> dict[AgentId, Row]:
        due = self.get_agents_to_act()
        if actions.keys() != due:
            raise ValueError(f"The agents to act are {sorted(due, key=repr)}, but actions came for {list(actions)}.")
        if idle := [agent for agent in outputs if agent not in due and outputs[agent]]:
            raise ValueError(f"Extra model outputs came for {idle}, which did not act.")
        rows = {}
        for agent, action in actions.items():
            if agent in self.action_space:
                check_shape(action, self.action_space[agent], f"The action of agent {agent!r}")
            rows[agent] = action_row(action, outputs.get(agent))
            self.players[agent].chunk.check_outputs(rows[agent])
        return rows

    def _ends(self, observations: ByAgent, terminateds: ByAgent, truncateds: ByAgent) -> dict[AgentId, Flags]:
        """The flags of those that finish in this step, `ALL` included."""
        ends = {}
        for agent in (*terminateds, *truncateds):
            flags = bool(terminateds.get(agent)), bool(truncateds.get(agent))
            if any(flags):
                ends[agent] = flags
        if ALL in ends:
            ends = dict.fromkeys((*self.players, *observations), ends[ALL]) | ends
        return {agent: flags for agent, flags in ends.items() if agent not in self.timeline.exits}

    def _repeated_row(self, agent: AgentId, flags: Flags) -> Row:
        """The final observation of an agent that finishes without one."""
        terminated, _ = flags
        if not terminated:
            raise ValueError(f"Agent {agent!r} is truncated without an observation, and its value target needs one.")
        chunk = self.players[agent].chunk
        return chunk.observation_at(chunk.last) | {"env_t": self.env_t + 1}

    def _check_can_close(self, agent: AgentId) -> None:
        player = self.players[agent]
        if player.hanging is None:
            raise ValueError(f"The last action of agent {agent!r} is unknown: this game was built from closed steps.")
        player.chunk.check_outputs(player.hanging)

    def _check_continues_with(self, other: Self) -> None:
        self._check_same_trajectory(other)
        now = self.env_t
        if now != other.env_t_started:
            raise ValueError(
                f"The chunks do not meet: the first ends at env_t={now}, and the second starts at "
                f"env_t={other.env_t_started}."
            )
        if len(other):
            self._check_running("append steps")
        playing = {agent for agent, player in self.players.items() if not player.chunk.done}
        active = {agent: player for agent, player in other.players.items() if not player.finished_by(now)}
        joining = {agent for agent, player in active.items() if player.time(player.chunk.start) > now}
        if strays := (playing ^ (active.keys() - joining)) | (joining & self.timeline.exits.keys()):
            raise ValueError(f"The chunks do not meet: only one has {sorted(strays, key=repr)} playing at env_t={now}.")
        for agent in playing:
            self.players[agent].chunk.check_continues_with(active[agent].chunk, f" of agent {agent!r}")
