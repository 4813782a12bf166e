"""The attributes of a `TensorEnv`: tables that belong on the device, and a curriculum's level to keep on resume."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rltrain_plugins.envs.snapshot import Snapshots


def _mapped(function: Callable[[Tensor, Any], Any], value: Any, other: Any) -> Any:
    """`other`, with `function` of both wherever `value` has a tensor."""
    if isinstance(value, Tensor):
        return function(value, other)
    if type(value) is type(other) is dict:
        return {key: _mapped(function, value.get(key), item) for key, item in other.items()}
    if type(value) is type(other) and type(value) in (list, tuple) and len(value) == len(other):
        return type(value)(_mapped(function, *pair) for pair in zip(value, other, strict=True))
    return other


class _Copy:
    """An env's attributes with arrays for its tensors, which is what a snapshot can read."""

    def __init__(self, env: Any) -> None:
        vars(self).update(_mapped(lambda tensor, _: tensor.numpy(force=True), vars(env), vars(env)))

    @property
    def unwrapped(self) -> _Copy:
        return self


class TensorAttributes:
    def __init__(self, env: Any, device: torch.device) -> None:
        self._env, self._device = env, device
        if device.type != "cpu":
            for name, value in {name: getattr(env, name) for name in (*vars(env), *dir(type(env)))}.items():
                if isinstance(value, Tensor | nn.Module | dict | list | tuple) and not name.startswith("__"):
                    vars(env)[name] = self._on_device(value)
        self._takes_over = hasattr(env, "state_dict") and hasattr(env, "load_state_dict")
        self._copies = [_Copy(env)]
        self._snapshots = Snapshots(self._copies)

    def _on_device(self, value: Any) -> Any:
        return value.to(self._device) if isinstance(value, nn.Module) else _mapped(self._moved, value, value)

    def _moved(self, _: Tensor, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._device)

    def state_dict(self) -> dict[str, Any]:
        self._copies[0] = _Copy(self._env)
        return self._env.state_dict() if self._takes_over else self._snapshots.capture()[0]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._takes_over:
            self._env.load_state_dict(state)
            return
        before = vars(copy := _Copy(self._env)).copy()
        self._copies[0] = copy
        self._snapshots.restore(0, state)
        for name, value in vars(copy).items():
            if name not in before or value is not before[name]:
                vars(self._env)[name] = _mapped(self._moved, getattr(self._env, name, None), value)
