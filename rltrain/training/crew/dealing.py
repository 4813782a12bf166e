"""Deals steps out to the learners: those of a dataset, and those of replay when the number of learners changes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.episodes.packing import offsets_of
from rltrain.episodes.views import take

_ROUNDS = 16  # enough to give each learner steps of every age, and few enough to leave most episodes whole


def owners(places: np.ndarray, total: int, learners: int) -> np.ndarray:
    """Who gets the steps at these places in a row of `total`. No two learners' counts differ by more than one."""
    block = max(1, total // (_ROUNDS * learners))
    whole = total - total % (block * learners)
    return np.where(places < whole, places // block % learners, (places - whole) * learners // max(1, total - whole))


def only(episodes: Episodes, kept: np.ndarray, lookback: int) -> Episodes:
    """The steps of a mask, with a chunk for each stretch of them. One that is cut short counts as truncated."""
    rows = episodes.step_rows[kept]
    opens = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
    starts, lengths = rows[opens], np.diff(opens, append=len(rows))
    chunks = np.searchsorted(episodes.offsets, starts, side="right") - 1
    before = np.minimum(lookback, starts - episodes.offsets[chunks])
    ends = starts + lengths == episodes.last_rows[chunks]
    rows = concatenated_ranges(starts - before, before + lengths + 1)
    return Episodes(
        columns={name: take(column, rows) for name, column in episodes.columns.items()},
        offsets=offsets_of(before + lengths + 1),
        lookback=before,
        ids=episodes.ids[chunks],
        t_started=episodes.t_started[chunks] + starts - episodes.starts[chunks],
        terminated=episodes.terminated[chunks] & ends,
        truncated=episodes.truncated[chunks] | ~ends,
        agents=None if episodes.agents is None else episodes.agents[chunks],
        policy=episodes.policy,
    )


def pooled(contents: Sequence[Episodes]) -> Episodes:
    """The `contents()` of several buffers as one, whose `order` counts steps from the oldest of them all."""
    contents = [part for part in contents if part.steps]
    ages = []
    for number, part in enumerate(contents):
        order = part.columns["order"]
        ages.append(np.where(order < 0, -1, order * 2**40 // (order.max() + 1) * len(contents) + number))
    if not contents:
        return Episodes.from_episodes([])
    episodes, age = Episodes.concatenate(contents), np.concatenate(ages)
    held = np.sort(age[episodes.step_rows])
    order = np.where(age < 0, -1, np.searchsorted(held[held >= 0], age))
    return dataclasses.replace(episodes, columns=episodes.columns | {"order": order})


def hand(episodes: Episodes, rank: int, learners: int, lookback: int) -> Episodes:
    """One learner's part of what was `pooled`, oldest first."""
    if not episodes.steps:
        return episodes
    order = episodes.columns["order"][episodes.step_rows]
    own = only(episodes, (order >= 0) & (owners(order, int((order >= 0).sum()), learners) == rank), lookback)
    return own.select(np.argsort(own.columns["order"][own.starts], kind="stable"))
