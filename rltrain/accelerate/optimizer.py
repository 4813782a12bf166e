"""Optimisers and target networks on flat memory, where an update is a few operations however many layers there are."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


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

    It moves the parameters to new memory, so each parameter belongs to one optimiser.
    """

    steps: Tensor
    mean: Tensor
    mean_square: Tensor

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
        self.weights = [weight for weight in dict.fromkeys(parameters) if weight.requires_grad]
        if any(hasattr(weight, "_rltrain_optimized") for weight in self.weights):
            raise ValueError("A parameter is in two optimisers. Give it to one, and use that one in both phases.")
        for weight in self.weights:
            weight._rltrain_optimized = True  # type: ignore[attr-defined]
        self.flat = flatten(self.weights)
        self.lr, self.max_grad_norm, self.betas, self.eps = lr, max_grad_norm, betas, eps
        self.register_buffer("steps", self.flat.new_zeros(()))
        self.register_buffer("mean", torch.zeros_like(self.flat))
        self.register_buffer("mean_square", torch.zeros_like(self.flat))

    def step(self, gradients: Sequence[Tensor]) -> None:
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1.0)
        beta1, beta2 = self.betas
        self.steps.add_(1)
        # Without the floors, a dead unit's moments would sink to subnormal numbers, which many processors are slow at.
        self.mean.lerp_(gradient + 1e-20, 1 - beta1)
        self.mean_square.lerp_(gradient.square() + 1e-25, 1 - beta2)
        spread = self.mean_square.sqrt() * (1 - beta2**self.steps).rsqrt() + self.eps
        self.flat.sub_(self.lr / (1 - beta1**self.steps) * self.mean / spread)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019). It matches `torch.optim.AdamW`."""

    def __init__(self, parameters: Iterable[Tensor], *, weight_decay: Tensor | float = 0.01, **settings: Any) -> None:
        super().__init__(parameters, **settings)
        self.weight_decay = weight_decay

    def step(self, gradients: Sequence[Tensor]) -> None:
        self.flat.mul_(1 - self.lr * self.weight_decay)
        super().step(gradients)


class Target(nn.Module, Generic[Module]):
    """A copy of a network that takes no gradient and trails the original. Call it as you would the original."""

    def __init__(self, source: Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False)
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
