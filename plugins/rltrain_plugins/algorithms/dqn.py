"""Deep Q-learning; Mnih et al. 2015, with the double target of van Hasselt et al. and the head of Wang et al. 2016."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Discrete
from torch import Tensor

from rltrain import (
    Adam,
    AlgorithmSetup,
    Batch,
    Loss,
    Phase,
    Problem,
    Target,
    setting,
)
from rltrain_plugins.algorithms.critics import QNetwork, q_learning_loss
from rltrain_plugins.algorithms.discount import usual_gamma
from rltrain_plugins.algorithms.q_learner import ReplayQLearner, inherited_epsilon
from rltrain_plugins.algorithms.replay import ReplayConfig, head_start


@dataclass(kw_only=True)
class DQNConfig(ReplayConfig):
    batch_size: int = setting(128, "Steps in a minibatch", at_least=1)
    replay_ratio: float = setting(0.25, "Updates for each step sampled, however many envs there are", above=0)
    lr: float = setting(2e-3, "Adam's learning rate", at_least=0)
    lr_schedule: Any = setting("linear", "How lr falls to 0 over the budget", schedule=True)
    max_grad_norm: float | None = setting(10.0, "Clip the gradient to this norm", above=0)
    double: bool = setting(True, "The online network picks the next action, and the target values it")
    dueling: bool = setting(True, "Split Q into a state value and advantages", inherited=True)
    target_every: int = setting(32, "Updates between moves of the target network", at_least=1)
    tau: float = setting(1.0, "How far each such move goes", above=0, at_most=1)
    epsilon: float = setting(1.0, "Share of random actions at the start", at_least=0, at_most=1)
    epsilon_final: float = setting(0.002, "That share at the end of its decay", at_least=0, at_most=1)
    epsilon_steps: int = setting(5_000, "Env steps over which it decays", at_least=1)
    noise_hold: int = setting(100, "The most steps for which an env keeps its exploration noise", at_least=1)
    noise_hold_steps: int = setting(10_000, "Env steps over which that falls to 1", at_least=1)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        budget = problem.env_steps if problem.env_steps < math.inf else 100_000
        exploring = max(1000, int(budget / 10))
        chosen = {"algorithm.epsilon_steps": exploring, "algorithm.noise_hold_steps": exploring}
        chosen |= inherited_epsilon(problem) | head_start(problem)
        return chosen | {"algorithm.gamma": usual_gamma(problem, 0.975)}


class DQN(ReplayQLearner):
    def __init__(self, config: DQNConfig, setup: AlgorithmSetup) -> None:
        super().__init__(config, setup)
        assert isinstance(setup.action_space, Discrete)
        self.q = QNetwork(setup, int(setup.action_space.n), dueling=config.dueling)
        self.target = Target(self.q)
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        self.step = setup.fuse(
            Phase("q", self.loss, [Adam(self.q.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)])
        )
        self.noise_width = 1 + int(setup.action_space.n)

    def loss(self, batch: Batch) -> Loss:
        return self.td_loss(batch, self.q(batch["obs"]))

    def td_loss(self, batch: Batch, q: Tensor) -> Loss:
        return q_learning_loss(batch, q, self.target, self.q if self.config.double else None)

    def diagnose(self, metrics: Mapping[str, float]) -> list[str]:
        explored = self.config.epsilon * self.config.epsilon_steps / 2
        if explored > 100 or self.config.epsilon_final >= 0.01:
            return []
        return ["Exploration collapsed: few steps were random. Try algorithm.epsilon=1 algorithm.epsilon_steps=10000."]
