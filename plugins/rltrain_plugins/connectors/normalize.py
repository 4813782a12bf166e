"""Running normalisation of observations and of rewards."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rltrain import Connector, ConnectorSetup, Episodes, UserError, setting
from rltrain.spaces import map_space, space_tree
from rltrain.trees import Tree, leaves, tree_map


@dataclass(kw_only=True)
class NormalizeConfig:
    clip: float = setting(10.0, "Largest magnitude after normalising", above=0)


class Moments(nn.Module):
    """The mean and variance of all values so far, merged batch by batch; Chan et al. 1979."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(shape))

    def add(self, values: Tensor) -> None:
        values, count, mean, variance = values.double(), self.count, self.mean, self.variance
        share = len(values) / count.add_(len(values))
        batch_variance, batch_mean = torch.var_mean(values, dim=0, correction=0)
        shift = batch_mean - mean
        variance.lerp_(batch_variance + (1 - share) * shift.square(), share)
        mean.addcmul_(share, shift)
        self.scale.copy_((variance + 1e-8).rsqrt())


class NormalizeObs(Connector):
    """Standardises each entry of every Box in the observation. Discrete parts pass through."""

    def __init__(self, config: NormalizeConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        structure = space_tree(setup.observation_space)
        self.moments = tree_map(lambda leaf: Moments(leaf.shape) if isinstance(leaf, Box) else None, structure)
        self.parts = nn.ModuleList(filter(None, leaves(self.moments)))
        if not self.parts:
            raise UserError(
                f"normalize_obs needs a Box, but the observation is {setup.observation_space}. Leave it out."
            )
        self.observation_space = map_space(
            lambda leaf: Box(-config.clip, config.clip, leaf.shape) if isinstance(leaf, Box) else leaf,
            setup.observation_space,
        )

    def forward(self, **views: Tree) -> Tree:
        return tree_map(self._normalize, self.moments, views["obs"])

    def _normalize(self, moments: Moments | None, values: Tensor) -> Tensor:
        if moments is None:
            return values
        wide = values.dtype in (torch.float64, torch.int64)  # a timestamp, say, would lose its digits in float32
        centred = values - moments.mean if wide else values.float() - moments.mean.float()
        return (centred.float() * moments.scale).clamp(-self.config.clip, self.config.clip)

    def observe(self, **views: Tree) -> None:
        tree_map(lambda moments, values: moments and moments.add(values), self.moments, views["obs"])


class NormalizeReward(Connector):
    """Divides rewards by the standard deviation of the discounted return so far. No mean is subtracted."""

    def __init__(self, config: NormalizeConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        self.gamma = setup.gamma
        self.moments = Moments(())
        self._open_returns: dict[Any, float] = {}

    def process(self, episodes: Episodes) -> None:
        rewards = episodes.learning_rewards
        returns = self._discounted_returns(episodes, rewards)
        self.moments.add(torch.as_tensor(returns, device=self.moments.mean.device))
        scale = self._scale().item()
        episodes.learning_rewards = np.clip(rewards * scale, -self.config.clip, self.config.clip)
        episodes.columns["reward_scale"] = np.full(len(rewards), scale, np.float32)

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        """Replayed rewards were scaled long ago. Old and new rows must share today's scale."""
        stored = batch["reward_scale"]
        batch["rewards"] = torch.where(stored > 0, batch["rewards"] * self._scale() / stored, 0)

    def _scale(self) -> Tensor:
        # Returns that have not varied yet say nothing of their scale.
        return torch.where(self.moments.variance > 1e-8, self.moments.scale, 1.0)

    def _discounted_returns(self, episodes: Episodes, rewards: np.ndarray) -> np.ndarray:
        agents = [None] * len(episodes) if episodes.agents is None else episodes.agents.tolist()
        keys = [f"{episode} {agent}" for episode, agent in zip(episodes.ids.tolist(), agents, strict=True)]
        returns = rewards[episodes.step_rows].astype(np.float64).tolist()
        stop = 0
        ended = episodes.terminated | episodes.truncated
        for key, t, length, done in zip(keys, episodes.t_started, episodes.lengths.tolist(), ended, strict=True):
            total, start, stop = self._open_returns.pop(key, 0.0) * bool(t), stop, stop + length
            for row in range(start, stop):
                returns[row] = total = total * self.gamma + returns[row]
            if not done:
                self._open_returns[key] = total
        return np.array(returns)

    def get_extra_state(self) -> dict[Any, float]:
        return dict(self._open_returns)

    def set_extra_state(self, state: dict[Any, float]) -> None:
        self._open_returns = dict(state)
