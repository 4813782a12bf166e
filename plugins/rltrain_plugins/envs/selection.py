"""`env=gymnasium`: finds out which kind of env the user has named."""

from collections.abc import Callable
from typing import Any

from rltrain.protocols import EnvSource
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.gymnasium_source import GymnasiumSource


def source_for(config: GymnasiumConfig, maker: Callable[..., Any] | None) -> EnvSource | None:
    return GymnasiumSource(config, maker) if maker or config.id else None
