"""Which layers learn: those in training mode inside a loss, and the weights that are not frozen."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from rltrain.accelerate.watching import resting


class Modes:
    """Layers rest in eval mode, where `eval()` would change nothing. So their `train` and `eval` also report here."""

    def __init__(self) -> None:
        self._deaf = self._stirred = False

    def adopt(self, algorithm: nn.Module) -> None:
        self._layers, self._weights = dict(algorithm.named_modules()), dict(algorithm.named_parameters())
        self._training = tuple(layer for layer in self._layers.values() if layer.training)
        self._at_first = self._now()
        for layer in self._layers.values():
            vars(layer)["train"] = _Train(layer, self)

    def rest(self) -> None:
        """Back to eval mode, after a call of `train()`."""
        if self._stirred:
            self._stirred = False
            for layer in self._layers.values():
                vars(layer)["training"] = False

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Training mode, for dropout and batch norm. It holds only inside a loss, and never for target networks."""
        resting(self._training)
        for layer in self._training:
            vars(layer)["training"] = True  # `train()` would take a tenth of an eager update
        try:
            with self.unheard():
                yield
        finally:
            for layer in self._training:
                vars(layer)["training"] = False

    @contextlib.contextmanager
    def unheard(self) -> Iterator[None]:
        """A switch of mode inside a loss, or while acting, is for that call alone."""
        was, self._deaf = self._deaf, True
        try:
            yield
        finally:
            self._deaf = was

    def heard(self, layer: nn.Module) -> None:
        if self._deaf:
            return
        self._stirred = True
        if layer.training != (layer in self._training):
            kept = [other for other in self._training if other is not layer] + [layer] * layer.training
            self._training = tuple(other for other in self._layers.values() if other in kept)

    def state_dict(self) -> dict[str, Any]:
        """What has been switched since the layers were made."""
        return {key: value for key, value in self._now().items() if value != self._at_first[key]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = self._at_first | state
        self._training = tuple(layer for name, layer in self._layers.items() if now[f"{name} trains"])
        for name, weight in self._weights.items():
            weight.requires_grad_(now[f"{name} moves"])

    def _now(self) -> dict[str, bool]:
        training = {f"{name} trains": layer in self._training for name, layer in self._layers.items()}
        return training | {f"{name} moves": weight.requires_grad for name, weight in self._weights.items()}


class _Train:
    """Stands in for a layer's `train`."""

    def __init__(self, layer: nn.Module, modes: Modes | None = None) -> None:
        self._layer, self._modes = layer, modes

    def __call__(self, mode: bool = True) -> nn.Module:
        result = type(self._layer).train(self._layer, mode)
        if self._modes is not None:
            self._modes.heard(self._layer)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _Train, (self._layer,)  # a copy of the layer is no part of the policy
