"""`env=gymnasium`: a registered id, or a class or factory of the user's."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain import UserError, setting
from rltrain.errors import install_hint
from rltrain.protocols import Agent, BatchedEnv, EnvRequest
from rltrain.spaces import MASK, Spaces, flat_mask, space_with_entry, with_mask
from rltrain_plugins.envs import factories, snapshot
from rltrain_plugins.envs.looping import LoopingEnv
from rltrain_plugins.envs.native import NativeEnv

_FEWEST_NATIVE_ENVS = 4  # below this, a loop over single envs is the faster


@dataclass(kw_only=True)
class GymnasiumConfig:
    id: str | None = setting("CartPole-v1", "A Gymnasium id, module:Name-v0, or maze.py:Maze")
    kwargs: dict[str, Any] = setting({}, "Arguments of the env; max_episode_steps adds a time limit")
    wrappers: list[Any] = setting([], "Innermost first: Name, file.py:Name or {id: Name, kwargs: {...}}")
    native: bool = setting(True, "Use the env's own vector implementation where it has one")
    info_mask: bool = setting(True, "Obey an action_mask that comes in the info")


def gymnasium_source(config: GymnasiumConfig, maker: Callable[..., Any] | None) -> "GymnasiumSource | None":
    return GymnasiumSource(config, maker) if maker or config.id else None


class GymnasiumSource:
    def __init__(self, config: GymnasiumConfig, maker: Callable[..., Any] | None) -> None:
        self._config = config
        self.name = getattr(maker, "__qualname__", repr(maker)) if maker else str(config.id)
        self._target: Any = maker or factories.find(str(config.id), lambda: gym.registry)
        if not callable(self._target) and not isinstance(self._target, gym.envs.registration.EnvSpec):
            raise UserError(f"The env must be a class or a factory, so that copies can be made, not {self._target!r}.")
        self._wrappers = [factories.wrapper(entry, "gymnasium.wrappers") for entry in config.wrappers]
        self._mask_from_info = False
        with self._make_one({}) as env:
            spaces, self._sibling = Spaces(env.observation_space, env.action_space), snapshot.read(env)
            _, info = reset(env, 0)
            self.time_limit = _time_limit(env)
            in_observation = isinstance(spaces.observation, gym.spaces.Dict) and MASK in spaces.observation.spaces
            if config.info_mask and MASK in info and not in_observation:
                self._mask_from_info = True
                spaces = Spaces(_MaskFromInfo(env, info[MASK]).observation_space, env.action_space, mask_from_info=True)
                self._mask, self._sibling = info[MASK], [{}, *self._sibling]
        self._spaces = spaces
        as_registered = not (config.kwargs or config.wrappers or self._mask_from_info)
        self.spec = (
            self._target if as_registered and isinstance(getattr(self._target, "entry_point", None), str) else None
        )

    def agents(self) -> Mapping[Agent, Spaces]:
        return {None: self._spaces}

    def make(self, request: EnvRequest) -> BatchedEnv:
        kwargs = dict(request.kwargs)
        if self._can_be_native(request):
            vector = gym.make_vec(self._target, request.num_envs, **self._config.kwargs | kwargs)
            self._check_spaces(vector.single_observation_space, vector.single_action_space)
            return NativeEnv(vector, infos=request.infos)
        envs = factories.make_many(lambda: self._make_one(kwargs), request.num_envs)
        self._check_spaces(envs[0].observation_space, envs[0].action_space)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UserError(f"{self.name} returned the same env twice. A factory must make a new one at each call.")
        return LoopingEnv(envs, horizon=request.horizon, infos=request.infos, sibling=None if kwargs else self._sibling)

    def _can_be_native(self, request: EnvRequest) -> bool:
        """A native env can neither reset one member at a horizon nor take single-env wrappers."""
        spec = self._target
        if callable(spec) or spec.vector_entry_point is None or request.num_envs < _FEWEST_NATIVE_ENVS:
            return False
        wrapped = self._wrappers or spec.additional_wrappers or self._mask_from_info
        if not self._config.native or wrapped or request.horizon:
            return False
        # Some vector entry points (Atari's) preprocess by themselves, and so are another env than the id names.
        try:
            vector = gym.make_vec(spec, 1, **self._config.kwargs | dict(request.kwargs))
        except TypeError:
            return False
        vector.close()
        return vector.single_observation_space == self._spaces.observation

    def _check_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        if not self._spaces.fits(spaces := Spaces(observation, action)):
            raise UserError(
                f"This {self.name} has {spaces}, but the policy is for {self._spaces}. "
                "Keep eval.env_kwargs from changing them."
            )

    def _make_one(self, overlay: Mapping[str, Any]) -> gym.Env:
        kwargs = self._config.kwargs | dict(overlay)
        env = _call_factory(self._target, kwargs) if callable(self._target) else _make_registered(self._target, kwargs)
        for wrap in self._wrappers:
            env = wrap(env)
        return _MaskFromInfo(env, self._mask) if self._mask_from_info else env


def reset(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise UserError(f"{type(env.unwrapped).__name__}.reset must return (observation, info), as Gymnasium envs do.")
    return result


def _time_limit(env: Any) -> int | None:
    try:
        return env.get_wrapper_attr("_max_episode_steps")
    except AttributeError:
        return None


def _make_registered(spec: Any, kwargs: dict[str, Any]) -> gym.Env:
    try:
        creator = (
            spec.entry_point if callable(spec.entry_point) else gym.envs.registration.load_env_creator(spec.entry_point)
        )
        factories.check_kwargs(
            creator, [name for name in kwargs if name not in ("max_episode_steps", "disable_env_checker")], "env"
        )
        # By spec, `make` would rebuild the spec's own time limit in place of the one in kwargs.
        gym.registry.setdefault(spec.id, spec)
        return gym.make(spec.id, **{"disable_env_checker": True} | kwargs)
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        extra = next((name for name in ("mujoco", "box2d") if f"gymnasium.envs.{name}" in str(spec.entry_point)), None)
        if extra is None:
            raise
        raise UserError(f"{spec.id} needs {extra}, which is not installed. {install_hint(extra)}") from error


def _call_factory(factory: Callable[..., Any], kwargs: dict[str, Any]) -> gym.Env:
    limit = (
        None if "max_episode_steps" in inspect.signature(factory).parameters else kwargs.pop("max_episode_steps", None)
    )
    factories.check_kwargs(factory, list(kwargs), "env")
    env = factory(**kwargs)
    if not isinstance(env, gym.Env):
        raise UserError(f"The env is a {type(env).__name__}, not a gymnasium.Env. For PettingZoo, pass env=pettingzoo.")
    return gym.wrappers.TimeLimit(env, limit) if limit else env


class _MaskFromInfo(gym.Wrapper):
    """Puts the mask in the observation, the one place where the rest of rltrain looks for it."""

    def __init__(self, env: gym.Env, example: Any) -> None:
        super().__init__(env)
        mask = gym.spaces.MultiBinary(len(flat_mask(example)))
        self.observation_space = space_with_entry(env.observation_space, MASK, mask)
        self._all_legal = {MASK: np.ones(mask.shape, np.int8)}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return with_mask(obs, info), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        source = self._all_legal if terminated and MASK not in info else info
        return with_mask(obs, source), reward, terminated, truncated, info
