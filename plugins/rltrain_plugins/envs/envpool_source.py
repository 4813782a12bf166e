"""`env=envpool`: EnvPool's envs, which step in C++ threads."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from rltrain import UserError, setting
from rltrain.errors import require, unknown
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import Spaces
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.vector_source import VectorSource

_FIXED = {
    "num_envs": "Set runner.num_envs.",
    "seed": "Set the run's seed.",
    "env_seed": "Set the run's seed.",
    "batch_size": "All envs step together.",
    "max_num_players": "Each env has one agent.",
}
_OF_MAKE = ("from_pixels", "render_mode", "render_env_id", "render_width", "render_height", "render_camera_id")


@dataclass(kw_only=True)
class EnvPoolConfig:
    id: str = setting("CartPole-v1", "One of envpool.list_all_envs(), such as HalfCheetah-v5")
    kwargs: dict[str, Any] = setting({}, "Arguments of envpool.make, such as num_threads or max_episode_steps")
    wrappers: list[Any] = setting([], "Vector wrappers, innermost first: Name, file.py:Name or {id: Name, kwargs: ...}")
    privileged: list[str] = setting([], "Keys of a Dict observation that only critics see")


class EnvPoolSource:
    def __init__(self, config: EnvPoolConfig, maker: Callable[..., Any] | None) -> None:
        if maker is not None:
            raise UserError("env=envpool makes its own envs. Name one with env.id, or leave out env=envpool.")
        if config.id not in (known := require("envpool", extra="envpool").list_all_envs()):
            raise unknown("EnvPool id", config.id, known)
        for name in config.kwargs.keys() & _FIXED.keys():
            raise UserError(f"env=envpool does not take env.kwargs.{name}. {_FIXED[name]}")
        settings = GymnasiumConfig(**dataclasses.asdict(config))
        self.name, self._source = config.id, VectorSource(settings, functools.partial(_Pool, config.id), config.id)
        self._agents = self._source.agents()
        self.time_limit = self._source.time_limit

    def agents(self) -> Mapping[Agent, Spaces]:
        return self._agents

    def make(self, request: EnvRequest) -> BatchedEnv:
        """A horizon becomes the pool's own time limit."""
        kwargs = dict(request.kwargs)
        if request.horizon:
            limits = [request.horizon, kwargs.get("max_episode_steps", self.time_limit)]
            kwargs["max_episode_steps"] = min(filter(None, limits))
        return self._source.make(dataclasses.replace(request, kwargs=kwargs, horizon=None))


class _Pool(VectorEnv):
    """EnvPool takes a seed only when it is made, so a seeded reset makes it."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, task: str, num_envs: int, max_episode_steps: int | None = None, **kwargs: Any) -> None:
        envpool = require("envpool", extra="envpool")
        known = [*envpool.make_spec(task).config._fields, *_OF_MAKE]
        for name in kwargs:
            if name not in known:
                raise unknown("env argument", name, set(known) - set(_FIXED))
        kwargs |= {"num_envs": num_envs} | ({"max_episode_steps": max_episode_steps} if max_episode_steps else {})
        try:
            spec = envpool.make_spec(task, **kwargs)
        except (TypeError, ValueError) as error:
            raise UserError(f"EnvPool's {task} does not take {kwargs}: {str(error).splitlines()[0]}") from None
        with warnings.catch_warnings(action="ignore"):  # that float64 bounds become float32
            self.single_observation_space = spec.gymnasium_observation_space
            self.single_action_space = spec.gymnasium_action_space
        self.num_envs, self.max_episode_steps = num_envs, spec.config.max_episode_steps
        self._make = functools.partial(envpool.make, task, "gymnasium", **kwargs)
        self._pool: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self.close_extras()
        self._pool = self._make(seed=seed or 0)
        with warnings.catch_warnings(action="ignore"):
            return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None
