"""Many games behind the batched interface."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import flatten

from rltrain import UserError
from rltrain.errors import unknown
from rltrain.protocols import Agent, Arrivals, EnvRequest
from rltrain.spaces import CENTRAL, MASK, Spaces, with_entry, with_mask, write_observation, zeros
from rltrain.trees import Tree, assign, leaves, tree_map
from rltrain_plugins.envs.factories import call_all
from rltrain_plugins.envs.games import ParallelGame, Turn, TurnBasedGame
from rltrain_plugins.envs.snapshot import LONGEST_REPLAY, Snapshots


class _Rows:
    """A group's observations by slot, and the slots that arrive at this tick."""

    def __init__(self, spaces: Spaces, slots: int) -> None:
        self.obs = zeros(spaces.observation, slots)
        self.own = (
            {key: item for key, item in self.obs.items() if key != CENTRAL} if isinstance(self.obs, dict) else self.obs
        )
        self.arriving: list[tuple[int, float, bool, bool, bool, int, int]] = []
        self.infos: list[Mapping[str, Any]] = []

    def take(self, group: int) -> Arrivals:
        table = np.array(self.arriving, np.float64).reshape(-1, 7)
        slots, flags = table[:, 0].astype(np.int64), table[:, 2:5].T != 0
        obs = tree_map(lambda leaf: leaf.take(slots, axis=0), self.obs)
        arrivals = Arrivals(group, slots, obs, table[:, 1], flags[0], flags[1], flags[2], self.infos, table[:, 5:])
        self.arriving, self.infos = [], []
        return arrivals


@dataclass
class _Table:
    """One env, and the game in progress there."""

    game: ParallelGame | TurnBasedGame
    seats: dict[Agent, tuple[int, int]] = field(default_factory=dict)
    """Each agent's group and slot."""
    number: int = 0
    seed: int = 0
    t: int = 0
    playing: dict[Agent, None] = field(default_factory=dict)
    moves: list[dict[Agent, Any]] = field(default_factory=list)
    joint: dict[Agent, np.ndarray] = field(default_factory=dict)


class MultiAgentEnv:
    """`central` makes a game's whole state from its env and every agent's latest flattened observation."""

    def __init__(
        self,
        envs: Sequence[Any],
        spaces: Mapping[Agent, Spaces],
        request: EnvRequest,
        *,
        turn_based: bool,
        central: Callable[[Any, Mapping[Agent, np.ndarray]], Tree] | None = None,
        joint: bool = False,
    ) -> None:
        self.turn_based, self.env_steps = turn_based, 0
        self._spaces, self._request, self._central, self._joint = spaces, request, central, joint
        self._tables = [_Table(TurnBasedGame(env) if turn_based else ParallelGame(env)) for env in envs]
        for group, seats in enumerate(request.groups):
            for slot, (env, agent) in enumerate(seats):
                self._tables[env].seats[agent] = group, slot
        self._latest, self._finals = (
            [_Rows(spaces[seats[0][1]], len(seats)) for seats in request.groups] for _ in range(2)
        )
        self._actors: list[list[int]] = []
        self._snapshots = Snapshots(envs)
        self.unplayed: list[tuple[int, int, Agent, float]] | None = None
        self._rng, self._games = np.random.default_rng(0), 0

    def reset(self, seed: int) -> Sequence[Arrivals]:
        self._rng = np.random.default_rng(seed)
        for table in self._tables:
            self._start_next(table)
        self._snapshots.after_first_reset()
        return self._arrivals()

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        moves: list[dict[Agent, Any]] = [{} for _ in self._tables]
        for seats, slots, batch in zip(self._request.groups, self._actors, actions, strict=True):
            for row, slot in enumerate(slots):
                env, agent = seats[slot]
                moves[env][agent] = batch[row] if type(batch) is np.ndarray else tree_map(lambda a, i=row: a[i], batch)
        for table, move in zip(self._tables, moves, strict=True):
            self._play(table, move)
            if not table.playing and (table.game.over or table.t == self._request.horizon):
                self._start_next(table)
        self.env_steps += len(moves)
        return self._arrivals()

    def _start_next(self, table: _Table) -> None:
        self._games += 1
        self._start(table, self._games, int(self._rng.integers(2**31)))

    def _start(self, table: _Table, number: int, seed: int) -> None:
        table.number, table.seed, table.t, table.playing, table.moves, table.joint = number, seed, 0, {}, [], {}
        self._receive(table, table.game.start(seed))
        if table.game.over:
            raise UserError("The env has no live agent after reset. Its `agents` must list those that play.")

    def _play(self, table: _Table, move: dict[Agent, Any]) -> None:
        table.t += 1
        if table.t <= LONGEST_REPLAY:
            table.moves.append({agent: a if np.isscalar(a) else copy.deepcopy(a) for agent, a in move.items()})
        turns: Iterable[Turn] = table.game.step(move)
        if table.t == self._request.horizon:
            turns = self._cut_off(table, turns)
        self._receive(table, turns)
        if table.playing and table.game.over:
            raise UserError(f"Agent '{next(iter(table.playing))}' left the game without a termination or a truncation.")

    def _cut_off(self, table: _Table, turns: Iterable[Turn]) -> Iterable[Turn]:
        for turn in turns:
            yield turn._replace(truncated=not turn.terminated)
        yield from map(table.game.waiting, list(table.playing))

    def _receive(self, table: _Table, turns: Iterable[Turn]) -> None:
        written = []
        for agent, obs, reward, terminated, truncated, info in turns:
            if agent not in table.seats:
                raise unknown("agent", str(agent), map(str, table.seats), hint="List it in the env's possible_agents.")
            (group, slot), first, ends = table.seats[agent], agent not in table.playing, terminated or truncated
            if first and (ends or reward) and self.unplayed is not None:
                self.unplayed.append((table.number, *self._request.groups[group][slot], float(reward)))
            if ends and first:
                continue  # it never acted
            rows = (self._finals if ends else self._latest)[group]
            if obs is None:
                assign(rows.own, slot, tree_map(lambda leaf, i=slot: leaf[i], self._latest[group].own))
            else:
                self._write(table, agent, rows.own, slot, obs, info, ends)
            if ends:
                del table.playing[agent]
            else:
                table.playing[agent] = None
            truncated = truncated and not terminated
            rows.arriving.append((slot, 0 if first else reward, terminated, truncated, first, table.number, table.t))
            if self._request.infos:
                rows.infos.append(copy.deepcopy(info) if ends else info)
            written.append((rows, slot))
        if self._central is not None:
            state = self._central(table.game.env, table.joint)
            for rows, slot in written:
                assign(rows.obs[CENTRAL], slot, state)

    def _write(self, table: _Table, agent: Agent, target: Tree, slot: int, obs: Any, info: Any, ends: bool) -> None:
        spaces, own = self._spaces[agent], obs
        if spaces.mask_from_info:
            obs = with_mask(obs, {MASK: np.ones_like(target[MASK][slot])} if ends and MASK not in info else info)
        if self._central is not None:
            obs = with_entry(obs, CENTRAL, None)
        try:
            write_observation(target, slot, obs, spaces.observation)
        except UserError as error:
            raise UserError(f"Agent '{agent}': {error}") from None
        if self._joint:
            table.joint[agent] = np.asarray(flatten(table.game.env.observation_space(agent), own))

    def _arrivals(self) -> list[Arrivals]:
        finals = [rows.take(group) for group, rows in enumerate(self._finals) if rows.arriving]
        latest = [rows.take(group) for group, rows in enumerate(self._latest)]
        self._actors = [arrivals.slots.tolist() for arrivals in latest]
        return finals + latest

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        return call_all([table.game.env for table in self._tables], method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Each open game as its seed and moves, and the observations that playing them again must give."""
        games = [
            (table.number, table.seed, table.t, [list(move.items()) for move in table.moves]) for table in self._tables
        ]
        state = {"games": games, "seen": self._seen(), "actors": self._actors, "count": self._games}
        return state | {"rng": self._rng.bit_generator.state, "snapshots": self._snapshots.capture()}

    def restore(self, state: dict[str, Any]) -> bool:
        """A curriculum's level must be set before a game starts, and playing it again moves the env's counters."""
        self._games, self._rng.bit_generator.state = state["count"], state["rng"]
        snapshots, replayed = list(enumerate(state.get("snapshots", ()))), False
        for i, saved in snapshots:
            self._snapshots.restore(i, saved, arrays=False)
        with contextlib.suppress(Exception):  # the moves may be those that it has failed on
            replayed = self._games > 0 and self._replay(state)
        for i, saved in snapshots:
            self._snapshots.restore(i, saved)
        return replayed

    def _replay(self, state: dict[str, Any]) -> bool:
        for table, (number, seed, t, moves) in zip(self._tables, state["games"], strict=True):
            self._start(table, number, seed)
            for move in map(dict, moves):
                # A game that took another course is not played on: its moves may be illegal by now.
                if [self._request.groups[g][s][1] in move for g, s in self._take_actors()].count(True) != len(move):
                    return False
                self._play(table, move)
            self._take_actors()
            if table.t != t:
                return False
        self._actors = state["actors"]
        seen = self._seen()
        return len(seen) == len(state["seen"]) and all(map(np.array_equal, seen, state["seen"], strict=True))

    def _take_actors(self) -> list[tuple[int, int]]:
        self._arrivals()
        return [(group, slot) for group, slots in enumerate(self._actors) for slot in slots]

    def _seen(self) -> list[np.ndarray]:
        seats = [table.seats[agent] for table in self._tables for agent in table.playing]
        return [np.array(leaf[slot]) for group, slot in seats for leaf in leaves(self._latest[group].obs)]

    def close(self) -> None:
        for table in self._tables:
            table.game.env.close()
