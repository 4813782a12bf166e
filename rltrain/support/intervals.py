"""The statistics that Agarwal et al. 2021 recommend for few runs, with their intervals."""

from collections.abc import Callable

import numpy as np

_RESAMPLES = 2000
_BLOCK = 2**21  # values resampled at a time


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without its lowest and highest quarter (rounded down)."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(values: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The 95% interval, [2, ...], of a statistic of the independent samples along the last axis.

    The statistic gets [..., resamples, samples] and returns [..., resamples]. Equal values give an equal interval.
    """
    rng, count = np.random.default_rng(0), values.shape[-1]
    blocks = np.array_split(np.arange(_RESAMPLES), min(_RESAMPLES, 1 + values.size * _RESAMPLES // _BLOCK))
    estimates = [statistic(values.take(rng.integers(count, size=(len(block), count)), axis=-1)) for block in blocks]
    return np.quantile(np.concatenate(estimates, axis=-1), [0.025, 0.975], axis=-1)


def probability_of_improvement(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float]:
    """That a sample like the first is above one like the second, with ties as halves, and its 95% interval.

    A bootstrap would claim certainty whenever a few runs do not overlap. This is Newcombe's (2006) score interval.
    """
    found = (1 + np.sign(first[:, None] - second).mean().item()) / 2
    p, size = np.linspace(0, 1, 2001), (len(first) + len(second)) / 2
    variance = p * (1 - p) * (1 + (size - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (len(first) * len(second))
    plausible = np.append(p[(found - p) ** 2 <= 1.96**2 * variance], found)
    return found, plausible.min().item(), plausible.max().item()
