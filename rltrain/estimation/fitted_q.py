"""Fitted Q evaluation (Le et al. 2019), with a last layer that is solved and not descended.

A backup through a linear layer is a small matrix product. So each round makes all of a horizon's backups exactly, on
the features so far, and then trains the features on the backed-up values.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rltrain.accelerate import Adam

_WIDTH, _HEADS, _RIDGE, _MOST_ROWS = 64, 4, 1e-6, 20_000
_ROUNDS, _UPDATES, _BATCH, _RATE = 8, 80, 256, 8e-3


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
    """Its inputs, both of its layers and a constant. So what is linear in the inputs holds beyond the data too."""

    def __init__(self, inputs: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.mean = weights @ inputs / weights.sum()
        self.spread = (weights @ (inputs - self.mean).square() / weights.sum()).sqrt().clamp(min=0.03)
        self.first, self.second = nn.Linear(inputs.shape[1], _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.passed = inputs.shape[1] if inputs.shape[1] <= 4 * _WIDTH else 0  # solving is cubic in the features
        self.width = self.passed + 2 * _WIDTH + 1

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = (inputs - self.mean) / self.spread
        first = nn.functional.silu(self.first(inputs))
        second = nn.functional.silu(self.second(first))
        return torch.cat([inputs[:, : self.passed], first, second, torch.ones(len(inputs), 1)], 1)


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
    optimizer = Adam(features.parameters(), lr=(rate := torch.tensor(_RATE)))
    spans = torch.logspace(0, 1, _HEADS, horizon).round().long()  # the features must serve short horizons too

    @torch.no_grad()
    def solve() -> tuple[Tensor, Tensor]:
        there = features(steps.next_pairs[rows]) * steps.discounts[rows, None]
        return _backups(features(pairs), there, rewards, weights, horizon), there

    for done in range(_ROUNDS):
        layers, there = solve()
        wanted, heads = rewards[:, None] + there @ layers[spans - 1].T, layers[spans].T
        drawn = torch.multinomial(weights, _UPDATES * _BATCH, replacement=True)
        spreads = wanted[drawn].std(0) + 1e-3 * wanted[drawn].abs().mean(0) + 1e-9
        for update, batch in enumerate(drawn.view(_UPDATES, _BATCH)):
            rate.fill_(_RATE * (1 - done / _ROUNDS) * min(1, (update + 1) / 10, 2 - 2 * update / _UPDATES))
            descend(optimizer, ((features(pairs[batch]) @ heads - wanted[batch]) / spreads).square().mean())
    return (features(steps.firsts).detach() * solve()[0][steps.horizons]).sum(1)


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
