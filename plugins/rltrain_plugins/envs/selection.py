"""`env=gymnasium`: finds out which kind of env the user has named."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rltrain import TensorEnv, UserError
from rltrain.protocols import EnvSource
from rltrain_plugins.envs import factories
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.gymnasium_source import GymnasiumSource, construct
from rltrain_plugins.envs.simulators import is_vector_env
from rltrain_plugins.envs.tensor_source import TensorSource
from rltrain_plugins.envs.vector_source import VectorSource, takes_num_envs


def source_for(config: GymnasiumConfig, maker: Any) -> EnvSource | None:
    """Only its result says what a factory makes. An env may be costly, so the source takes that one over."""
    if maker is None and not config.id:
        return None
    target = factories.find(str(config.id), lambda: gym.registry) if maker is None else maker
    if is_vector_env(target):
        return VectorSource(config, None, type(target).__name__, target)
    name = str(config.id) if maker is None else getattr(getattr(maker, "func", maker), "__qualname__", repr(maker))
    if isinstance(target, EnvSpec) and target.entry_point is None:
        target = _vector_factory(target)
    if takes_num_envs(config, target):
        return VectorSource(config, target, name)
    made = construct(config, target) if callable(target) or isinstance(target, EnvSpec) else None
    if is_vector_env(made):
        return VectorSource(config, target, name, made)
    if config.autoreset or config.only_one:
        raise UserError(f"env.autoreset and env.only_one are for vector envs, and {name} is none. Leave them out.")
    if isinstance(made, TensorEnv) and not config.wrappers:
        return TensorSource(config, target, name)
    return GymnasiumSource(config, maker, probe=made)


def _vector_factory(spec: EnvSpec) -> Callable[..., Any]:
    """What `gymnasium.make_vec` would call."""
    entry: Any = spec.vector_entry_point
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "num_envs"}
    return functools.partial(entry if callable(entry) else load_env_creator(entry), **limit | kwargs)
