"""Sorting the chunks of `Episodes` into games."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from rltrain.episodes.chunk import Chunk
from rltrain.episodes.single_agent import SingleAgentEpisode
from rltrain.episodes.timeline import AgentId, Player, Timeline

Piece = tuple[Timeline, dict[AgentId, Player]]
"""A stretch of one game."""
_Entry = tuple[AgentId, Chunk, Any]


class Chunks(Protocol):
    """What games are read from: `Episodes`."""

    columns: dict[str, Any]
    agents: np.ndarray | None
    game_notes: np.ndarray | None

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[SingleAgentEpisode]: ...


def pieces_by_game(parts: Iterable[Chunks]) -> dict[Hashable, list[Piece]]:
    """For each id, the stretches of its game in order of time."""
    entries: dict[Hashable, list[_Entry]] = defaultdict(list)
    for part in parts:
        if len(part) and (part.agents is None or "env_t" not in part.columns):
            raise ValueError("These are single-agent episodes: games need `agents` and the column 'env_t'.")
        for index, episode in enumerate(part):
            notes = None if part.game_notes is None else part.game_notes[index]
            entries[episode.id_].append((episode.agent_id, episode.chunk, notes))
    return {
        id_: _noted_pieces(game) if all(notes for _, _, notes in game) else [_inferred_piece(game)]
        for id_, game in entries.items()
    }


def _noted_pieces(entries: list[_Entry]) -> list[Piece]:
    pieces: dict[tuple[int, int], Piece] = {}
    for agent, chunk, (game, player) in entries:
        span = game["start"], game["now"]
        if span not in pieces:
            pieces[span] = Timeline.from_state(game), {}
        pieces[span][1][agent] = Player.from_notes(chunk, player)
    return [pieces[span] for span in sorted(pieces)]


def _inferred_piece(entries: list[_Entry]) -> Piece:
    """A game from closed steps alone. With no payments on record, a step's reward arrives when it closes."""
    players: dict[AgentId, Player] = {}
    for agent, chunk, _ in sorted(entries, key=lambda entry: (entry[1].t_started, entry[1].steps)):
        if agent in players:
            players[agent].chunk.check_continues_with(chunk, f" of agent {agent!r}")
            players[agent].chunk.extend(chunk)
        else:
            players[agent] = Player(chunk)
    starts = {agent: player.time(player.chunk.start) for agent, player in players.items()}
    # An agent with earlier steps closed the last of them before this stretch. Any other may be a late joiner.
    resumed = [time for agent, time in starts.items() if players[agent].chunk.t_started]
    timeline = Timeline(
        first=min(player.time(player.chunk.first) for player in players.values()),
        start=max(resumed, default=min(starts.values())),
        now=max(player.observed_at for player in players.values()),
        lookback=max(player.chunk.lookback for player in players.values()),
        exits={
            agent: (player.observed_at, player.chunk.terminated)
            for agent, player in players.items()
            if player.chunk.done
        },
    )
    timeline.end_if_deserted(players)
    return timeline, players
