"""Weighted per-decision importance sampling (Precup et al. 2000), for a greedy policy with discrete actions."""

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.accelerate import Adam
from rltrain.episodes.columnar import concatenated_ranges
from rltrain.estimation import fitted_q

_FEWEST_EPISODES = 10  # that effectively count at each step
_UPDATES = 400


def importance_value(
    features: Tensor, logged: Tensor, chosen: Tensor, rewards: np.ndarray, lengths: np.ndarray, gamma: float
) -> float | None:
    """`None` unless enough episodes do as the policy would for as long as the discount lets rewards count.

    Logs seldom hold the probabilities of their actions, so a classifier estimates those.
    """
    agrees, firsts = (logged == chosen).numpy(), lengths.cumsum() - lengths
    counted = gamma ** concatenated_ranges(np.zeros_like(lengths), lengths) > 0.01
    if np.logical_and.reduceat(agrees | ~counted, firsts).sum() < _FEWEST_EPISODES:
        return None
    ratios, weights, value = agrees / _probabilities(features, logged), np.ones(len(lengths)), 0.0
    for t in range(lengths.max()):
        rows = firsts[going := lengths > t] + t  # an episode that is over keeps its weight, and is paid nothing
        weights[going] *= ratios[rows]
        if not weights.any() or weights.sum() ** 2 < _FEWEST_EPISODES * np.square(weights).sum():
            return None if gamma**t > 0.01 else value
        weights /= weights.sum()
        value += gamma**t * (weights[going] @ rewards[rows]).item()
    return value


def _probabilities(features: Tensor, actions: Tensor) -> np.ndarray:
    layers = fitted_q.Features(features, torch.ones(len(features)))
    classifier = nn.Sequential(layers, nn.Linear(layers.width, int(actions.max()) + 1))
    optimizer = Adam(classifier.parameters(), lr=(rate := torch.zeros(())))
    for update, rows in enumerate(torch.randint(len(actions), (_UPDATES, 256))):
        rate.fill_(5e-3 * (1 - update / _UPDATES))
        fitted_q.descend(optimizer, nn.functional.cross_entropy(classifier(features[rows]), actions[rows]))
    with torch.no_grad():
        return classifier(features).softmax(1).gather(1, actions[:, None])[:, 0].clamp(min=1e-3).double().numpy()
