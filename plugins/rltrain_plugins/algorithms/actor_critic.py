"""What algorithms share that learn a policy and its values from fresh steps: settings, networks and loss terms."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from torch import Tensor

from rltrain import (
    Adam,
    Algorithm,
    AlgorithmSetup,
    Batch,
    Buffer,
    Loss,
    Observations,
    Phase,
    Problem,
    masked_mean,
    setting,
)
from rltrain.distributions import ActionHead, Distribution
from rltrain.spaces import has_image, space_tree, without_central
from rltrain.trees import leaves
from rltrain_plugins.algorithms.discount import usual_gamma


@dataclass(kw_only=True)
class ActorCriticConfig:
    gamma: float = setting(0.99, "Discount", at_least=0, at_most=1)
    gae_lambda: float = setting(0.92, "Decay of the advantage's trace", at_least=0, at_most=1)
    batch_size: int = setting(256, "Steps in a minibatch", at_least=2)
    epochs: int = setting(5, "Passes over each rollout", at_least=1)
    lr: float = setting(2e-3, "Adam's learning rate", at_least=0)
    lr_schedule: Any = setting("linear", "How lr falls to 0 over the budget", schedule=True)
    clip: float = setting(0.2, "How far the probability ratio may move from 1", above=0)
    clip_schedule: Any = setting("constant", "How clip falls to 0", schedule=True)
    entropy_weight: float = setting(0.0, "Weight of the entropy bonus", at_least=0)
    entropy_schedule: Any = setting("constant", "How entropy_weight falls to 0", schedule=True)
    value_weight: float = setting(0.5, "Weight of the value loss", at_least=0)
    max_grad_norm: float | None = setting(0.5, "Clip the gradient to this norm", above=0)
    target_kl: float | None = setting(None, "End an iteration's updates once the KL passes 1.5 times this", above=0)
    normalize_advantages: bool = setting(True, "Standardise advantages in each minibatch")
    log_std: float = setting(0.0, "Initial log std of Box actions, whose bounds are at -1 and 1")
    noise_hold: int = setting(1, "The most steps for which an env keeps its exploration noise", at_least=1)
    noise_hold_steps: int = setting(30_000, "Env steps over which that falls to 1", at_least=1)
    noise_color: float = setting(
        0.0, "Makes the noise smooth in time, in place of holding it: 1 is pink", at_least=0, at_most=2
    )
    share_encoder: bool | None = setting(
        None, "One encoder for actor and critic; by default for images only", inherited=True
    )

    def suggest(self, problem: Problem) -> dict[str, Any]:
        """Many action dimensions add up to much noise, so each explores less, and traces and steps are shorter."""
        observation = problem.spaces.observation
        dimensions = sum(flatdim(leaf) for leaf in leaves(space_tree(problem.spaces.action)) if isinstance(leaf, Box))
        gamma = usual_gamma(problem, 0.99, least=0.975)
        chosen: dict[str, Any] = {"model.init": "orthogonal", "algorithm.gamma": gamma}
        if dimensions:
            log_std = max(-1.2, round(0.55 * math.log(1 / dimensions), 2))
            chosen |= {"algorithm.log_std": log_std, "algorithm.noise_hold": 30 if problem.inherited is None else 1}
            chosen["algorithm.noise_hold_steps"] = math.ceil(min(30_000, 3 * problem.env_steps / 10))
        if has_image(observation):
            return chosen | {"algorithm.epochs": 4, "algorithm.lr": 4e-4, "algorithm.entropy_weight": 0.01}
        chosen |= {"model.activation": "silu", "model.layer_norm": True}
        if dimensions <= 2 and flatdim(observation) <= 16:
            # A long run can afford smaller steps on more data, and ends the steadier for them.
            steadier = {"runner.fragment_length": 128, "algorithm.lr": 6e-4, "algorithm.gae_lambda": 0.96}
            return chosen | steadier if 500_000 < problem.env_steps < math.inf else chosen
        chosen |= {"model.hidden": [128, 128], "runner.num_envs": 8}
        if dimensions <= 6:
            return chosen | {"runner.fragment_length": 128, "algorithm.epochs": 8, "algorithm.lr": 6e-4}
        return chosen | {"runner.fragment_length": 256, "algorithm.lr": 3e-4, "algorithm.gae_lambda": 0.8}


def standardized(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)


def clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, *, clip: Any) -> Tensor:
    """-min(rA, clamp(r, 1 - clip, 1 + clip) A), eq. 7. [B], [B] -> [B]."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """(r - 1) - log r: an unbiased estimate of KL(old, new) that is never negative. [B] -> [B]."""
    return log_ratio.exp() - 1 - log_ratio


class ActorCritic(Algorithm):
    """A subclass adds `process`, which makes the targets, and `loss`."""

    def __init__(self, config: Any, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.metrics = config, setup.metrics
        self.distribution = ActionHead(setup.action_space, log_std=config.log_std)
        self.encoder = setup.encoder("actor")
        self.actor = setup.head(self.encoder.width, self.distribution.width, gain=0.01)
        space = setup.observation_space
        shared = has_image(space) if config.share_encoder is None else config.share_encoder
        shared &= without_central(space) == space  # the actor must not see what a centralised critic does
        self.critic_encoder = self.encoder if shared else setup.encoder("critic", central=True)
        self.critic = setup.head(self.critic_encoder.width, 1, gain=1.0)

        self.clip = setup.hyperparameter("clip", config.clip, config.clip_schedule)
        self.entropy_weight = setup.hyperparameter("entropy_weight", config.entropy_weight, config.entropy_schedule)
        self.value_weight = setup.hyperparameter("value_weight", config.value_weight)
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        optimizer = Adam(self.parameters(), lr=lr, max_grad_norm=config.max_grad_norm, eps=1e-5)
        self.step = setup.fuse(Phase("total", self.loss, [optimizer]))
        self.noise_width = self.distribution.noise_width
        self.noise_hold = setup.noise_hold(config.noise_hold, config.noise_hold_steps)
        self.noise_color, self.updates_per_step = config.noise_color, config.epochs / config.batch_size

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        features = self.encoder(obs)
        distribution = self.distribution(self.actor(features), obs.action_mask)
        if noise is None:
            return {"actions": distribution.mode()}
        actions = distribution.sample(noise)
        # A shared encoder makes the value nearly free here. A critic of its own is quicker on whole fragments.
        value = {"values": self.critic(features).squeeze(1)} if self.critic_encoder is self.encoder else {}
        return {"actions": actions, "logp": distribution.log_prob(actions), **value}

    def action_distribution(self, obs: Observations) -> Distribution:
        return self.distribution(self.actor(self.encoder(obs)), obs.action_mask)

    def state_values(self, obs: Observations) -> Tensor:
        return self.critic(self.critic_encoder(obs)).squeeze(1)

    def distribution_and_values(self, obs: Observations) -> tuple[Distribution, Tensor]:
        features = self.encoder(obs)
        distribution = self.distribution(self.actor(features), obs.action_mask)
        values = self.critic(features if self.critic_encoder is self.encoder else self.critic_encoder(obs)).squeeze(1)
        return distribution, values

    def log_explained_variance(self, returns: np.ndarray, errors: np.ndarray) -> None:
        if (variance := returns.var()) > 0:
            self.metrics.add("explained_variance", 1 - errors.var() / variance)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        for _ in range(self.config.epochs):
            for batch in buffer:
                yield batch
                if self.config.target_kl and self.step.latest("kl") > 1.5 * self.config.target_kl:
                    return

    def loss(self, batch: Batch) -> Loss:
        raise NotImplementedError

    def total_loss(self, policy: Tensor, value: Tensor, entropy: Tensor, log_ratio: Tensor, mask: Tensor) -> Loss:
        """From each row's terms. `log_ratio` says how far the policy has moved in this iteration. All [B]."""
        policy_loss, value_loss, entropy = (masked_mean(term, mask) for term in (policy, value, entropy))
        with torch.no_grad():
            kl = masked_mean(approximate_kl(log_ratio), mask)
            clip_fraction = masked_mean((log_ratio.exp() - 1).abs() > self.clip, mask)
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        total = policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy
        return Loss(total, metrics | {"kl": kl, "clip_fraction": clip_fraction})

    def diagnose(self, metrics: Mapping[str, float]) -> list[str]:
        causes = []
        if (explained := metrics.get("explained_variance", 1)) < 0.05:
            causes.append(
                f"The critic explains nothing (explained_variance {explained:.2g}), so the observation may lack what "
                "decides the reward. If the past holds it, try model=lstm or connector=[frame_stack]."
            )
        # Choices have next to none when they are certain, and a Gaussian has -2.5 at a std of 0.02.
        spreads = sum(weight.numel() for weight in self.distribution.parameters())
        if (entropy := metrics.get("entropy", math.inf)) < (-2.5 * spreads if spreads else 0.02):
            causes.append(
                f"Exploration collapsed (entropy {entropy:.2g}). Try algorithm.entropy_weight="
                f"{max(0.01, 5 * self.config.entropy_weight):g} algorithm.lr={self.config.lr / 3:.2g}."
            )
        return causes
