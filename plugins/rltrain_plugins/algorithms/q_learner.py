"""What algorithms share that act on the best of their action values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rltrain import Algorithm, AlgorithmSetup, Batch, Buffer, Observations, Problem, Target
from rltrain.distributions import Categorical, masked
from rltrain_plugins.algorithms.critics import epsilon_greedy
from rltrain_plugins.algorithms.replay import paced_batches


def falling_epsilon(config: Any, setup: AlgorithmSetup) -> Tensor:
    return setup.hyperparameter(
        "epsilon", config.epsilon, "linear", final=config.epsilon_final, steps=config.epsilon_steps
    )


def inherited_epsilon(problem: Problem) -> dict[str, Any]:
    """Under `init_from` it explores as its source last did, or else a little."""
    return {} if problem.inherited is None else {"algorithm.epsilon": problem.inherited.get("epsilon", 0.1)}


class QLearner(Algorithm):
    q: nn.Module
    epsilon: Tensor

    def action_values(self, obs: Observations) -> Tensor:
        return self.q(obs)

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": epsilon_greedy(self.action_values(obs), obs.action_mask, noise, self.epsilon)}

    def state_values(self, obs: Observations) -> Tensor:
        return masked(self.action_values(obs), obs.action_mask).amax(-1)

    def action_distribution(self, obs: Observations) -> Categorical:
        q = masked(self.action_values(obs), obs.action_mask)
        uniform = masked(torch.zeros_like(q), obs.action_mask).softmax(-1)
        greedy = nn.functional.one_hot(q.argmax(-1), q.shape[-1])
        return Categorical((self.epsilon * uniform + (1 - self.epsilon) * greedy).log())


class ReplayQLearner(QLearner):
    """It learns from replay, towards a target network that moves every `target_every` updates."""

    target: Target

    def __init__(self, config: Any, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup, self.updates_per_step = config, setup, config.replay_ratio
        self.epsilon = falling_epsilon(config, setup)
        self.noise_hold = setup.noise_hold(config.noise_hold, config.noise_hold_steps)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def update(self, batch: Batch) -> Tensor | None:
        priorities = super().update(batch)
        if self.step.calls % self.config.target_every == 0:
            self.target.update(self.config.tau)
        return priorities
