"""The getters of a multi-agent episode, in env time and in agent time."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

from rltrain.episodes.indexing import IndexOptions, Indices, resolve
from rltrain.episodes.timeline import AgentId, Player, Timeline
from rltrain.episodes.views import follows_observations


class GameIndexOptions(IndexOptions, total=False):
    env_steps: bool
    """Index env time (the default), not each agent's own steps."""
    return_list: bool
    """Give one dict for each env time, not one sequence for each agent."""


def read_game(
    timeline: Timeline,
    players: dict[AgentId, Player],
    name: str,
    indices: Indices,
    agent_ids: Any,
    *,
    env_steps: bool = True,
    neg_index_as_lookback: bool = False,
    fill: Any = None,
    return_list: bool = False,
    is_reset: bool,
) -> Any:
    if return_list and not env_steps:
        raise ValueError("return_list=True needs env_steps=True: agents' own steps do not line up in time.")
    positions_in = partial(resolve, indices, neg_index_as_lookback=neg_index_as_lookback, filled=fill is not None)
    players = _selected(players, agent_ids)
    if not env_steps:
        by_agent = {}
        for agent, player in players.items():
            pending = [] if indices is None else player.pending(name, timeline.now)
            positions = positions_in(_with_pending(player, name, pending))
            if isinstance(positions, int) or positions:
                by_agent[agent] = player.chunk.read(name, positions, fill, pending)
        return by_agent

    stop = timeline.now + (is_reset and follows_observations(name))
    slots = positions_in(range(timeline.first - timeline.start, stop - timeline.start))
    times = [timeline.start + slot for slot in ([slots] if isinstance(slots, int) else slots)]
    if not return_list and not isinstance(slots, int):
        return _sequences_by_agent(players, name, times, timeline.now, fill)
    dicts = _dicts_by_time(players, name, times, timeline.now, fill)
    return dicts if return_list else dicts[0]


def _selected(players: dict[AgentId, Player], agent_ids: Any) -> dict[AgentId, Player]:
    if agent_ids is None:
        return players
    is_one = isinstance(agent_ids, str | bytes) or not isinstance(agent_ids, Iterable)
    if is_one or (isinstance(agent_ids, Hashable) and agent_ids in players):
        agent_ids = [agent_ids]
    return {agent: players[agent] for agent in agent_ids if agent in players}


def _own_positions(player: Player, name: str, times: list[int], pending: list[Any]) -> list[int | None]:
    """For each env time, the position in the agent's own column, or None where it has nothing."""
    known, start = _with_pending(player, name, pending), player.chunk.start
    return [
        row - start if row - start in known and player.time(row) == time else None
        for row, time in zip(map(player.first_row_from, times), times, strict=True)
    ]


def _with_pending(player: Player, name: str, pending: list[Any]) -> range:
    stored = player.chunk.positions(name)
    return range(stored.start, stored.stop + len(pending))


def _sequences_by_agent(players: dict[AgentId, Player], name: str, times: list[int], now: int, fill: Any) -> dict:
    by_agent = {}
    for agent, player in players.items():
        pending = player.pending(name, now)
        positions = _own_positions(player, name, times, pending)
        if fill is None:
            positions = [position for position in positions if position is not None]
        if positions:
            by_agent[agent] = player.chunk.read(name, positions, fill, pending)
    return by_agent


def _dicts_by_time(players: dict[AgentId, Player], name: str, times: list[int], now: int, fill: Any) -> list[dict]:
    dicts: list[dict] = [{} for _ in times]
    for agent, player in players.items():
        pending = player.pending(name, now)
        for items, position in zip(dicts, _own_positions(player, name, times, pending), strict=True):
            if position is not None or fill is not None:
                items[agent] = player.chunk.read_one(name, position, fill, pending)
    return dicts
