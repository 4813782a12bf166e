"""What SAC and CQL share: a policy that is paid for its entropy."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Discrete, Space
from torch import Tensor

from rltrain import Adam, AlgorithmSetup, Observations, masked_mean, setting
from rltrain.distributions import Categorical, SquashedGaussian
from rltrain_plugins.algorithms.replay import ReplayConfig


@dataclass(kw_only=True)
class SoftConfig(ReplayConfig):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", at_least=0)
    critic_lr: float = setting(1e-3, "For the critics", at_least=0)
    alpha_lr: float = setting(1e-3, "For the temperature; 0 keeps it fixed", at_least=0)
    lr_schedule: Any = setting("cosine", "How the learning rates fall to 0 over the budget", schedule=True)
    initial_alpha: float = setting(0.02, "The temperature at the start", above=0)
    target_entropy: float | None = setting(None, "With null, -dimensions, or half of log(legal actions)")
    tau: float = setting(0.02, "How far the target critics move at each update", above=0, at_most=1)
    twin_q: bool = setting(True, "Two critics, of which the lower counts", inherited=True)
    max_grad_norm: float | None = setting(None, "Clip each gradient to this norm", above=0)


def soft_optimizer(config: SoftConfig, setup: AlgorithmSetup, name: str, parameters: Iterable[Tensor]) -> Adam:
    lr = setup.hyperparameter(f"{name}_lr", getattr(config, f"{name}_lr"), config.lr_schedule)
    return Adam(parameters, lr=lr, max_grad_norm=config.max_grad_norm)


def soft_policy(outputs: Tensor, space: Space, obs: Observations) -> Categorical | SquashedGaussian:
    return Categorical(outputs, obs.action_mask) if isinstance(space, Discrete) else SquashedGaussian(outputs)


def soft_actions(outputs: Tensor, space: Space, obs: Observations, noise: Tensor | None) -> Tensor:
    """From the actor's outputs. Without noise, the greedy actions."""
    policy = soft_policy(outputs, space, obs)
    return (policy.mode() if noise is None else policy.sample(noise)).view(-1, *space.shape or ())


def soft_expectations(
    outputs: Tensor, space: Space, obs: Observations, critics: Callable[..., Tensor], noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The lower Q and log pi under the policy, each [B]: exact for discrete actions, else from one draw."""
    if isinstance(space, Discrete):
        log_probs = Categorical(outputs, obs.action_mask).log_probs
        probs = log_probs.exp()
        return (probs * critics(obs).amin(0).detach()).sum(-1), (probs * log_probs).sum(-1)
    actions, log_prob = SquashedGaussian(outputs).sample_with_log_prob(noise)
    return critics(obs, actions).amin(0), log_prob


def target_entropy(config: SoftConfig, space: Space, obs: Observations) -> Tensor | float:
    if config.target_entropy is not None:
        return config.target_entropy
    if not isinstance(space, Discrete):
        return -math.prod(space.shape or ())
    return math.log(space.n) / 2 if obs.action_mask is None else obs.action_mask.sum(-1).clamp(min=1).log() / 2


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target: Tensor | float, mask: Tensor) -> Tensor:
    """Haarnoja et al. 2018, eq. 18. It moves the temperature alone."""
    return -log_alpha * masked_mean(log_prob.detach() + target, mask)
