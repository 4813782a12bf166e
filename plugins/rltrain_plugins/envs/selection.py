"""`env=gymnasium`: finds out which kind of env the user has named."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from rltrain import TensorEnv
from rltrain.protocols import EnvSource
from rltrain_plugins.envs import factories
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.gymnasium_source import GymnasiumSource, construct


def source_for(config: GymnasiumConfig, maker: Callable[..., Any] | None) -> EnvSource | None:
    """Only its result says what a factory makes. An env may be costly, so the source takes that one over."""
    if maker is None and not config.id:
        return None
    target: Any = maker or factories.find(str(config.id), lambda: gym.registry)
    name = getattr(maker, "__qualname__", repr(maker)) if maker else str(config.id)
    if not callable(target) and not isinstance(target, gym.envs.registration.EnvSpec):
        return GymnasiumSource(config, maker)
    made = construct(config, target)
    if isinstance(made, TensorEnv) and not config.wrappers:
        from rltrain_plugins.envs.tensor_source import TensorSource

        return TensorSource(config, target, name)
    return GymnasiumSource(config, maker, probe=made)
