"""Rainbow; Hessel et al. 2018. Its priorities and n-step returns are the buffer's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from rltrain import Adam, AlgorithmSetup, Batch, Loss, Observations, Phase, Problem, Target, setting
from rltrain.distributions import masked, normal
from rltrain_plugins.algorithms.atoms import Atoms
from rltrain_plugins.algorithms.critics import duel, epsilon_greedy, grid_model, huber_td_loss
from rltrain_plugins.algorithms.dqn import DQNConfig
from rltrain_plugins.algorithms.q_learner import ReplayQLearner


@dataclass(kw_only=True)
class RainbowConfig(DQNConfig):
    distributional: bool = setting(True, "Learn each return's distribution, not just its mean", inherited=True)
    atoms: int = setting(64, "Of that distribution", at_least=2, at_most=1024, inherited=True)
    return_limit: float | None = setting(None, "Atoms span plus to minus this; null fits", above=0, inherited=True)
    noisy: bool = setting(True, "Explore by learned noise on the last two layers", inherited=True)
    sigma: float = setting(0.5, "That noise at the start, relative to the weights", above=0)
    width: int = setting(128, "Of the first noisy layer", at_least=1, at_most=32_768, inherited=True)
    batch_size: int = setting(64, "Steps in a minibatch", at_least=1)
    lr: float = setting(1e-3, "Adam's learning rate", at_least=0)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        return super().suggest(problem) | grid_model(problem, otherwise=[128])


class NoisyLinear(nn.Linear):
    """y = (W + S * (f(e_out) f(e_in)^T)) x + b + s * f(e_out); Fortunato et al. 2018, eqs. 9 to 11."""

    def __init__(self, inputs: int, outputs: int, sigma: float | None) -> None:
        super().__init__(inputs, outputs)
        self.noise_width = inputs + outputs if sigma else 0
        if sigma:
            self.spread = nn.Linear(inputs, outputs)
            for weight in self.spread.parameters():
                nn.init.constant_(weight, sigma / math.sqrt(inputs))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is standard normal, for each row or for all: [B or 1, noise_width]."""
        if noise is None or not self.noise_width:
            return super().forward(x)
        before, after = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features], dim=1)
        return super().forward(x) + self.spread(x * before) * after


class RainbowNetwork(nn.Module):
    """From observations to [B, actions, atoms]: logits, or the values themselves where there is one atom."""

    def __init__(self, config: RainbowConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.dueling, self.atoms = config.dueling, config.atoms if config.distributional else 1
        self.encoder = setup.encoder("q")
        self.trunk = setup.head(self.encoder.width, None)
        outputs, sigma = (flatdim(setup.action_space) + config.dueling) * self.atoms, config.sigma * config.noisy
        self.hidden = NoisyLinear(self.trunk.width, config.width, sigma)
        self.output = NoisyLinear(config.width, outputs, sigma)
        self.noise_widths = [self.hidden.noise_width, self.output.noise_width]

    def forward(self, obs: Observations, noise: Tensor | None) -> Tensor:
        first, second = (None, None) if noise is None else noise.split(self.noise_widths, dim=1)
        hidden = self.hidden(self.trunk(self.encoder(obs)), first)
        outputs = self.output(nn.functional.layer_norm(hidden, hidden.shape[1:]).relu(), second)
        outputs = outputs.unflatten(1, (-1, self.atoms))
        return duel(outputs, obs.action_mask) if self.dueling else outputs


class Rainbow(ReplayQLearner):
    q: RainbowNetwork
    draws: Tensor
    """The weights' noise in an update: for Q(s), for the choice of a', and for the target."""

    def __init__(self, config: RainbowConfig, setup: AlgorithmSetup) -> None:
        super().__init__(config, setup)
        self.q = RainbowNetwork(config, setup)
        self.target = Target(self.q)
        self.atoms = Atoms(config.atoms, config.return_limit, setup) if config.distributional else None
        self.register_buffer("draws", torch.zeros(3, 1, sum(self.q.noise_widths)), persistent=False)
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        optimizer = Adam(self.q.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)
        self.step = setup.fuse(Phase("q", self.loss, [optimizer]))
        self.choice_width = 1 + flatdim(setup.action_space)
        self.noise_width = self.choice_width + sum(self.q.noise_widths)

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1) if self.atoms is None else self.atoms.mean(outputs)

    def action_values(self, obs: Observations) -> Tensor:
        return self.values(self.q(obs, None))

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        choice, weights = (None, None) if noise is None else noise.tensor_split([self.choice_width], dim=1)
        q = self.values(self.q(obs, None if weights is None else normal(weights)))
        return {"actions": epsilon_greedy(q, obs.action_mask, choice, self.epsilon)}

    def with_noise(self, batch: Batch) -> Batch:
        self.draws.copy_(torch.from_numpy(self.setup.rng.standard_normal(self.draws.shape, dtype="float32")))
        return batch

    def loss(self, batch: Batch) -> Loss:
        outputs, next_obs = self.q(batch["obs"], self.draws[0]), batch["next_obs"]
        with torch.no_grad():
            targets = self.target(next_obs, self.draws[2])
            choosing_q = self.values(self.q(next_obs, self.draws[1]) if self.config.double else targets)
        if self.atoms is None:
            return huber_td_loss(batch, self.values(outputs), self.values(targets), choosing_q)
        best = masked(choosing_q, next_obs.action_mask).argmax(-1)
        return self.atoms.loss(batch, _of_actions(outputs, batch["actions"]).unsqueeze(0), _of_actions(targets, best))


def _of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """[B, actions, atoms], [B] -> [B, atoms]. A sum, since the gradient of a gather does not fuse."""
    chosen = actions.unsqueeze(1) == torch.arange(outputs.shape[1], device=actions.device)
    return (outputs * chosen.unsqueeze(2)).sum(1)
