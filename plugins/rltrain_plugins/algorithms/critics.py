"""Networks that value actions, and their TD losses."""

import math
from typing import Any

import torch
from gymnasium.spaces import Discrete, flatdim
from torch import Tensor, nn

from rltrain import AlgorithmSetup, Batch, Ensemble, Loss, Observations, Problem, masked_mean
from rltrain.distributions import masked
from rltrain.spaces import has_image
from rltrain_plugins.algorithms.replay import td_target


def at_actions(values: Tensor, actions: Tensor) -> Tensor:
    """[..., B, actions], [B] -> [..., B]."""
    return values.gather(-1, actions.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)


def next_value(target_q: Tensor, choosing_q: Tensor, action_mask: Tensor | None) -> Tensor:
    """The target's value of the legal action that `choosing_q` likes best. [B, actions] -> [B]."""
    return at_actions(target_q, masked(choosing_q, action_mask).argmax(-1))


class QNetwork(nn.Module):
    def __init__(self, setup: AlgorithmSetup, actions: int, *, dueling: bool) -> None:
        super().__init__()
        self.dueling = dueling
        self.layers = setup.network("q", actions + dueling)

    def forward(self, obs: Observations) -> Tensor:
        outputs = self.layers(obs)
        return duel(outputs, obs.action_mask) if self.dueling else outputs


def duel(outputs: Tensor, legal: Tensor | None) -> Tensor:
    """A value plus advantages whose mean over the legal actions is 0. [B, 1 + actions, ...] -> [B, actions, ...]."""
    value, advantages = outputs[:, :1], outputs[:, 1:]
    if legal is None:
        return value + advantages - advantages.mean(1, keepdim=True)
    legal = legal.view(*legal.shape, *[1] * (outputs.ndim - 2))
    return value + advantages - (advantages * legal).sum(1, keepdim=True) / legal.sum(1, keepdim=True).clamp(min=1)


def grid_model(problem: Problem, *, otherwise: list[int]) -> dict[str, Any]:
    """Images need no hidden layers after their own, and small ones a single convolution, as in Young and Tian 2019."""
    if not has_image(space := problem.spaces.observation):
        return {"model.hidden": otherwise}
    small = {"model.channels": [16], "model.image_features": 128} if flatdim(space) <= 2048 else {}
    return small | {"model.hidden": [], "model.image_norm": True}


def epsilon_greedy(q: Tensor, action_mask: Tensor | None, noise: Tensor | None, epsilon: Tensor) -> Tensor:
    """[B, actions] and noise of [B, 1 + actions] -> [B]."""
    scores = q if noise is None else torch.where(noise[:, :1] < epsilon, noise[:, 1:], q)
    return masked(scores, action_mask).argmax(-1)


def huber_td_loss(batch: Batch, q: Tensor, target_q: Tensor, choosing_q: Tensor) -> Loss:
    """The Huber TD error of `q`. The other two are at the next observation, and all are [B, actions]."""
    wanted = td_target(batch, next_value(target_q, choosing_q, batch["next_obs"].action_mask))
    taken = at_actions(q, batch["actions"])
    return _td_loss(batch, nn.functional.huber_loss(taken, wanted, reduction="none"), taken, (taken - wanted).abs())


def q_learning_loss(batch: Batch, q: Tensor, target: nn.Module, chooser: nn.Module | None) -> Loss:
    """A `chooser` picks the next action in place of the target."""
    with torch.no_grad():
        target_q = target(batch["next_obs"])
        choosing_q = target_q if chooser is None else chooser(batch["next_obs"])
    return huber_td_loss(batch, q, target_q, choosing_q)


class Critics(nn.Module):
    """Q heads on one encoder. Without actions, they give [critics, B, choices].

    With Box actions [B, d], or K of them for each row as [K, B, d], they give [critics, B] or [critics, K, B].
    """

    def __init__(self, setup: AlgorithmSetup, count: int) -> None:
        super().__init__()
        space = setup.action_space
        inputs, outputs = (0, int(space.n)) if isinstance(space, Discrete) else (math.prod(space.shape or ()), 1)
        self.encoder = setup.encoder("critic", central=True)
        self.heads = Ensemble(setup.head(self.encoder.width + inputs, outputs) for _ in range(count))

    def forward(self, obs: Observations, actions: Tensor | None = None) -> Tensor:
        features = self.encoder(obs)
        if actions is None:
            return self.heads(features)
        inputs = torch.cat([features.expand(*actions.shape[:-1], -1), actions], dim=-1)
        return self.heads(inputs).squeeze(-1)

    def at(self, obs: Observations, actions: Tensor) -> Tensor:
        """The values of stored actions of either kind, [critics, B]."""
        if actions.is_floating_point():
            return self(obs, actions.reshape(len(actions), -1))
        return at_actions(self(obs), actions)


def critics_loss(batch: Batch, q: Tensor, next_values: Tensor) -> Loss:
    """The squared TD error summed over the critics. [critics, B], [B]."""
    errors = q - td_target(batch, next_values)
    return _td_loss(batch, errors.square().sum(0), q.mean(0), errors.abs().mean(0))


def _td_loss(batch: Batch, losses: Tensor, q: Tensor, td_error: Tensor) -> Loss:
    """All [B]. The metrics are in the env's units."""
    mask, unit = batch["mask"], batch["reward_unit"]
    metrics = {"q_mean": masked_mean(q, mask) * unit, "td_error": masked_mean(td_error, mask) * unit}
    return Loss(masked_mean(batch["weights"] * losses, mask), metrics, priority=td_error)
