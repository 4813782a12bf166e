"""What the libraries of batched simulators do differently, behind Gymnasium's vector interface."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from rltrain import UserError
from rltrain_plugins.envs import factories

_LIBRARY = re.compile(r"(isaaclab|omni\.isaac\.lab|mani_skill|pufferlib|brax|mujoco_playground|envpool)(\.|$)")
_ISAAC, _JAX = ("isaaclab", "omni.isaac.lab"), ("brax", "mujoco_playground")


def _layers(env: Any) -> list[Any]:
    return [*factories.layers(env), env.unwrapped] if hasattr(env, "unwrapped") else [env]


def attribute(env: Any, name: str) -> Any:
    """Of the outermost layer that has it, or None. Gymnasium's wrappers pass few on."""
    return next((value for layer in _layers(env) if (value := getattr(layer, name, None)) is not None), None)


def _library(env: Any) -> str | None:
    modules = (kind.__module__ for layer in _layers(env) for kind in type(layer).__mro__)
    return next((found[1] for found in map(_LIBRARY.match, modules) if found), None)


def _count(env: Any) -> Any:
    """PufferLib gives each agent a row. Its `GymnasiumPufferEnv` has that attribute too, and is a single env."""
    by_agent = _library(env) == "pufferlib" and not isinstance(env, gym.Env)
    return attribute(env, "num_agents" if by_agent else "num_envs")


def is_vector_env(env: Any) -> bool:
    if isinstance(env, type | VectorEnv):
        return isinstance(env, VectorEnv)
    if _count(env) is None:
        return False
    single = attribute(env, "single_observation_space")
    unbatched = _count(env) == 1 and isinstance(env, gym.Env) and getattr(env, "observation_space", None) == single
    return (single is not None and not unbatched) or _library(env) in _JAX


class Simulator(VectorEnv):
    """Arrays pass through it as they are, of whatever kind and on whatever device."""

    def __init__(self, env: Any, name: str, autoreset: str | None) -> None:
        self._library, self._name = _library(env), name
        if not hasattr(env, "unwrapped"):
            env.unwrapped = env  # where walks over wrappers stop
        self.env, self.num_envs = env, _count(env)
        if not isinstance(self.num_envs, int | np.integer) or self.num_envs < 1:
            raise UserError(f"{name} must set self.num_envs to its number of envs, not to {self.num_envs!r}.")
        self.single_observation_space, self.single_action_space = self._spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = dict(attribute(env, "metadata") or {})
        self.metadata["autoreset_mode"] = AutoresetMode[autoreset.upper()] if autoreset else self._autoreset()
        self.render_mode = attribute(env, "render_mode")
        self.only_one = self._library in _ISAAC
        # Their state is out of a snapshot's reach, though it may hide behind a plain number.
        self._engine = object() if self._library else None
        self._prepare()

    def _spaces(self) -> tuple[Any, Any]:
        env = self.env
        if self._library == "brax":  # batched, and of the old Gym's classes
            return tuple(Box(space.low[0], space.high[0]) for space in (env.observation_space, env.action_space))  # type: ignore[return-value]
        if self._library == "mujoco_playground":  # it has none, and clips its actions
            groups = [(key, Box(-np.inf, np.inf, tuple(rows.shape[1:]))) for key, rows in env.reset().items()]
            return Dict(groups), Box(-1, 1, (env.num_actions,))
        names = ("single_observation_space", "single_action_space")
        for name in (name for name in names if not isinstance(attribute(env, name), gym.Space)):
            raise UserError(f"{self._name} must set self.{name} to one env's space, of gymnasium.spaces.")
        return attribute(env, names[0]), attribute(env, names[1])

    def _autoreset(self) -> AutoresetMode:
        if self._library == "mani_skill":  # the bare env never resets, and its vector wrapper does unless told not to
            return AutoresetMode.SAME_STEP if attribute(self.env, "auto_reset") else AutoresetMode.DISABLED
        declared = self.metadata.get("autoreset_mode")
        if declared in [*AutoresetMode, *(mode.value for mode in AutoresetMode)]:
            return AutoresetMode(declared)
        if self._library is None:
            raise UserError(
                f"{self._name} does not say when it resets an env that has ended: metadata['autoreset_mode'] is "
                f"{declared!r}. Pass env.autoreset=same_step if the step that ends an episode returns the next one's "
                "first observation, next_step if the step after it does, or disabled if only "
                "reset(options={'reset_mask': ...}) does."
            )
        emulated = self._library == "pufferlib" and attribute(self.env, "emulated")
        return AutoresetMode.NEXT_STEP if emulated or self._library == "envpool" else AutoresetMode.SAME_STEP

    def _prepare(self) -> None:
        env = self.env.unwrapped
        if self._library in _ISAAC and hasattr(env.cfg, "compute_final_obs"):
            env.cfg.compute_final_obs = True
        batch = env.config["batch_size"] if self._library == "envpool" else attribute(env, "agents_per_batch")
        if batch not in (None, self.num_envs):
            raise UserError(f"{self._name} steps {batch} of its {self.num_envs} envs at a time. Leave out batch_size.")
        if self._library == "envpool":
            logging.getLogger("rltrain").warning(
                "%s keeps the seed that it was made with, whatever the run's is. env=envpool seeds it.", self._name
            )

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if self._library in _JAX:
            if self._library == "brax" and seed is not None:
                self.env.seed(seed)
            return self.env.reset(), {}
        if options and self._library == "mani_skill":
            options = {"env_idx": options["reset_mask"].nonzero()[:, 0]}
        arguments = {"options": options} if options else {}
        try:
            result = self.env.reset(seed=None if self._library == "envpool" else seed, **arguments)
        except TypeError as error:
            if not re.search("unexpected keyword argument '(seed|options)'", str(error)):
                raise
            raise UserError(f"{error}. Define it as `def reset(self, *, seed=None, options=None)`.") from None
        return self._with_info(result, "reset", "observations")

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(actions)
        if self._library not in _JAX:
            return self._with_info(result, "step", "observations", "rewards", "terminated", "truncated")
        obs, rewards, done, info = result
        truncated = info.get("time_outs", info.get("truncation", 0 * done)) != 0
        return obs, rewards, (done != 0) & ~truncated, truncated, info

    def _with_info(self, result: Any, method: str, *parts: str) -> Any:
        whole = isinstance(result, tuple | list) and len(result) == len(parts) + 1
        if whole and self._library == "pufferlib":  # its list holds summaries, and no env's own entries
            return *result[:-1], {}
        if not (whole and isinstance(result[-1], Mapping)):
            raise UserError(
                f"{self._name}.{method} must return ({', '.join(parts)}, info), with one dict as the info of all envs."
            )
        return result

    def render(self) -> Any:
        return self.env.render() if hasattr(self.env, "render") else None

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def members_have(env: VectorEnv, name: str) -> bool:
    """Whether this is one of Gymnasium's loops over single envs, and those have the attribute."""
    loop = env.unwrapped
    return isinstance(loop, SyncVectorEnv | AsyncVectorEnv) and all(loop.call("has_wrapper_attr", name))


def time_limit(env: VectorEnv) -> int | None:
    if members_have(env, "_max_episode_steps"):
        return max(env.unwrapped.call("_max_episode_steps"))  # type: ignore[attr-defined]
    limit = attribute(env, "max_episode_steps") or attribute(env, "max_episode_length")
    return int(limit) if isinstance(limit, int | np.integer) else None
