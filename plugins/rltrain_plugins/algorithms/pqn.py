"""Parallelised Q-network: Q(lambda) on fresh steps, steadied by layer norm and not by a target; Gallici et al. 2025."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim

from rltrain import (
    Adam,
    AlgorithmSetup,
    Batch,
    Buffer,
    Episodes,
    Loss,
    Phase,
    Problem,
    masked_mean,
    setting,
    takes_tensors,
)
from rltrain_plugins.algorithms.advantages import advantages_of
from rltrain_plugins.algorithms.critics import at_actions, grid_model
from rltrain_plugins.algorithms.discount import usual_gamma
from rltrain_plugins.algorithms.q_learner import QLearner, falling_epsilon, inherited_epsilon


@dataclass(kw_only=True)
class PQNConfig:
    gamma: float = setting(0.99, "Discount", at_least=0, at_most=1)
    q_lambda: float = setting(0.65, "Weight of the later steps' returns in a target", at_least=0, at_most=1)
    batch_size: int = setting(128, "Steps in a minibatch", at_least=1)
    epochs: int = setting(4, "Passes over each rollout", at_least=1)
    lr: float = setting(1e-3, "Adam's learning rate", at_least=0)
    lr_schedule: Any = setting("linear", "How lr falls to 0 over the budget", schedule=True)
    max_grad_norm: float | None = setting(10.0, "Clip the gradient to this norm", above=0)
    epsilon: float = setting(1.0, "Share of random actions at the start", at_least=0, at_most=1)
    epsilon_final: float = setting(0.05, "That share at the end of its decay", at_least=0, at_most=1)
    epsilon_steps: int = setting(20_000, "Env steps over which it decays", at_least=1)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        exploring = (
            {"algorithm.epsilon_steps": math.ceil(problem.env_steps / 5)} if problem.env_steps < math.inf else {}
        )
        exploring |= inherited_epsilon(problem)
        return exploring | {"algorithm.gamma": usual_gamma(problem, 0.99)} | grid_model(problem, otherwise=[128, 128])


class PQN(QLearner):
    def __init__(self, config: PQNConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config = config
        self.q = setup.network("q", flatdim(setup.action_space), gain=0.1)
        self.epsilon = falling_epsilon(config, setup)
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        optimizer = Adam(self.q.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)
        self.step = setup.fuse(Phase("q", self.loss, [optimizer]))
        self.values_of = setup.on_rows(self.state_values)
        self.noise_width = 1 + flatdim(setup.action_space)
        self.updates_per_step = config.epochs / config.batch_size

    @takes_tensors
    def process(self, episodes: Episodes) -> None:
        """R = r + gamma * (lambda R' + (1 - lambda) max Q'), which is max Q plus the GAE of max Q."""
        values = self.values_of(episodes)
        advantages = advantages_of(episodes, values, gamma=self.config.gamma, gae_lambda=self.config.q_lambda)
        episodes.columns["returns"] = (values + advantages).astype(np.float32)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        for _ in range(self.config.epochs):
            yield from buffer

    def loss(self, batch: Batch) -> Loss:
        q, mask, unit = at_actions(self.q(batch["obs"]), batch["actions"]), batch["mask"], batch["reward_unit"]
        errors = q - batch["returns"]
        metrics = {"q_mean": masked_mean(q, mask) * unit, "td_error": masked_mean(errors.abs(), mask) * unit}
        return Loss(masked_mean(errors.square() / 2, mask), metrics)
