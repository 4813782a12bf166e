"""What BC and IQL share: a policy that makes the logged actions likely."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rltrain import Adam, Algorithm, AlgorithmSetup, Batch, Buffer, Loss, Observations, Phase, masked_mean, setting
from rltrain.distributions import ActionHead, Distribution
from rltrain_plugins.algorithms.replay import ReplayConfig, paced_batches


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

    def loss(self, batch: Batch, weights: Tensor) -> Loss:
        """-mean(weight * log pi(a|s))."""
        log_prob, mask = self(batch["obs"]).log_prob(batch["actions"]), batch["mask"]
        return Loss(-masked_mean(weights * log_prob, mask), {"log_prob": masked_mean(log_prob, mask)})


class Cloner[Config: CloningConfig](Algorithm):
    """Trains a `Clone` on `actor_loss`, among whatever other `phases` a subclass adds."""

    def __init__(self, config: Config, setup: AlgorithmSetup) -> None:
        super().__init__()
        self.config, self.setup = config, setup
        self.actor = Clone(setup)
        self.noise_width, self.updates_per_step = self.actor.head.noise_width, config.replay_ratio
        lr = setup.hyperparameter("lr", config.lr, config.lr_schedule)
        optimizer = Adam(self.actor.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)
        self.step = setup.fuse(*self.phases(Phase("actor", self.actor_loss, [optimizer])))

    def phases(self, actor: Phase) -> list[Phase]:
        return [actor]

    def act(self, obs: Observations, noise: Tensor | None) -> dict[str, Any]:
        policy = self.actor(obs)
        return {"actions": policy.mode() if noise is None else policy.sample(noise)}

    def action_distribution(self, obs: Observations) -> Distribution:
        return self.actor(obs)

    def batches(self, buffer: Buffer, fresh_steps: int) -> Iterator[Batch]:
        return paced_batches(self.config, self.setup, buffer, fresh_steps)

    def actor_loss(self, batch: Batch) -> Loss:
        raise NotImplementedError
