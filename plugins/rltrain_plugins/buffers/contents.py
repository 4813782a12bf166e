"""Reads a ring's rows back as `Episodes`."""

import numpy as np

from rltrain import Episodes
from rltrain.trees import tree_map

from .links import FREE, PREVIOUS, STATUS, TERMINAL
from .ring import Ring
from .rows import REWARD, Field, Rows


def chains(ring: Ring, rows: Rows) -> tuple[Episodes, np.ndarray]:
    """A chunk for each chain of rows, oldest first, and the slot that has the step of each row of those chunks.

    That slot is 0 at a chunk's final observation.
    """
    links = ring.links[: ring.used]
    stored = links[:, STATUS] != FREE
    depths = (stored & (links[:, PREVIOUS] > 0)).astype(np.int64)
    heads = np.where(depths, links[:, PREVIOUS], np.arange(len(links)))
    while (heads != heads[heads]).any():  # each pass doubles the reach
        depths, heads = depths + depths[heads], heads[heads]
    slots = np.flatnonzero(stored)
    slots = slots[np.lexsort((depths[slots], heads[slots], ring.step_ids[heads[slots]]))]
    offsets = np.append(np.flatnonzero(depths[slots] == 0), len(slots))
    steps = np.append(slots[1:], 0)
    steps[offsets[1:] - 1] = 0

    def read(field: Field) -> np.ndarray:
        return rows.read(field, steps if field.lag else slots)

    columns = tree_map(read, rows.fields)
    columns["shaped_rewards" if "rewards" in columns else "rewards"] = read(REWARD)
    terminated = links[slots[offsets[1:] - 1], STATUS] == TERMINAL
    zeros = np.zeros(len(terminated), np.int64)
    episodes = Episodes(
        columns=columns,
        offsets=offsets,
        lookback=zeros,
        ids=np.arange(len(zeros)),
        t_started=zeros,
        terminated=terminated,
        truncated=~terminated,
    )
    return episodes, steps
