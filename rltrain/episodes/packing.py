"""Joining the columns of several chunks, or of several `Episodes`, into flat arrays."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.episodes.chunk import Chunk
from rltrain.episodes.multi_agent import MultiAgentEpisode
from rltrain.episodes.single_agent import SingleAgentEpisode
from rltrain.episodes.values import object_array
from rltrain.episodes.views import follows_observations
from rltrain.trees import Tree, tree_map


class Stretch(NamedTuple):
    """Consecutive rows of the result. A column may stop short of the last row, which is then padded."""

    columns: dict[str, Tree]
    rows: int
    stores_steps: bool


def unpacked(
    episodes: Iterable[SingleAgentEpisode | MultiAgentEpisode], agents: Collection[Any] | None
) -> tuple[list[SingleAgentEpisode], list[Any]]:
    """One single-agent episode for each chunk to pack, and its entry in `Episodes.game_notes`."""
    views: list[SingleAgentEpisode] = []
    notes: list[Any] = []
    for episode in episodes:
        if not episode.is_reset:
            raise ValueError(f"Episode {episode.id_!r} is not reset, so it has no rows to pack.")
        if isinstance(episode, SingleAgentEpisode):
            views.append(episode)
            notes.append(None)
            continue
        timeline = episode.timeline.get_state()
        for agent, view in episode.agent_episodes.items():
            if agents is None or agent in agents:
                views.append(view)
                notes.append((timeline, episode.players[agent].notes(episode.timeline)))
    return views, notes


def stretch_of(chunk: Chunk) -> Stretch:
    columns = {name: chunk.arrays(name) for name in chunk.columns}
    infos = columns.pop("infos", ())
    if any(not isinstance(info, dict) or info for info in infos):
        columns["infos"] = object_array(infos)
    return Stretch(columns, chunk.last - chunk.first + 1, chunk.stores_steps)


def offsets_of(row_counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(row_counts, dtype=np.int64)])


def id_array(ids: Sequence[Hashable]) -> np.ndarray:
    if all(isinstance(id_, int | np.integer) and abs(int(id_)) < 2**63 for id_ in ids):
        return np.array(ids, np.int64)
    return object_array(ids)


def joined_columns(stretches: Sequence[Stretch]) -> dict[str, Tree]:
    if not stretches:
        return {name: np.zeros(0, np.float32) for name in ("obs", "actions", "rewards")}
    *starts, rows = offsets_of([stretch.rows for stretch in stretches]).tolist()
    placed = list(zip(starts, stretches, strict=True))
    # A stretch of bare observations says nothing about the columns of steps, or about their shapes.
    with_steps = [(start, stretch) for start, stretch in placed if stretch.stores_steps] or placed[:1]
    columns = {}
    for name in dict.fromkeys(name for stretch in stretches for name in stretch.columns):
        sources = placed if follows_observations(name) else with_steps
        pieces = {start: stretch.columns[name] for start, stretch in sources if name in stretch.columns}
        if name == "infos":
            pieces |= {
                start: object_array([{} for _ in range(stretch.rows)])
                for start, stretch in placed
                if start not in pieces
            }
        if 0 < len(pieces) < len(sources):
            raise ValueError(f"Only some of the episodes have the column '{name}', so they cannot share one layout.")
        if pieces:
            columns[name] = _joined(name, pieces, rows)
    return columns


def _joined(name: str, pieces: dict[int, Tree], rows: int) -> Tree:
    """One column of `rows` rows, from pieces keyed by the row at which they start."""
    shapes = [tree_map(lambda leaf: list(leaf.shape[1:]), piece) for piece in pieces.values()]
    for shape in shapes:
        if shape != shapes[0]:
            raise ValueError(
                f"The items of '{name}' have shape {shapes[0]} in one episode and {shape} in another. "
                "Episodes or agents with unlike spaces need an Episodes each."
            )

    def joined_leaf(*leaves: Any) -> np.ndarray:
        joined = np.zeros((rows, *leaves[0].shape[1:]), np.result_type(*{leaf.dtype for leaf in leaves}))
        for start, leaf in zip(pieces, leaves, strict=True):
            joined[start : start + len(leaf)] = leaf
        return joined

    return tree_map(joined_leaf, *pieces.values())
