"""Deep Q-learning; Mnih et al. 2015, with the double target of van Hasselt et al. and the head of Wang et al. 2016."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Discrete
from torch import Tensor

from rltrain import (
    SCHEDULES,
    Adam,
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Target,
    setting,
)
from rltrain_plugins.algorithms.critics import QNetwork, epsilon_greedy, q_learning_loss
from rltrain_plugins.algorithms.replay import ReplayConfig, paced_batches


@dataclass(kw_only=True)
class DQNConfig(ReplayConfig):
    batch_size: int = setting(64, "Steps in a minibatch", at_least=1)
    replay_ratio: float = setting(0.5, "Updates for each step sampled, however many envs there are", above=0)
    lr: float = setting(1e-3, "Adam's learning rate", at_least=0)
    lr_schedule: str = setting("linear", "How lr falls to 0 over the budget", choices=tuple(SCHEDULES))
    max_grad_norm: float | None = setting(10.0, "Clip the gradient to this norm", above=0)
    double: bool = setting(True, "The online network picks the next action, and the target values it")
    dueling: bool = setting(False, "Split Q into a state value and advantages")
    target_every: int = setting(128, "Updates between moves of the target network", at_least=1)
    tau: float = setting(1.0, "How far each such move goes", above=0, at_most=1)
    epsilon: float = setting(1.0, "Share of random actions at the start", at_least=0, at_most=1)
    epsilon_final: float = setting(0.04, "That share at the end of its decay", at_least=0, at_most=1)
    epsilon_steps: int = setting(10_000, "Env steps over which it decays", at_least=1)


class DQN(Algorithm):
    def __init__(self, config: DQNConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        assert isinstance(setup.action_space, Discrete)
        self.config, self.setup = config, setup
        self.q = QNetwork(setup, int(setup.action_space.n), dueling=config.dueling)
        self.target = Target(self.q)
        self.epsilon = setup.hyperparameter(
            "epsilon", config.epsilon, "linear", final=config.epsilon_final, steps=config.epsilon_steps
        )
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        self.step = setup.fuse(
            Phase("q", self.loss, [Adam(self.q.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)])
        )
        self.noise_width = 1 + int(setup.action_space.n)
        self.updates_per_step = config.replay_ratio

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": epsilon_greedy(self.q(obs), obs.action_mask, noise, self.epsilon)}

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def update(self, batch: Batch) -> Tensor | None:
        priorities = super().update(batch)
        if self.step.calls % self.config.target_every == 0:
            self.target.update(self.config.tau)
        return priorities

    def loss(self, batch: Batch) -> Loss:
        return self.td_loss(batch, self.q(batch["obs"]))

    def td_loss(self, batch: Batch, q: Tensor) -> Loss:
        return q_learning_loss(batch, q, self.target, self.q if self.config.double else None)
