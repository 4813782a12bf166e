"""Sorting the chunks of `Episodes` into games."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

from rltrain.episodes.chunk import Chunk
from rltrain.episodes.timeline import AgentId, Seat, Timeline

if TYPE_CHECKING:
    from rltrain.episodes.columnar import Episodes

Piece = tuple[Timeline, dict[AgentId, Seat]]
"""A stretch of one game."""
_Entry = tuple[AgentId, Chunk, Any]


def pieces_by_game(parts: "Iterable[Episodes]") -> dict[Hashable, list[Piece]]:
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
    for agent, chunk, (game, seat) in entries:
        span = game["start"], game["now"]
        if span not in pieces:
            pieces[span] = Timeline.from_state(game), {}
        pieces[span][1][agent] = Seat.from_notes(chunk, seat)
    return [pieces[span] for span in sorted(pieces)]


def _inferred_piece(entries: list[_Entry]) -> Piece:
    """A game from closed steps alone. With no payments on record, a step's reward arrives when it closes."""
    seats: dict[AgentId, Seat] = {}
    for agent, chunk, _ in sorted(entries, key=lambda entry: (entry[1].t_started, entry[1].steps)):
        if agent in seats:
            seats[agent].chunk.check_continues_with(chunk, f" of agent {agent!r}")
            seats[agent].chunk.extend(chunk)
        else:
            seats[agent] = Seat(chunk)
    starts = {agent: seat.time(seat.chunk.start) for agent, seat in seats.items()}
    # An agent with earlier steps closed the last of them before this stretch. Any other may be a late joiner.
    resumed = [time for agent, time in starts.items() if seats[agent].chunk.t_started]
    timeline = Timeline(
        first=min(seat.time(seat.chunk.first) for seat in seats.values()),
        start=max(resumed, default=min(starts.values())),
        now=max(seat.observed_at for seat in seats.values()),
        lookback=max(seat.chunk.lookback for seat in seats.values()),
        exits={agent: (seat.observed_at, seat.chunk.terminated) for agent, seat in seats.items() if seat.chunk.done},
    )
    timeline.end_if_deserted(seats)
    return timeline, seats
