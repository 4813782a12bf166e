"""Discounted sums along episodes."""

import itertools

import numpy as np

from rltrain.episodes.columnar import Episodes, concatenated_ranges

_MOST_UNSEEN = 4096  # open episodes that are carried although a call has no chunk of them


def discounted_sums(values: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """S[t] = values[t] + decays[t] * S[t + 1]. Each pass doubles the reach of the sums."""
    sums, decays, reach = values.copy(), decays.copy(), 1
    while np.count_nonzero(decays[:-reach] != 0):
        sums[:-reach] += decays[:-reach] * sums[reach:]
        decays[:-reach] = decays[:-reach] * decays[reach:]
        reach *= 2
    return sums


def running_returns(episodes: Episodes, gamma: float, carried: dict[str, float]) -> np.ndarray:
    """G[t] = gamma * G[t - 1] + r[t] at every step. `carried` holds the G of open episodes from call to call."""
    episodes = episodes if episodes.lengths.all() else episodes.select(episodes.lengths > 0)
    lengths = episodes.lengths
    times = concatenated_ranges(np.zeros_like(lengths), lengths)
    rewards = episodes.learning_rewards[episodes.step_rows].astype(np.float64)
    returns = discounted_sums(rewards[::-1], gamma * (times[::-1] > 0))[::-1]
    powers = np.cumprod(np.full(lengths.max(), gamma))
    ended, inherited, befores = episodes.terminated | episodes.truncated, np.zeros(len(lengths)), []
    linked = np.flatnonzero(~ended | (episodes.t_started > 0))
    agents = np.full(len(lengths), None) if episodes.agents is None else episodes.agents
    columns = episodes.ids, agents, episodes.t_started, ended, returns[lengths.cumsum() - 1], powers[lengths - 1]
    for episode, agent, t, done, own, power in zip(*(c[linked].tolist() for c in columns), strict=True):
        key = f"{episode} {agent}"
        befores.append(before := carried.pop(key, 0.0) * (t > 0))
        if not done:
            carried[key] = own + power * before
    inherited[linked] = befores
    # An episode whose end was dropped, or died with its worker, would stay for ever. Those come first.
    for key in list(itertools.islice(carried, max(0, len(carried) - _MOST_UNSEEN - len(linked)))):
        del carried[key]
    return returns + np.repeat(inherited, lengths) * powers[times]
