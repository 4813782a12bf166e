"""Advantages and value targets along chunks. Every array is a column: it has a value for each row of the episodes."""

from typing import NamedTuple

import numpy as np

from rltrain import Episodes, discounted_sums


def td_errors(episodes: Episodes, values: np.ndarray, gamma: float) -> np.ndarray:
    """r + gamma V' - V. A chunk bootstraps from its last observation, unless it terminated."""
    last = episodes.last_rows
    next_values = np.append(values[1:], 0.0)
    next_values[last[episodes.terminated] - 1] = 0
    deltas = episodes.learning_rewards + gamma * next_values - values
    deltas[last] = 0
    return deltas


def _decays(episodes: Episodes, decay: float) -> np.ndarray:
    """A trace stops at its chunk's end."""
    decays = np.full(episodes.offsets[-1], decay)
    decays[episodes.last_rows] = 0
    return decays


def advantages_of(episodes: Episodes, values: np.ndarray, *, gamma: float, gae_lambda: float) -> np.ndarray:
    """GAE; Schulman et al. 2016, eq. 16."""
    return discounted_sums(td_errors(episodes, values, gamma), _decays(episodes, gamma * gae_lambda))


class VTrace(NamedTuple):
    returns: np.ndarray
    advantages: np.ndarray
    """Of the action that was taken. A policy loss still has to weigh it by that action's own ratio."""


def vtrace(
    episodes: Episodes,
    values: np.ndarray,
    log_ratios: np.ndarray,
    *,
    gamma: float,
    gae_lambda: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
) -> VTrace:
    """Espeholt et al. 2018, eq. 1, for log(pi / mu) of each action. Where those are all 0, it is GAE.

    v - V = rho delta + gamma lambda c (v' - V'), with rho = min(rho_clip, ratio) and c = min(trace_clip, ratio).
    The advantage is delta + gamma lambda (v' - V'), which at a lambda of 1 is the paper's r + gamma v' - V.
    """
    deltas, decays = td_errors(episodes, values, gamma), _decays(episodes, gamma * gae_lambda)
    rho, c = (np.exp(np.minimum(log_ratios, np.log(clip))) for clip in (rho_clip, trace_clip))
    corrections = discounted_sums(rho * deltas, c * decays)
    return VTrace(values + corrections, deltas + decays * np.append(corrections[1:], 0.0))
