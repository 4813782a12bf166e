"""What BC and IQL share: a policy that makes the logged actions likely."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rltrain import Adam, AlgorithmSetup, Batch, Loss, Observations, masked_mean, setting
from rltrain.distributions import ActionHead, Distribution
from rltrain_plugins.algorithms.replay import ReplayConfig


@dataclass(kw_only=True)
class CloningConfig(ReplayConfig):
    learning_starts: int = setting(0, "Steps to sample before the first update", at_least=0)
    lr: float = setting(1e-3, "Adam's learning rate for the policy", at_least=0)
    lr_schedule: Any = setting("cosine", "How lr falls to 0 over the budget", schedule=True)
    max_grad_norm: float | None = setting(None, "Clip each gradient to this norm", above=0)


class Clone(nn.Module):
    """A policy for any action space. Its Gaussians are not squashed, so an action on a bound is like any other."""

    def __init__(self, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.head = ActionHead(setup.action_space)
        self.network = setup.network("actor", self.head.width)

    def forward(self, obs: Observations) -> Distribution:
        return self.head(self.network(obs), obs.action_mask)

    def actions(self, obs: Observations, noise: Tensor | None) -> Any:
        return self(obs).mode() if noise is None else self(obs).sample(noise)

    def optimizer(self, config: CloningConfig, setup: AlgorithmSetup) -> Adam:
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        return Adam(self.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)

    def loss(self, batch: Batch, weights: Tensor) -> Loss:
        """-mean(weight * log pi(a|s))."""
        log_prob, mask = self(batch["obs"]).log_prob(batch["actions"]), batch["mask"]
        return Loss(-masked_mean(weights * log_prob, mask), {"log_prob": masked_mean(log_prob, mask)})
