"""The interquartile mean and the percentile bootstrap, as Agarwal et al. 2021 recommend for few runs."""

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
