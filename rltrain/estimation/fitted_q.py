"""Fitted Q evaluation (Le et al. 2019), with a last layer that is solved and not descended.

A backup through a linear layer is a small matrix product. So each round makes all of a horizon's backups exactly, on
the features so far, and then trains the features on the backed-up values.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rltrain.accelerate import Accelerator, Adam
from rltrain.accelerate.replay import WORTH_A_RECORD

_WIDTH, _HEADS, _RIDGE, _MOST_ROWS = 64, 4, 1e-6, 20_000
_ROUNDS, _UPDATES, _BATCH, _RATE = 8, 160, 256, 8e-3


@dataclass(frozen=True)
class Transitions:
    """A row for each logged step, but for `firsts` and `horizons`, which have one for each episode."""

    pairs: Tensor
    """The observation with the logged action."""
    next_pairs: Tensor
    """The next observation with the policy's action."""
    rewards: Tensor
    discounts: Tensor
    firsts: Tensor
    """The first observation with the policy's action."""
    horizons: Tensor


class Features(nn.Module):
    """Its inputs, its last two layers and a constant. So what is linear in the inputs holds beyond the data too."""

    def __init__(self, inputs: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.mean = weights @ inputs / weights.sum()
        self.spread = (weights @ (inputs - self.mean).square() / weights.sum()).sqrt().clamp(min=0.03)
        self.first, self.second, self.third = (
            nn.Sequential(nn.Linear(size, _WIDTH), nn.LayerNorm(_WIDTH, elementwise_affine=False), nn.ReLU())
            for size in (inputs.shape[1], _WIDTH, _WIDTH)
        )
        self.passed = inputs.shape[1] if inputs.shape[1] <= 4 * _WIDTH else 0  # solving is cubic in the features
        self.width = self.passed + 2 * _WIDTH + 1

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = (inputs - self.mean) / self.spread
        second = self.second(self.first(inputs))
        return torch.cat([inputs[:, : self.passed], second, self.third(second), torch.ones(len(inputs), 1)], 1)


def descend(optimizer: Adam, loss: Tensor) -> None:
    gradients = torch.autograd.grad(loss, optimizer.weights)
    with torch.no_grad():
        optimizer.step(gradients)


def start_values(steps: Transitions, weights: Tensor) -> Tensor:
    """Each episode's value from its start, over its own horizon. A step counts as much as its weight."""
    chances = (weights / weights.sum() * _MOST_ROWS).clamp(max=1)  # a few light steps stand in for the others
    rows = (torch.rand(len(weights)) < chances).nonzero()[:, 0]
    pairs, rewards, weights = steps.pairs[rows], steps.rewards[rows], (weights / chances)[rows]
    features, horizon = Features(pairs, weights), int(steps.horizons.max())
    spans = torch.logspace(0, 1, _HEADS, horizon).round().long()  # the features must serve short horizons too
    # The features learn under heads of their own. The solved layers' weights are large, and cancel too finely for that.
    network = nn.Sequential(features, nn.Linear(features.width, _HEADS))
    optimizer = Adam(network.parameters(), lr=(rate := torch.tensor(_RATE)))

    @Accelerator(compile=False, replay_after=WORTH_A_RECORD)
    def fit(inputs: Tensor, targets: Tensor) -> tuple[()]:
        descend(optimizer, nn.functional.mse_loss(network(inputs), targets))
        return ()

    lengths = (steps.discounts.max() ** torch.arange(horizon)).cumsum(0)
    least, most = (
        torch.minimum(rewards.min(), rewards.min() * lengths),
        torch.maximum(rewards.max(), rewards.max() * lengths),
    )
    updates, estimates = min(_UPDATES, 10 + len(rows) // 20), []
    for done in range(_ROUNDS + 1):
        with torch.no_grad():
            there = features(steps.next_pairs[rows]) * steps.discounts[rows, None]
            layers = _backups(features(pairs), there, rewards, weights, horizon)
            estimates.append((features(steps.firsts) * layers[steps.horizons]).sum(1))
        if done == _ROUNDS:
            break
        wanted = (rewards[:, None] + there @ layers[spans - 1].T).clamp(least[spans - 1], most[spans - 1])
        drawn = torch.multinomial(weights, updates * _BATCH, replacement=True)
        spread, mean = torch.std_mean(wanted[drawn], 0)
        wanted = (wanted - mean) / (spread + 1e-3 * mean.abs() + 1e-9)
        for update, batch in enumerate(drawn.view(updates, _BATCH)):
            rate.fill_(_RATE * (1 - done / _ROUNDS) * min(1, (update + 1) / 10, 2 - 2 * update / updates))
            fit(pairs[batch], wanted[batch])
    return torch.stack(estimates[-2:]).mean(0)


def _backups(here: Tensor, there: Tensor, rewards: Tensor, weights: Tensor, horizon: int) -> Tensor:
    """The last layer for each horizon from 0, [horizon + 1, width].

    Backups off the data's policy can grow without end. The ridge rises until no value passes what rewards can sum to.
    """
    weighted = (here * (weights / weights.sum())[:, None]).T
    gram, onward, paid = ((weighted @ other).double() for other in (here, there, rewards))
    ridge = _RIDGE * torch.eye(len(gram), dtype=gram.dtype)
    ridge[-1, -1] = 0  # shrinking the constant would pull all values to 0
    gamma, sample = there[:, -1].max().item(), there[:1000].double()
    most = 1.5 * rewards.abs().max() * sum(gamma**t for t in range(horizon))
    for strength in (10.0**power for power in range(10)):
        step, first = (torch.linalg.solve(gram + strength * ridge, other) for other in (onward, paid))
        layers = [torch.zeros_like(first)]
        for _ in range(horizon):
            layers.append(first.addmv(step, layers[-1]))
        if (sample @ layers[-1]).abs().max() <= most:
            break
    return torch.stack(layers).float()
