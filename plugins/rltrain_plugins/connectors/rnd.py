"""Curiosity by random network distillation; Burda et al. 2019."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain import (
    Adam,
    AlgorithmSetup,
    Batch,
    Connector,
    ConnectorSetup,
    Episodes,
    Loss,
    Moments,
    Observations,
    Phase,
    setting,
)
from rltrain.spaces import Flatten, without_central

_RECENT_STEPS = 2000


@dataclass(kw_only=True)
class RNDConfig:
    weight: float = setting(0.1, "The bonus's spread, as a share of a typical step's reward", at_least=0)
    weight_schedule: Any = setting("linear", "How weight falls to 0 over the budget", schedule=True)
    width: int = setting(64, "Of the two networks' layers", at_least=1, at_most=32_768)
    lr: float = setting(1e-3, "Adam's learning rate for the predictor", at_least=0)
    batch_size: int = setting(64, "Observations in one of its updates", at_least=1, at_most=2**22)
    share: float = setting(1.0, "Of the steps that it learns from", above=0, at_most=1)


def _network(inputs: int, width: int, layers: int) -> nn.Sequential:
    """Without the norms, the error would follow the size of an observation more than its novelty."""
    parts: list[nn.Module] = []
    for size in [inputs, *[width] * (layers - 1)]:
        parts += [nn.Linear(size, width), nn.LayerNorm(width, elementwise_affine=False), nn.ReLU()]
    return nn.Sequential(*parts[:-1])


class RND(Connector):
    """Pays for reaching observations at which a predictor still misses the output of a fixed random network.

    The bonus is standardised by recent steps. With a mean of 0 it pays neither for staying alive nor for ending.
    """

    def __init__(self, config: RNDConfig, setup: ConnectorSetup) -> None:
        super().__init__(config, setup)
        self._normalize, self._gamma = setup.normalize, setup.gamma
        self._tally = {"steps": 0, "mean": 0.0, "square": 0.0, "largest": 0.0, "paid": 0.0}
        self.unit: Tensor
        """The first rewards' size. A run that is free of units counts in it, as bonuses may be stored before then."""
        self.register_buffer("unit", torch.ones(()))

    def attach(self, setup: AlgorithmSetup) -> None:
        config, self._rng, self._metrics = self.config, setup.rng, setup.metrics
        self.flatten = Flatten(without_central(setup.observation_space))
        self.moments = Moments((self.flatten.width,))
        self.target = _network(self.flatten.width, config.width, 3).requires_grad_(False)
        self.predictor = _network(self.flatten.width, config.width, 4)
        self._weight = setup.hyperparameter("rnd_weight", config.weight, config.weight_schedule)
        phase = Phase("rnd", self.loss, [Adam(self.predictor.parameters(), lr=config.lr)])
        self._errors_of, self._learn = setup.on_rows(self.errors), setup.fuse_on_rows(config.batch_size, phase)

    def errors(self, obs: Observations) -> Tensor:
        inputs = self.moments.standardize(self.flatten(obs.values), 5.0)
        return (self.predictor(inputs) - self.target(inputs)).square().mean(1)

    def loss(self, batch: Batch) -> Loss:
        self.moments.add(self.flatten(batch["obs"].values))
        return Loss(self.errors(batch["obs"]).mean())

    def process(self, episodes: Episodes) -> None:
        rows, rewards = episodes.step_rows, episodes.learning_rewards.astype(np.float64)
        novelty = np.sqrt(self._errors_of(episodes)[rows + 1], dtype=np.float64)
        self._learn(episodes, self._rng.choice(rows + 1, int(np.ceil(self.config.share * len(rows))), replace=False))

        self._tally["steps"] += len(rows)
        size = self._weight.item() * self._typical_reward(np.abs(rewards[rows]))
        rewards[rows] += size * self._standardized(novelty)
        episodes.learning_rewards = rewards / self.unit.item()
        self._metrics.add("rnd_novelty", novelty.mean())

    def _standardized(self, novelty: np.ndarray) -> np.ndarray:
        tally = self._tally
        share = min(1, len(novelty) / min(tally["steps"], _RECENT_STEPS))
        tally["mean"] += share * (novelty.mean().item() - tally["mean"])
        tally["square"] += share * (np.square(novelty - tally["mean"]).mean().item() - tally["square"])
        return ((novelty - tally["mean"]) / (tally["square"] ** 0.5 + 1e-3 * tally["mean"] + 1e-12)).clip(-10, 10)

    def _typical_reward(self, sizes: np.ndarray) -> float:
        """The mean size so far. A rare reward counts as if it came once in the discount's horizon."""
        tally, largest = self._tally, sizes.max().item()
        if largest and not tally["largest"] and self._normalize:
            self.unit.fill_(largest)
        tally["largest"], tally["paid"] = max(tally["largest"], largest), tally["paid"] + sizes.sum().item()
        return max(tally["paid"] / tally["steps"], max(1 - self._gamma, 1e-3) * (tally["largest"] or 1))

    def adjust_batch(self, batch: dict[str, Any]) -> None:
        batch["reward_unit"] = batch["reward_unit"] * self.unit

    def get_extra_state(self) -> dict[str, float]:
        return dict(self._tally)

    def set_extra_state(self, state: dict[str, float]) -> None:
        self._tally = dict(state)
