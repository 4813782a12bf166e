"""The kernels that read a batch out of linked rows."""

import numpy as np

from rltrain_plugins.buffers.kernels import kernel

from .intrinsics import copy_bytes, fill_bytes, prefetch
from .links import NEXT, PREVIOUS, STATUS, TERMINAL

NOT_STORED = -1
"""The field offset of the column `present`."""


@kernel()
def sum_rewards(
    path: np.ndarray,
    step_rewards: np.ndarray,
    ends: np.ndarray,
    n_step: int,
    gamma: float,
    rewards: np.ndarray,
    discounts: np.ndarray,
    taken: np.ndarray,
) -> None:
    """n-step returns along a `path` of slots. It, its steps' rewards and their terminations are [places, B]."""
    length = len(path) - n_step + 1
    for b in range(path.shape[1]):
        for i in range(length):
            total, discount, m = 0.0, 1.0, 0
            while m < n_step and path[i + m, b]:
                total += discount * step_rewards[i + m, b]
                discount, m = 0.0 if ends[i + m, b] else discount * gamma, m + 1
            at = b * length + i
            rewards[at], discounts[at], taken[at] = total, discount if m else 0.0, m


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

    path = window[behind : behind + length + n_step - 1]
    step_rewards, ends = np.empty(path.shape, np.float32), np.empty(path.shape, np.bool_)
    for place in range(len(path)):
        for b in range(size):
            copy_bytes(step_rewards, 4 * (place * size + b), data, path[place, b] * width, 4)
            ends[place, b] = links[path[place, b], STATUS] == TERMINAL
    sum_rewards(path, step_rewards, ends, n_step, gamma, rewards, discounts, taken)
    for b in range(size):
        for r in range(len(reads)):
            offset, count, moved = reads[r, 0], reads[r, 1], reads[r, 5] * taken[b * length]
            at = reads[r, 6] + b * reads[r, 7]
            if not (window[reads[r, 2] + moved, b] and window[reads[r, 3] + moved, b]):
                fill_bytes(out, at, count, 0)
            elif offset == NOT_STORED:
                fill_bytes(out, at, count, 1)
            else:
                copy_bytes(out, at, data, window[reads[r, 4] + moved, b] * width + offset, count)
