"""A dataset, ready to value one policy after another."""

import dataclasses
import logging
import math
from collections.abc import Iterable

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rltrain.episodes.columnar import Episodes, concatenated_ranges
from rltrain.errors import UserError
from rltrain.estimation import fitted_q
from rltrain.estimation.importance import importance_value
from rltrain.estimation.relevance import relevance
from rltrain.policy.following import actions_along
from rltrain.policy.module import PolicyModule
from rltrain.spaces import Flatten, Spaces, space_tree, zeros
from rltrain.support.moments import Moments
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.trees import Tree, leaves, tree_map

_FITS, _STUDENT_T = 4, 3.18  # and the 97.5% point of their spread
_MOST_STEPS, _MOST_INPUTS, _LONGEST = 100_000, 2048, 20_000
_NEIGHBOURS, _NEAR, _LEAST_COVERAGE = 32, 0.2, 0.8
_LONG_EPISODES, _MOST_OUTLASTING = 0.95, 1.25  # a quantile of the logged lengths, and how far the policy's may pass it


def can_estimate(spaces: Spaces) -> bool:
    return Flatten(spaces.observation).width <= _MOST_INPUTS


def usual_gamma(longest_episode: int) -> float:
    """Where no one policy's discount should decide. It looks a fifth of an episode ahead, as the algorithms' does."""
    return round(min(0.99, max(0.96, 1 - 5 / longest_episode)), 4)


class Estimator:
    """`pieces` hold whole episodes, in the env's units. Of a large dataset, a random share of them is kept."""

    def __init__(self, pieces: Iterable[Episodes], spaces: Spaces, gamma: float | None, seed: int) -> None:
        if not can_estimate(spaces):
            raise UserError(f"An estimate takes up to {_MOST_INPUTS:,} values in an observation. Evaluate in an env.")
        self._spaces, self._seed, self._warned = spaces, derive_seed(seed, "estimate"), False
        self._episodes = episodes = sample_episodes(pieces, spaces, _MOST_STEPS)
        self._gamma = gamma = usual_gamma(int(episodes.lengths.max())) if gamma is None else gamma
        self._rows, lengths = episodes.step_rows, episodes.lengths
        self._rewards, times = episodes.columns["rewards"][self._rows], _times(lengths)
        self._logged_value = (gamma**times @ self._rewards).item() / len(episodes)

        self._features = _standardized(Flatten(spaces.observation), episodes.columns["obs"], self._rows)
        longest = lengths == lengths.max()
        is_timed = (longest & episodes.terminated).sum() > max(1, len(episodes) / 5)
        if is_timed:  # a time limit that is logged as a termination would otherwise look like a chance event
            clock = torch.from_numpy(_times(lengths + 1) / lengths.max()).float()[:, None]
            self._features = torch.cat([self._features, 3 * clock - 1.5, 3.0 * (clock > 1 - 1.5 / lengths.max())], 1)
        # An episode that ended could have lasted to the time limit, which shows only if some episode met it.
        limit = lengths.max() if is_timed or (longest & ~episodes.terminated).any() else _LONGEST
        felt = math.ceil(math.log(1e-3) / math.log(gamma)) if 0 < gamma < 1 else 1 if gamma == 0 else _LONGEST
        self._horizons = np.where(episodes.terminated, limit, lengths).clip(max=min(felt, _LONGEST))

    def estimate(self, module: PolicyModule) -> dict[str, float]:
        """Discounted returns from the episodes' starts, of the greedy policy and of the log."""
        episodes, rows = self._episodes, self._rows
        with global_generators(self._seed):
            both = episodes.columns["actions"], actions_along(module, episodes)
            logged, chosen = (self._action_features(module, actions) for actions in both)
            values, lasting = self._fits(logged, chosen)
            coverage = _coverage(self._features[rows], logged[rows], chosen[rows])
            second = None
            if isinstance(self._spaces.action, Discrete):
                choices = logged[rows].argmax(1), chosen[rows].argmax(1)
                second = importance_value(self._features[rows], *choices, self._rewards, episodes.lengths, self._gamma)
        long = int(np.quantile(episodes.lengths, _LONG_EPISODES))
        if coverage < _LEAST_COVERAGE:
            self._warn(
                f"at {1 - coverage:.0%} of the logged observations, no like step has its action. Log more varied "
                "actions, or keep closer to the data."
            )
        elif lasting > _MOST_OUTLASTING * (self._gamma ** np.arange(long)).sum():
            self._warn(
                f"{_LONG_EPISODES:.0%} of the logged episodes end within {long:,} steps, and its own would go on well "
                "past that. Log longer episodes, or look less far ahead with a lower eval.gamma."
            )
        middle, margin = values.mean().item(), _STUDENT_T * values.std(ddof=1).item()
        return {
            "estimated_value": middle,
            "estimated_value_low": middle - margin,
            "estimated_value_high": middle + margin,
            **({} if second is None else {"importance_value": second}),
            "logged_value": self._logged_value,
            "estimate_coverage": coverage,
            "estimate_gamma": self._gamma,
        }

    def _warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("rltrain").warning(
                "The policy acts too far from the data for the estimate to mean much: %s", why
            )

    def _action_features(self, module: PolicyModule, actions: Tree) -> Tensor:
        """Choices are one-hot, and bounded amounts span [-1, 1]. Others take the spread of the logged ones."""
        action_map = module.pipeline.action_map
        flatten = Flatten(action_map.policy_space)

        def features(actions: Tree) -> Tensor:
            return flatten(tree_map(torch.from_numpy, module.accelerator.on_arrays(action_map.from_env, actions)))

        if all(space.is_bounded() for space in leaves(space_tree(self._spaces.action)) if isinstance(space, Box)):
            return features(actions)
        logged = features(self._episodes.columns["actions"])[self._rows]
        return (features(actions) - logged.mean(0)) / (2 * logged.std(0, correction=0) + 1e-9)

    def _fits(self, logged: Tensor, chosen: Tensor) -> tuple[np.ndarray, float]:
        """Their values, and the discounted length of the policy's episodes.

        Each has weights of its own for the episodes, as in a Bayesian bootstrap, and a network of its own.
        """
        episodes, rows, unit = self._episodes, self._rows, np.abs(self._rewards).mean() or 1.0
        own = torch.cat([self._features, 2 * chosen], 1)
        steps = fitted_q.Transitions(
            pairs=torch.cat([self._features, 2 * logged], 1)[rows],
            next_pairs=own[rows + 1],
            rewards=torch.from_numpy(self._rewards / unit).float(),
            discounts=self._gamma * torch.from_numpy(~np.isin(rows + 1, episodes.last_rows[episodes.terminated])),
            firsts=own[episodes.starts],
            horizons=torch.from_numpy(self._horizons),
        )
        stretches = np.cumsum(_times(episodes.lengths) % max(1, len(rows) // 20) == 0) - 1  # if episodes are few
        values, (bearing, lasting) = [], relevance(steps)
        for _ in range(_FITS):
            weights = torch.empty(stretches[-1] + 1).exponential_()[stretches]
            shares = weights[episodes.lengths.cumsum() - episodes.lengths]
            starts = fitted_q.start_values(steps, weights * bearing)
            values.append([starts.mean().item(), (shares @ starts / shares.sum()).item()])
        plain, resampled = unit * np.array(values).T
        return resampled - resampled.mean() + plain.mean(), lasting


def _times(lengths: np.ndarray) -> np.ndarray:
    return concatenated_ranges(np.zeros_like(lengths), lengths)


def sample_episodes(pieces: Iterable[Episodes], spaces: Spaces, steps: int) -> Episodes:
    """Those with the lowest random keys, up to about `steps`, so that no more than twice that is ever held."""
    blanks = {"obs": zeros(spaces.observation, 0), "actions": zeros(spaces.action, 0), "rewards": np.zeros(0)}
    rng, kept, keys = np.random.default_rng(0), list[Episodes](), np.zeros(0)

    def thinned() -> tuple[list[Episodes], np.ndarray]:
        joined, order = Episodes.concatenate(kept), keys.argsort()
        chosen = np.sort(order[joined.lengths[order].cumsum() - joined.lengths[order] < steps])
        return [joined.select(chosen)], keys[chosen]

    for piece in pieces:
        columns = tree_map(
            lambda like, leaf: leaf.reshape(-1, *like.shape[1:]).astype(like.dtype), blanks, piece.columns
        )
        kept, keys = [*kept, dataclasses.replace(piece, columns=columns)], np.append(keys, rng.random(len(piece)))
        if sum(part.steps for part in kept) > 2 * steps:
            kept, keys = thinned()
    return thinned()[0][0]


def _standardized(flatten: Flatten, obs: Tree, rows: np.ndarray) -> Tensor:
    values, moments = flatten(tree_map(torch.from_numpy, obs)), Moments((flatten.width,))
    moments.add(values[rows])
    return moments.standardize(values, 10.0)


def _coverage(features: Tensor, logged: Tensor, chosen: Tensor) -> float:
    """The share of observations at which the policy's action is near one that was logged at a like observation."""
    known = torch.randperm(len(features))[:20_000]
    asked, count = known[:1000], min(_NEIGHBOURS, len(known))
    nearest = known[torch.cdist(features[asked], features[known]).topk(count, largest=False).indices]
    nearest[:, -1] = asked  # among many equal observations, its own step might not be drawn
    gaps = (logged[nearest] - chosen[asked, None]).abs()
    choices = ((logged == 0) | (logged == 1)).all(0) & ((chosen == 0) | (chosen == 1)).all(0)
    near = ((gaps * choices).sum(2) == 0) & ((gaps * ~choices).square().sum(2) <= _NEAR**2 * (~choices).sum())
    return near.any(1).float().mean().item()
