"""Action distributions as plain tensor functions. Noise is an input, uniform on [0, 1), so that they compile."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from rltrain.spaces import categories, space_tree
from rltrain.trees import Tree, leaves, tree_map

__all__ = [
    "ActionHead",
    "Categorical",
    "Distribution",
    "Gaussian",
    "SquashedGaussian",
    "mask_width",
    "masked",
    "normal",
    "signed_uniform",
]

_ILLEGAL = -1e9  # finite, so that 0 * log 0 is 0 and gradients stay finite
_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_TINY = 2.0**-25  # half the step of a float32 draw


def gumbel(uniform: Tensor) -> Tensor:
    return -(-uniform.clamp(min=_TINY).log()).log()


def normal(uniform: Tensor) -> Tensor:
    """Standard normal numbers from uniform ones in [0, 1)."""
    return math.sqrt(2) * (2 * uniform - 1 + 2 * _TINY).erfinv()


def signed_uniform(z: Tensor) -> Tensor:
    """Standard normal noise as uniform noise on (-1, 1)."""
    return (z / math.sqrt(2)).erf()


def masked(scores: Tensor, action_mask: Tensor | None) -> Tensor:
    """Logits or Q-values with the illegal actions far below the rest."""
    return scores if action_mask is None else torch.where(action_mask, scores, _ILLEGAL)


def _row_sum(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.flatten(1).sum(1)


class Distribution(Protocol):
    """A distribution over actions for each row. `sample` takes uniform noise, and `mode` is the greedy action."""

    def sample(self, noise: Tensor) -> Tree: ...
    def mode(self) -> Tree: ...
    def log_prob(self, actions: Tree) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Categorical:
    """Independent choices along the last axis of `logits`, [B, ..., n]."""

    def __init__(self, logits: Tensor, action_mask: Tensor | None = None) -> None:
        self.logits = masked(logits, action_mask)

    @functools.cached_property
    def log_probs(self) -> Tensor:
        return self.logits.log_softmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        return (self.log_probs + gumbel(noise.view_as(self.log_probs))).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return _row_sum(self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1))

    def entropy(self) -> Tensor:
        return -_row_sum(self.log_probs.exp() * self.log_probs)


@dataclass
class Gaussian:
    """Independent normal distributions, one for each dimension of the action."""

    mean: Tensor
    log_std: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * normal(noise.view_as(self.mean))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) * (-self.log_std).exp()
        return -_row_sum(z.square() / 2 + self.log_std + _HALF_LOG_2PI)

    def entropy(self) -> Tensor:
        return _row_sum((self.log_std + 0.5 + _HALF_LOG_2PI).expand_as(self.mean))


class SquashedGaussian:
    """tanh of a Gaussian whose mean and log std are the two halves of `parameters`, [B, 2d]; Haarnoja et al. 2018."""

    def __init__(self, parameters: Tensor) -> None:
        self.mean, log_std = parameters.chunk(2, dim=-1)
        self.log_std = log_std.clamp(-20, 2)

    def sample(self, noise: Tensor) -> Tensor:
        return Gaussian(self.mean, self.log_std).sample(noise).tanh()

    def sample_with_log_prob(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised draw for a loss. `z` is standard normal, [B, d], or [K, B, d] for K draws in each row."""
        raw = self.mean + self.log_std.exp() * z
        return raw.tanh(), self._log_prob(raw, z)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        # Logged actions often sit exactly on a bound, which tanh never reaches.
        raw = actions.clamp(-0.999, 0.999).atanh()
        return self._log_prob(raw, (raw - self.mean) * (-self.log_std).exp())

    def _log_prob(self, raw: Tensor, z: Tensor) -> Tensor:
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log(1 - tanh^2), without cancellation
        return -(z.square() / 2 + self.log_std + _HALF_LOG_2PI + log_slope).sum(-1)


@dataclass
class _Joint:
    parts: Tree
    noise_widths: list[int]

    def sample(self, noise: Tensor) -> Tree:
        shares = iter(noise.split(self.noise_widths, dim=1))
        return tree_map(lambda part: part.sample(next(shares).contiguous()), self.parts)

    def mode(self) -> Tree:
        return tree_map(lambda part: part.mode(), self.parts)

    def log_prob(self, actions: Tree) -> Tensor:
        return torch.stack(leaves(tree_map(lambda part, action: part.log_prob(action), self.parts, actions))).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in leaves(self.parts)]).sum(0)


def mask_width(space: Space) -> int:
    """An action mask has one entry for each choice of each discrete action, end to end."""
    return sum(int(categories(leaf)[0].sum()) for leaf in leaves(space_tree(space)) if not isinstance(leaf, Box))


class ActionHead(nn.Module):
    """Turns `width` network outputs into a distribution over any action space.

    Discrete entries are categorical. Box entries are Gaussian, with a learned std that does not depend on the state.
    """

    def __init__(self, space: Space, *, log_std: float = 0.0) -> None:
        super().__init__()
        self.heads = tree_map(
            lambda leaf: _GaussianHead(leaf, log_std) if isinstance(leaf, Box) else _CategoricalHead(leaf),
            space_tree(space),
        )
        self.parts = nn.ModuleList(leaves(self.heads))
        self.width = sum(head.width for head in leaves(self.heads))
        self.noise_width = sum(head.noise_width for head in leaves(self.heads))

    def forward(self, outputs: Tensor, action_mask: Tensor | None = None) -> Distribution:
        if isinstance(self.heads, nn.Module):
            return self.heads.forward(outputs, action_mask)
        heads = leaves(self.heads)
        shares = iter(outputs.split([head.width for head in heads], dim=1))
        masks = None if action_mask is None else iter(action_mask.split([head.mask_width for head in heads], dim=1))
        parts = tree_map(lambda head: head(next(shares), masks and next(masks)), self.heads)
        return _Joint(parts, [head.noise_width for head in heads])


class _GaussianHead(nn.Module):
    mask_width = 0

    def __init__(self, space: Box, log_std: float) -> None:
        super().__init__()
        self.width = self.noise_width = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full(space.shape, log_std))

    def forward(self, outputs: Tensor, action_mask: Tensor | None) -> Gaussian:
        return Gaussian(outputs.reshape(-1, *self.log_std.shape), self.log_std)


class _CategoricalHead(nn.Module):
    """Entries with fewer choices than the largest are padded with illegal ones."""

    columns: Tensor
    real: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts, _ = categories(space)
        real = np.arange(counts.max()) < counts[..., None]
        self.width = self.mask_width = int(counts.sum())
        self.noise_width = real.size
        self.register_buffer("columns", torch.tensor(real.cumsum().reshape(real.shape) - 1), persistent=False)
        self.register_buffer("real", torch.tensor(real), persistent=False)

    def forward(self, outputs: Tensor, action_mask: Tensor | None) -> Categorical:
        if self.width == self.noise_width:
            shape = (-1, *self.real.shape)
            return Categorical(outputs.reshape(shape), None if action_mask is None else action_mask.reshape(shape))
        legal = self.real if action_mask is None else action_mask[:, self.columns] & self.real
        return Categorical(outputs[:, self.columns], legal)
