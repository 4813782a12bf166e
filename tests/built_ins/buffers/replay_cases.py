"""Episodes for the replay tests."""

from dataclasses import dataclass

import numpy as np
import torch

from rltrain import Episodes
from rltrain.trees import leaves, tree_map


@dataclass
class Chunk:
    """Steps `start` to `stop - 1` of an episode whose whole columns are given."""

    columns: dict
    start: int
    stop: int
    id: object = 0
    agent: object = None
    lookback: int = 0
    end: str = ""


def pack(*chunks):
    parts = [tree_map(lambda leaf, c=c: leaf[c.start - c.lookback : c.stop + 1], c.columns) for c in chunks]
    ids = np.empty(len(chunks), object)
    ids[:] = [chunk.id for chunk in chunks]
    return Episodes(
        columns=tree_map(lambda *pieces: np.concatenate(pieces), *parts),
        offsets=np.cumsum([0] + [len(part["rewards"]) for part in parts]),
        lookback=np.array([chunk.lookback for chunk in chunks]),
        ids=ids.astype(np.int64) if all(isinstance(item, int) for item in ids) else ids,
        t_started=np.array([chunk.start for chunk in chunks]),
        terminated=np.array([chunk.end == "terminated" for chunk in chunks]),
        truncated=np.array([chunk.end == "truncated" for chunk in chunks]),
        agents=None if chunks[0].agent is None else np.array([chunk.agent for chunk in chunks], object),
    )


def counting(steps, rewards=None):
    """Columns in which observation t is t + 1, and so are action t and, unless given, reward t."""
    count = np.arange(1, steps + 2)
    rewards = count if rewards is None else [*rewards, 99]
    return {"obs": count.astype(np.float32), "actions": count, "rewards": np.array(rewards, np.float32)}


def episode(steps, rewards=None, **chunk):
    return pack(Chunk(counting(steps, rewards), 0, steps, **chunk))


def draws(buffer, batches, name="index"):
    return torch.cat([buffer.sample()[name] for _ in range(batches)]).numpy()


def by_index(batch, name):
    return dict(zip(batch["index"].tolist(), batch[name].tolist(), strict=True))


def assert_same(actual, expected):
    """Equal trees, or lists of them, with equal shapes and dtypes."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_frequencies(counts, probabilities, trials):
    """Each count is within 4.5 standard deviations of its binomial mean."""
    probabilities = np.asarray(probabilities)
    spread = np.sqrt(trials * probabilities * (1 - probabilities))
    assert np.all(np.abs(counts - trials * probabilities) <= 4.5 * spread)


def all_contiguous(batch):
    return all(tensor.is_contiguous() for tensor in leaves(batch))
