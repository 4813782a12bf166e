"""Returns as distributions over evenly spaced atoms; Bellemare et al. 2017."""

import torch
from torch import Tensor, nn

from rltrain import AlgorithmSetup, Batch, Loss, UserError, masked_mean


class Atoms(nn.Module):
    values: Tensor

    def __init__(self, count: int, limit: float | None, setup: AlgorithmSetup) -> None:
        super().__init__()
        if (limit := limit or setup.bound_returns()) is None:
            raise UserError(
                "Atoms must span the discounted returns, whose size is unknown unless the run scales rewards itself. "
                "Leave normalize=true without normalize_reward, or pass the largest size as algorithm.return_limit."
            )
        self.limit, self.spacing = limit, 2 * limit / (count - 1)
        self.register_buffer("values", torch.linspace(-limit, limit, count), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        """[..., atoms] -> [...]."""
        return (logits.softmax(-1) * self.values).sum(-1)

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Each return shares its probability between the two nearest atoms, eq. 7. All [B, atoms]."""
        distances = (returns.clamp(-self.limit, self.limit).unsqueeze(2) - self.values).abs()
        return ((1 - distances / self.spacing).clamp(min=0) * probs.unsqueeze(2)).sum(1)

    def loss(self, batch: Batch, logits: Tensor, next_logits: Tensor, next_bonus: Tensor | float = 0.0) -> Loss:
        """The cross-entropy to r + discount * (Z' + bonus). [critics, B, atoms], [B, atoms] and [B, 1]."""
        mask, unit = batch["mask"], batch["reward_unit"]
        with torch.no_grad():
            returns = batch["rewards"].unsqueeze(1) + batch["discounts"].unsqueeze(1) * (self.values + next_bonus)
            wanted = self.project(returns, next_logits.softmax(-1))
        cross_entropy = -(wanted * logits.log_softmax(-1)).sum(-1)
        with torch.no_grad():
            q = self.mean(logits).mean(0)
            td_error = (q - (wanted * self.values).sum(-1)).abs()
            divergence = cross_entropy.mean(0) + (wanted * wanted.clamp(min=1e-12).log()).sum(-1)
        metrics = {"q_mean": masked_mean(q, mask) * unit, "td_error": masked_mean(td_error, mask) * unit}
        return Loss(masked_mean(batch["weights"] * cross_entropy.sum(0), mask), metrics, divergence.clamp(min=0))
