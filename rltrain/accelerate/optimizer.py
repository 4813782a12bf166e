"""Optimisers and target networks on flat memory, where an update is a few operations however many layers there are."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn


@runtime_checkable
class Optimizer(Protocol):
    """What a `Phase` asks of an optimiser. `step` is compiled, so its state must be tensors that change in place."""

    @property
    def weights(self) -> Sequence[Tensor]: ...

    def step(self, gradients: Sequence[Tensor]) -> None:
        """Move the `weights` in place, given the gradient of each."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


def flatten(parameters: Sequence[Tensor]) -> Tensor:
    """Move the parameters into one vector and make them views of it."""
    flat = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(flat, parameters)
    return flat


class Adam(nn.Module):
    """Adam (Kingma and Ba 2015) after clipping the gradient's norm. It matches `torch.optim.Adam`.

    It moves the parameters to new memory, so each parameter belongs to one optimiser. A parameter may be frozen or
    unfrozen at any time.
    """

    steps: Tensor
    mean: Tensor
    mean_square: Tensor
    own_steps: Tensor | None
    """Each parameter's count, once they no longer all move together."""
    late_moments: Tensor
    """Then also the two moments of the parameters that were frozen at first."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        lr: Tensor | float,
        max_grad_norm: Tensor | float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__()
        given = dict.fromkeys(parameters)
        self._first = tuple(weight for weight in given if weight.requires_grad)
        self._late = tuple(weight for weight in given if not weight.requires_grad and weight.is_floating_point())
        if any(hasattr(weight, "_rltrain_optimized") for weight in self._first):
            raise ValueError("A parameter is in two optimisers. Give it to one, and use that one in both phases.")
        for weight in self._first:
            weight._rltrain_optimized = True  # type: ignore[attr-defined]
        self.flat = flatten(self._first) if self._first else torch.zeros(0)
        self.lr, self.max_grad_norm, self.betas, self.eps = lr, max_grad_norm, betas, eps
        self.register_buffer("steps", self.flat.new_zeros(()))
        self.register_buffer("mean", torch.zeros_like(self.flat))
        self.register_buffer("mean_square", torch.zeros_like(self.flat))
        self.register_buffer("own_steps", None)
        self.register_buffer("late_moments", None)

    @property
    def weights(self) -> list[Tensor]:
        """Those that are not frozen now."""
        return [weight for weight in self._first + self._late if weight.requires_grad]

    def step(self, gradients: Sequence[Tensor]) -> None:
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1.0)
        weights = self.weights
        if (
            self.own_steps is None
            and len(weights) == len(self._first)
            and all(map(operator.is_, weights, self._first, strict=True))
        ):
            self._move(self.flat, gradient, self.mean, self.mean_square, self.steps)
            return
        steps, parts = self._separate(), iter(gradient.split([weight.numel() for weight in weights]))
        moments = [
            *zip(*(_split(moment, self._first) for moment in (self.mean, self.mean_square)), strict=True),
            *zip(*(_split(moment, self._late) for moment in self.late_moments), strict=True),
        ]
        for i, weight in enumerate(self._first + self._late):
            if weight.requires_grad:
                self._move(weight.detach(), next(parts).view_as(weight), moments[i][0], moments[i][1], steps[i])

    def _move(self, weights: Tensor, gradient: Tensor, mean: Tensor, mean_square: Tensor, steps: Tensor) -> None:
        beta1, beta2 = self.betas
        steps.add_(1)
        # Without the floors, a dead unit's moments would sink to subnormal numbers, which many processors are slow at.
        mean.lerp_(gradient + 1e-20, 1 - beta1)
        mean_square.lerp_(gradient.square() + 1e-25, 1 - beta2)
        spread = mean_square.sqrt() * (1 - beta2**steps).rsqrt() + self.eps
        weights.sub_(self.lr / (1 - beta1**steps) * mean / spread)

    def _separate(self) -> Tensor:
        if self.own_steps is None:
            self.own_steps = torch.cat([self.steps.expand(len(self._first)), self.steps.new_zeros(len(self._late))])
            self.late_moments = self.flat.new_zeros(2, sum(weight.numel() for weight in self._late))
        return self.own_steps

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}own_steps" in state:
            self._separate()
        super()._load_from_state_dict(state, prefix, *arguments)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019). It matches `torch.optim.AdamW`."""

    def __init__(self, parameters: Iterable[Tensor], *, weight_decay: Tensor | float = 0.01, **settings: Any) -> None:
        super().__init__(parameters, **settings)
        self.weight_decay = weight_decay

    def _move(self, weights: Tensor, *rest: Tensor) -> None:
        weights.mul_(1 - self.lr * self.weight_decay)
        super()._move(weights, *rest)


class GuestAdam(Adam):
    """For parameters that another optimiser has laid out. It moves each where it lies."""

    def __init__(self, parameters: Iterable[Tensor], **settings: Any) -> None:
        super().__init__((), **settings)
        self._late = tuple(parameters)
        self.to(self._late[0].device).flat = self._late[0].new_zeros(0)
        self._separate()


def _split(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([weight.numel() for weight in like]) if like else ()
    return [part.view_as(weight) for part, weight in zip(parts, like, strict=True)]


class Target[Module: nn.Module](nn.Module):
    """A copy of a network that takes no gradient and trails the original. Call it as you would the original."""

    def __init__(self, source: Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False)
        self.eval()
        self.flat = flatten(list(self.network.parameters()))
        self.source_weights = list(source.parameters())
        # Saved buffers, such as batch norm's statistics, are copied rather than averaged.
        saved, copies = source.state_dict(), dict(self.network.named_buffers())
        self.buffer_pairs = [(copies[name], buffer) for name, buffer in source.named_buffers() if name in saved]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, *arguments: object) -> Tensor:
        return self.network(*arguments)

    def update(self, tau: Tensor | float = 1.0) -> None:
        """Move the copy the fraction `tau` of the way to the original."""
        with torch.no_grad():
            self.flat.lerp_(_as_vector(self.source_weights), tau)
            for own, original in self.buffer_pairs:
                own.copy_(original)


def _as_vector(weights: list[nn.Parameter]) -> Tensor:
    """The weights end to end, without a copy where an optimiser has already laid them out so."""
    first, start = weights[0], int(weights[0].storage_offset())
    stop = start
    for weight in weights:
        if weight.untyped_storage()._cdata != first.untyped_storage()._cdata or weight.storage_offset() != stop:
            return nn.utils.parameters_to_vector(weights)
        stop += weight.numel()
    return first.as_strided((stop - start,), (1,), start)
