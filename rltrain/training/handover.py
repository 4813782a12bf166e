"""The first updates after `init_from`, in which a critic that knows nothing yet must not ruin the policy."""

from typing import Any, Self

import torch
from torch import Tensor

from rltrain.accelerate import FusedStep, Loss, Phase
from rltrain.accelerate.optimizer import GuestAdam
from rltrain.episodes.buffer import Batch
from rltrain.policy.module import PolicyModule
from rltrain.training.budget import Budget
from rltrain.training.distilling import imitation_loss, policy_weights

_ANCHOR_RATE = 1e-3


class Handover:
    """An actor takes none of each update at first, and then a growing share.

    A policy that acts on its values cannot stand still while they are learned. So it also imitates its starting self,
    at a rate that falls likewise.
    """

    def __init__(self, module: PolicyModule, acting: list[torch.nn.Parameter], held: int, released: int) -> None:
        self._module, self._acting, self._held, self.updates = module, acting, held, held + released
        self._anchor: FusedStep | None = None
        if hasattr(module.algorithm, "action_values"):
            self._start = PolicyModule(module.name, module.config, module.spaces, module.accelerator)
            self._start.load_state_dict(module.state_dict())
            self._rate = torch.zeros((), device=module.accelerator.device)
            phase = Phase("anchor", self._loss, [GuestAdam(acting, lr=self._rate)])
            self._anchor = FusedStep([phase], module.accelerator)

    @classmethod
    def of(cls, module: PolicyModule, budget: Budget) -> Self | None:
        """`None` for an algorithm without a critic."""
        config, algorithm = module.config.warm_start, module.algorithm
        total = min(budget.updates, budget.env_steps * algorithm.updates_per_step, 10**6)
        held = int(min(total / 10, 5000)) if config.critic_updates is None else config.critic_updates
        released = int(min(total / 2, 50_000)) if config.release_updates is None else config.release_updates
        if not held + released:
            return None
        moving = {weight for weight in algorithm.parameters() if weight.requires_grad}
        acting = policy_weights(module)
        has_critic = hasattr(algorithm, "action_values") or hasattr(algorithm, "state_values")
        others = sum(weight.numel() for weight in moving.difference(acting))
        return cls(module, acting, held, released) if has_critic or others > 100 else None

    def update(self, batch: Batch, done: int) -> Tensor | None:
        freedom = max(0, done - self._held) / max(1, self.updates - self._held)
        if self._anchor:
            priorities = self._module.algorithm.update(batch)
            self._rate.fill_(_ANCHOR_RATE * (1 - freedom))
            self._anchor(batch)
            return priorities
        before = [weight.detach().clone() for weight in self._acting]
        priorities = self._module.algorithm.update(batch)
        with torch.no_grad():
            for weight, old in zip(self._acting, before, strict=True):
                weight.copy_(old.lerp_(weight, freedom))
        return priorities

    def _loss(self, raw: Batch) -> Loss:
        with torch.no_grad():
            wanted = self._start.algorithm.act(self._start.batches.prepare(raw)["obs"], None)["actions"]
        return imitation_loss(self._module, self._module.batches.prepare(raw), wanted)

    def state_dict(self) -> dict[str, Any]:
        state = {"held": self._held, "updates": self.updates}  # a resume may raise the budget
        return state | ({"start": self._start.state_dict(), "step": self._anchor.state_dict()} if self._anchor else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held, self.updates = state["held"], state["updates"]
        if self._anchor:
            self._start.load_state_dict(state["start"])
            self._anchor.load_state_dict(state["step"])
