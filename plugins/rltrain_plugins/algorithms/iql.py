"""Implicit Q-learning: cloning weighted by advantages, from critics of logged actions only; Kostrikov et al. 2022."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rltrain import Adam, Batch, Loss, Observations, Phase, Problem, Target, masked_mean, setting
from rltrain_plugins.algorithms.cloning import Cloner, CloningConfig
from rltrain_plugins.algorithms.critics import Critics, critics_loss
from rltrain_plugins.algorithms.discount import usual_gamma


@dataclass(kw_only=True)
class IQLConfig(CloningConfig):
    critic_lr: float = setting(1e-3, "For the critics and the value network", at_least=0)
    expectile: float = setting(0.9, "0.5 values the logged policy; nearer 1, its best actions", above=0, below=1)
    beta: float = setting(30.0, "Actions are cloned with weight exp(beta * advantage); 0 is plain cloning", at_least=0)
    max_weight: float = setting(100.0, "The cap on that weight", above=0)
    tau: float = setting(0.02, "How far the target critics move at each update", above=0, at_most=1)
    twin_q: bool = setting(True, "Two critics, of which the lower counts", inherited=True)

    def suggest(self, problem: Problem) -> dict[str, Any]:
        return {"algorithm.gamma": usual_gamma(problem, 0.99)}


def expectile_errors(advantages: Tensor, expectile: Tensor | float) -> Tensor:
    """|expectile - 1(u < 0)| u^2, eq. 5. [B] -> [B]."""
    return torch.where(advantages < 0, 1 - expectile, expectile) * advantages.square()


class IQL(Cloner[IQLConfig]):
    def phases(self, actor: Phase) -> list[Phase]:
        config, setup = self.config, self.setup
        self.critics = Critics(setup, 2 if config.twin_q else 1)
        self.targets = Target(self.critics)
        self.value = setup.network("value", 1)
        self.expectile, self.beta, tau, lr = (
            setup.hyperparameter(name, getattr(config, name)) for name in ("expectile", "beta", "tau", "critic_lr")
        )

        def optimizers(network: nn.Module) -> list[Adam]:
            return [Adam(network.parameters(), lr=lr, max_grad_norm=config.max_grad_norm)]

        return [
            Phase("value", self.value_loss, optimizers(self.value)),
            actor,
            Phase("critic", self.critic_loss, optimizers(self.critics), then=lambda: self.targets.update(tau)),
        ]

    def state_values(self, obs: Observations) -> Tensor:
        return self.value(obs).squeeze(-1)

    def advantages(self, batch: Batch) -> Tensor:
        """The lower target Q of the logged action, less V(s)."""
        return self.targets.network.at(batch["obs"], batch["actions"]).amin(0) - self.value(batch["obs"]).squeeze(-1)

    def value_loss(self, batch: Batch) -> Loss:
        errors = expectile_errors(self.advantages(batch), self.expectile)
        return Loss(masked_mean(batch["weights"] * errors, batch["mask"]))

    def actor_loss(self, batch: Batch) -> Loss:
        """Eq. 7."""
        with torch.no_grad():
            weights = (self.beta * self.advantages(batch)).exp().clamp(max=self.config.max_weight)
        return self.actor.loss(batch, batch["weights"] * weights)

    def critic_loss(self, batch: Batch) -> Loss:
        """Eq. 6, summed over the critics."""
        with torch.no_grad():
            next_values = self.value(batch["next_obs"]).squeeze(-1)
        return critics_loss(batch, self.critics.at(batch["obs"], batch["actions"]), next_values)
