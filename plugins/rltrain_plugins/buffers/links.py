"""The links between rows, and the kernel that gives rows their slots and takes the slots back.

A row holds an observation and the step that led to it. So a step adds exactly one row, which never changes
afterwards, and a chain of rows starts with one that has only an observation.
"""

from typing import Any

import numpy as np

from rltrain_plugins.buffers.kernels import kernel

from .intrinsics import prefetch

NONE = -1
"""No step id, no place in a table, no row of `Episodes`."""

NO_ROW = np.uint32(0)
"""Slot 0 stays empty. That lets slots be unsigned, which spares Numba a test for a negative index at every access."""

PREVIOUS, NEXT, HOLDS, STATUS = range(4)
"""The columns of `links`. HOLDS counts the tables that list the row's step. Free slots are chained by NEXT."""

FREE, STORED, TERMINAL = range(3)
"""The values of STATUS."""

SLOT, SOURCE = range(2)
"""The columns of `moves`: each new row's slot, and the row of `Episodes` that has its observation."""


@kernel(inline="always")
def _release(links: np.ndarray, row: Any, behind: int, ahead: int, free: Any) -> Any:
    """Let go of a step, and free the rows that no held step reads. Returns the first free slot.

    A step reads from `behind` rows before its own to `ahead` rows after it. Distances here count from `row`.
    """
    links[row, HOLDS] -= 1
    first, last = -behind, ahead
    other, distance = row, 0
    while other and distance <= behind + ahead and not links[other, HOLDS]:
        other, distance = links[other, NEXT], distance + 1
    if other:
        last = distance - behind - 1
    other, distance, position = links[row, PREVIOUS], -1, 0
    while other and distance >= -behind - ahead and not links[other, HOLDS]:
        row, position = other, distance
        other, distance = links[other, PREVIOUS], distance - 1
    if other:
        first = distance + ahead + 1
    while row and position <= last:
        after = links[row, NEXT]
        if position >= first:
            links[links[row, PREVIOUS], NEXT] = links[after, PREVIOUS] = NO_ROW
            links[row, STATUS], links[row, NEXT], free = FREE, free, row
        row, position = after, position + 1
    return free


@kernel()
def link_chunks(
    chunks: np.ndarray,
    keep_at: np.ndarray,
    data: np.ndarray,
    links: np.ndarray,
    step_ids: np.ndarray,
    recent: np.ndarray,
    kept: np.ndarray,
    moves: np.ndarray,
    behind: int,
    ahead: int,
    added: int,
    used: int,
    first_free: int,
) -> tuple[int, int, int]:
    """Append chunks step by step, evicting as it goes. Returns the number of `moves`, `used` and `first_free`.

    `chunks` has five numbers for each: first step's row, steps, lookback, the id of the step it follows, terminated.
    """
    count, first_id, place, free = 0, added, added % len(recent), np.uint32(first_free)
    for i in range(0, len(chunks), 5):
        start, steps, lookback, follows = chunks[i], chunks[i + 1], chunks[i + 2], chunks[i + 3]
        tail, first = NO_ROW, start - min(lookback, behind - 1)
        if follows >= max(0, added - len(recent)):
            tail, first = recent[follows % len(recent)], start + 1
        elif steps == 0:
            continue
        for source in range(first, start + steps + 1):
            if free:
                row, free = free, links[free, NEXT]
            else:
                row, used = np.uint32(used), used + 1
            links[row, PREVIOUS], links[row, NEXT], links[row, HOLDS], links[row, STATUS] = tail, NO_ROW, 0, STORED
            prefetch(data, row * data.shape[1], data.shape[1])  # in the cache by the time it is written
            links[tail, NEXT] = row if tail else NO_ROW
            moves[np.uint64(count), SLOT], moves[np.uint64(count), SOURCE] = row, source
            step_ids[row], tail, count = added, row, count + 1
            if source <= start:
                continue
            links[row, HOLDS] = 1
            if len(kept) and keep_at[added - first_id] != NONE:
                keep, links[row, HOLDS] = keep_at[added - first_id], 2
                if kept[keep]:
                    free = _release(links, kept[keep], behind, ahead, free)
                kept[keep] = row
            evicted, recent[np.uint64(place)] = recent[np.uint64(place)], row
            if evicted:
                free = _release(links, evicted, behind, ahead, free)
            added, place = added + 1, place + 1 if place + 1 < len(recent) else 0
        links[tail, STATUS] = TERMINAL if chunks[i + 4] else STORED
    return count, used, int(free)
