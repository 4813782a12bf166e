"""XQC: a soft actor-critic whose critics are well conditioned; Palenicek et al. 2025."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from rltrain import (
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Problem,
    Target,
    masked_mean,
    setting,
)
from rltrain.distributions import SquashedGaussian
from rltrain_plugins.algorithms.atoms import Atoms
from rltrain_plugins.algorithms.replay import paced_batches
from rltrain_plugins.algorithms.sac import SACConfig
from rltrain_plugins.algorithms.soft import soft_actions, soft_optimizer, target_entropy, temperature_loss


@dataclass(kw_only=True)
class XQCConfig(SACConfig):
    critic_hidden: list[int] = setting([128] * 3, "The critics' widths", at_least=1, at_most=32_768, inherited=True)
    atoms: int = setting(64, "Of a return's distribution", at_least=2, at_most=1024, inherited=True)
    return_limit: float | None = setting(None, "Atoms span plus to minus this; null fits", above=0, inherited=True)
    actor_every: int = setting(2, "The actor learns at every n-th update", at_least=1, at_most=16)
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", at_least=0)
    critic_lr: float = setting(1e-3, "For the critics", at_least=0)
    initial_alpha: float = setting(0.01, "The temperature at the start", above=0)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        chosen = super().suggest(problem) | {"algorithm.target_entropy": -flatdim(problem.spaces.action) / 2}
        chosen |= {"buffer.n_step": 3}  # with 1, Hopper often learns to dive and never to hop
        return {key: value for key, value in chosen.items() if key != "algorithm.initial_alpha"}


class BatchNorm(nn.Module):
    """One for each critic, on [critics, B, width]. Rows with a `share` of 0 stay out of the statistics."""

    mean: Tensor
    variance: Tensor

    def __init__(self, critics: int, width: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(critics, 1, width)), nn.Parameter(torch.zeros(critics, 1, width))
        self.register_buffer("mean", torch.zeros(critics, 1, width))
        self.register_buffer("variance", torch.ones(critics, 1, width))

    def forward(self, x: Tensor, share: Tensor | None) -> Tensor:
        """`share` is [B, 1], and sums to 1. Without it, the running statistics apply."""
        mean, variance = self.mean, self.variance
        if share is not None:
            mean = (share * x).sum(1, keepdim=True)
            variance = (share * (x - mean).square()).sum(1, keepdim=True)
            if self.training:
                self.mean.lerp_(mean.detach(), 0.01)
                self.variance.lerp_(variance.detach(), 0.01)
        return (x - mean) * ((variance + 1e-3).rsqrt() * self.gain) + self.bias


class NormalizedCritics(nn.Module):
    """Batch norm, then (linear, batch norm, ReLU) for each width, then the atoms' logits: [critics, B, atoms]."""

    def __init__(self, config: XQCConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.count, self.encoder = 2 if config.twin_q else 1, setup.encoder("critic", central=True)
        widths = [self.encoder.width + flatdim(setup.action_space), *config.critic_hidden]
        self.norms = nn.ModuleList(BatchNorm(self.count, width) for width in widths)
        self.weights = nn.ParameterList(
            torch.randn(self.count, inputs, outputs) for inputs, outputs in itertools.pairwise([*widths, config.atoms])
        )
        self.bias = nn.Parameter(torch.zeros(self.count, 1, config.atoms))
        self.normalize_weights()

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Each unit's weights return to norm 1, which keeps the effective learning rate where it was set."""
        for weight in self.weights:
            weight.mul_(weight.square().sum(1, keepdim=True).rsqrt())

    def forward(self, pairs: list[tuple[Observations, Tensor]], mask: Tensor | None = None) -> Tensor:
        """The pairs of observations and actions pass as one batch. With a `mask`, that gives the statistics."""
        x = torch.cat([torch.cat([self.encoder(obs), actions.flatten(1)], dim=1) for obs, actions in pairs])
        share = None if mask is None else (mask / (len(pairs) * mask.sum())).repeat(len(pairs)).unsqueeze(1)
        (first, *norms), (*hidden, last) = self.norms, self.weights
        x = first(x.expand(self.count, -1, -1), share)
        for weight, norm in zip(hidden, norms, strict=True):
            x = norm(x.bmm(weight), share).relu()
        return self.bias.baddbmm(x, last)


class XQC(Algorithm):
    rows_per_step = 2

    def __init__(self, config: XQCConfig, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        self.noise_width = flatdim(setup.action_space)
        self.actor = setup.network("actor", 2 * self.noise_width, gain=config.actor_gain)
        self.atoms = Atoms(config.atoms, config.return_limit, setup)
        self.critics = NormalizedCritics(config, setup)
        self.targets = Target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)))
        self.tau = setup.hyperparameter("tau", config.tau)
        parts = {"critic": self.critics.parameters(), "actor": self.actor.parameters(), "alpha": [self.log_alpha]}
        critic, *actor = (soft_optimizer(config, setup, name, weights) for name, weights in parts.items())
        self.step = setup.fuse(
            Phase("critic", self.critic_loss, [critic], then=self.after_critic),
            Phase("actor", self.actor_loss, actor, every=config.actor_every),
        )
        self.noise_hold = setup.noise_hold(config.noise_hold, config.noise_hold_steps)
        self.noise_color, self.updates_per_step = config.noise_color, config.replay_ratio

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        return {"actions": soft_actions(self.actor(obs), self.setup.action_space, obs, noise)}

    def state_values(self, obs: Observations) -> Tensor:
        return self.atoms.mean(self.critics([(obs, self.act(obs, None)["actions"])])).amin(0)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def with_noise(self, batch: Batch) -> Batch:
        return batch | {"noise": self.setup.noise(batch, 2, self.noise_width)}

    def critic_loss(self, batch: Batch) -> Loss:
        """(s, a) and (s', a') share their statistics, in the targets too. The target with the lower mean counts."""
        mask, next_obs = batch["mask"], batch["next_obs"]
        with torch.no_grad():
            actions, log_prob = SquashedGaussian(self.actor(next_obs)).sample_with_log_prob(batch["noise"][:, 0])
            pairs = [(batch["obs"], batch["actions"].view_as(actions)), (next_obs, actions)]
            targets = self.targets(pairs, mask)[:, len(mask) :]
            means = self.atoms.mean(targets).unsqueeze(-1)
            lower = torch.where(means[0] <= means[-1], targets[0], targets[-1])
            bonus = -self.log_alpha.exp() * log_prob.unsqueeze(1)
        return self.atoms.loss(batch, self.critics(pairs, mask)[:, : len(mask)], lower, bonus)

    def after_critic(self) -> None:
        self.critics.normalize_weights()
        self.targets.update(self.tau)

    def actor_loss(self, batch: Batch) -> Loss:
        """As SAC's, on the means of the critics under their running statistics."""
        obs, mask, alpha = batch["obs"], batch["mask"], self.log_alpha.detach().exp()
        actions, log_prob = SquashedGaussian(self.actor(obs)).sample_with_log_prob(batch["noise"][:, 1])
        policy_loss = masked_mean(alpha * log_prob - self.atoms.mean(self.critics([(obs, actions)])).amin(0), mask)
        entropy = target_entropy(self.config, self.setup.action_space, obs)
        metrics = {"policy_loss": policy_loss, "alpha": alpha, "entropy": -masked_mean(log_prob, mask)}
        return Loss(policy_loss + temperature_loss(self.log_alpha, log_prob, entropy, mask), metrics)
