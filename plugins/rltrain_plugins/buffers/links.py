"""The links between rows, and the kernel that gives rows their slots and takes the slots back.

A row holds an observation and the step that led to it. So a step adds exactly one row, which never changes
afterwards, and a chain of rows starts with one that has only an observation.
"""

import numpy as np
from numba import njit

NONE = -1

PREVIOUS, NEXT, HOLDS, TERMINAL = range(4)
"""The columns of `links`. HOLDS counts the tables that list the row's step. Free slots are chained by NEXT."""

FREE = -1
"""HOLDS of a slot without a row."""

SLOT, OBSERVATION, STEP = range(3)
"""The columns of `moves`: where a new row goes, and the rows of `Episodes` that its two halves come from."""


@njit(cache=True, inline="always")
def _release(links: np.ndarray, row: int, behind: int, ahead: int, free: int) -> int:
    """Let go of a step, and free the rows that no held step reads. Returns the first free slot.

    A step reads from `behind` rows before its own to `ahead` rows after it. Distances here count from `row`.
    """
    links[row, HOLDS] -= 1
    if links[row, HOLDS] > 0:
        return free
    first, last = -behind, ahead
    other, distance = links[row, NEXT], 1
    while other != NONE and distance <= behind + ahead:
        if links[other, HOLDS] > 0:
            last = distance - behind - 1
            break
        other, distance = links[other, NEXT], distance + 1
    position = 0
    other, distance = links[row, PREVIOUS], -1
    while other != NONE and distance >= -behind - ahead:
        if links[other, HOLDS] > 0:
            first = distance + ahead + 1
            break
        if distance >= first:
            row, position = other, distance
        other, distance = links[other, PREVIOUS], distance - 1
    while row != NONE and position <= last:
        before, after = links[row, PREVIOUS], links[row, NEXT]
        if position >= first:
            if before != NONE:
                links[before, NEXT] = NONE
            if after != NONE:
                links[after, PREVIOUS] = NONE
            links[row, HOLDS], links[row, NEXT], free = FREE, free, row
        row, position = after, position + 1
    return free


@njit(cache=True)
def link_chunks(
    chunks: np.ndarray,
    keep_at: np.ndarray,
    links: np.ndarray,
    step_ids: np.ndarray,
    recent: np.ndarray,
    kept: np.ndarray,
    moves: np.ndarray,
    behind: int,
    ahead: int,
    added: int,
    used: int,
    free: int,
) -> tuple[int, int, int]:
    """Append chunks step by step, evicting as it goes. Returns the number of `moves`, and the new `used` and `free`.

    `chunks` has five numbers for each: first step's row, steps, lookback, the id of the step it follows, terminated.
    """
    count, first_id, place = 0, added, added % len(recent)
    for i in range(0, len(chunks), 5):
        start, steps, lookback, follows = chunks[i], chunks[i + 1], chunks[i + 2], chunks[i + 3]
        tail, first = NONE, start - min(lookback, behind - 1)
        if follows >= max(0, added - len(recent)):
            tail, first = recent[follows % len(recent)], start + 1
        elif steps == 0:
            continue
        for source in range(first, start + steps + 1):
            if free == NONE:
                row, used = used, used + 1
            else:
                row, free = free, links[free, NEXT]
            links[row, PREVIOUS], links[row, NEXT], links[row, HOLDS], links[row, TERMINAL] = tail, NONE, 0, 0
            moves[count, SLOT], moves[count, OBSERVATION], moves[count, STEP] = row, source, NONE
            if tail != NONE:
                links[tail, NEXT], moves[count, STEP] = row, source - 1
            step_ids[row], tail, count = added, row, count + 1
            if source <= start:
                continue
            links[row, HOLDS] = 1
            if len(kept) and keep_at[added - first_id] != NONE:
                keep, links[row, HOLDS] = keep_at[added - first_id], 2
                if added >= len(kept):
                    free = _release(links, kept[keep], behind, ahead, free)
                kept[keep] = row
            if added >= len(recent):
                free = _release(links, recent[place], behind, ahead, free)
            recent[place] = row
            added, place = added + 1, place + 1 if place + 1 < len(recent) else 0
        links[tail, TERMINAL] = chunks[i + 4]
    return count, used, free
