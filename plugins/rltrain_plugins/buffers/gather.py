"""The kernel that reads a batch out of linked rows."""

import numpy as np

from rltrain_plugins.buffers.kernels import kernel

from .intrinsics import copy_bytes, fill_bytes, prefetch
from .links import NEXT, PREVIOUS, STATUS, TERMINAL

NOT_STORED = -1
"""The field offset of the column `present`."""


@kernel()
def gather(
    data: np.ndarray,
    links: np.ndarray,
    table: np.ndarray,
    picks: np.ndarray,
    reads: np.ndarray,
    out: np.ndarray,
    rewards: np.ndarray,
    discounts: np.ndarray,
    taken: np.ndarray,
    behind: int,
    ahead: int,
    n_step: int,
    gamma: float,
) -> None:
    """For the steps at `table[picks % len(table)]`, work out n-step returns and carry out `reads` into `out`.

    `rewards`, `discounts` and `taken` (the m of n-step) are flat, with a sequence's length of entries for each pick.
    A read is: the field's offset and width; the first and last place in the window that must hold a row; the place
    to copy from; whether those three move on by m; and the offset and stride of its output.
    """
    size, width = len(picks), data.shape[1]
    length = len(taken) // max(1, size)
    window = np.empty((behind + 1 + ahead, size), np.uint32)
    for b in range(size):
        window[behind, b] = table[picks[b] % len(table)]
    # One place at a time for the whole batch, so that no load waits for the one before it.
    for turn in range(len(window)):
        place = behind + turn if turn <= ahead else behind + ahead - turn
        neighbour, link = (place - 1, NEXT) if place > behind else (place + 1, PREVIOUS)
        for b in range(size):
            if turn:
                window[place, b] = links[window[neighbour, b], link]
            row = window[place, b]
            prefetch(links, row * links.strides[0], 1)
            prefetch(data, row * width, width)

    reward = np.empty(1, np.float32)
    for b in range(size):
        for i in range(length):
            total, discount, m = 0.0, 1.0, 0
            while m < n_step and window[behind + i + m, b]:
                row = window[behind + i + m, b]
                copy_bytes(reward, 0, data, row * width, 4)
                total += discount * reward[0]
                discount, m = 0.0 if links[row, STATUS] == TERMINAL else discount * gamma, m + 1
            at = b * length + i
            rewards[at], discounts[at], taken[at] = total, discount if m else 0.0, m
        for r in range(len(reads)):
            offset, count, moved = reads[r, 0], reads[r, 1], reads[r, 5] * taken[b * length]
            at = reads[r, 6] + b * reads[r, 7]
            if not (window[reads[r, 2] + moved, b] and window[reads[r, 3] + moved, b]):
                fill_bytes(out, at, count, 0)
            elif offset == NOT_STORED:
                fill_bytes(out, at, count, 1)
            else:
                copy_bytes(out, at, data, window[reads[r, 4] + moved, b] * width + offset, count)
