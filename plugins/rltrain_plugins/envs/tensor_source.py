"""A `TensorEnv` behind the batched interface."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiBinary, Space
from torch import Tensor

from rltrain import Batched, TensorEnv, UserError
from rltrain.errors import unknown
from rltrain.protocols import Agent, Arrivals, EnvRequest, Transition
from rltrain.spaces import CENTRAL, Spaces, space_tree, zeros
from rltrain.trees import Tree, as_arrays, assign, branches, tree_map
from rltrain_plugins.envs import adapters, factories
from rltrain_plugins.envs.coercion import as_meant, signature
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.tensor_attributes import TensorAttributes

_ENDLESS = 2**62


class TensorSource:
    def __init__(self, config: GymnasiumConfig, target: Callable[..., Any], name: str) -> None:
        self._config, self._target, self.name = config, target, name
        probe = self.make(EnvRequest(num_envs=2))
        probe.check_pure()
        self.time_limit, self._spaces = probe.env.max_episode_steps, probe.spaces

    def agents(self) -> Mapping[Agent, Spaces]:
        return {None: self._spaces}

    def make(self, request: EnvRequest) -> TensorEnvs:
        if request.infos:
            raise UserError(
                f"{self.name} is a tensor env, and has no infos. Leave out metrics.info and connectors that read them."
            )
        kwargs, takes = self._config.kwargs | dict(request.kwargs), signature(self._target).parameters
        limit = None if "max_episode_steps" in takes else kwargs.pop("max_episode_steps", None)
        if "render_mode" not in takes:
            kwargs.pop("render_mode", None)
        factories.check_kwargs(self._target, kwargs, "env")
        with torch.device(request.device):
            env = self._target(**as_meant(self._target, kwargs))
        env.max_episode_steps = limit or env.max_episode_steps
        envs = TensorEnvs(env, request, self._config.privileged)
        if request.kwargs and not self._spaces.fits(envs.spaces):
            raise UserError(
                f"With eval.env_kwargs, {self.name} has {envs.spaces}, but the policy is for {self._spaces}."
            )
        return envs


class TensorEnvs:
    """Every tick works out a new episode's start for every env, and keeps it for those that have ended."""

    turn_based, pure = False, True

    def __init__(self, env: TensorEnv, request: EnvRequest, privileged: Sequence[str] = ()) -> None:
        self.env, self.env_steps, self._name = env, 0, type(env).__name__
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), Space):
                raise UserError(f"{self._name} must set {name} to a space of gymnasium.spaces.")
        seen = adapters.privileged_space(env.observation_space, privileged) if privileged else env.observation_space
        self.spaces, self._privileged = Spaces(seen, env.action_space), privileged
        self._count, self._device, self._width = request.num_envs, torch.device(request.device), env.noise_width
        self._horizon = request.horizon or _ENDLESS
        self._attributes = TensorAttributes(env, self._device)
        self._obs_like = tree_map(lambda leaf: torch.from_numpy(leaf)[0], zeros(seen, 1))
        self._flags = tree_map(lambda leaf: isinstance(leaf, MultiBinary), space_tree(seen))
        self._starts, self._steps = Batched(self._start), Batched(self._step)
        self._rng = np.random.default_rng(0)
        self._state = tree_map(lambda leaf: leaf.contiguous().clone(), self._starts(self._noise()[:, 1])[0])
        self._times = torch.zeros(self._count, dtype=torch.int64, device=self._device)

    def check_pure(self) -> None:
        noise, actions = self._noise()[:, 0], tree_map(torch.from_numpy, _some_actions(self.spaces, self._count))
        for batched, *arguments in ((self._starts, noise), (self._steps, self._state, actions, noise)):
            if reason := batched.why_impure(*arguments):
                raise UserError(
                    f"{reason}\nOne call of a tensor env serves all of its copies. Keep what changes in `state`, and "
                    "take chance from `noise`."
                )

    def reset(self, seed: int) -> Sequence[Arrivals]:
        self._rng = np.random.default_rng(seed)
        with torch.no_grad():
            state, obs = self._starts(self._noise()[:, 1])
        assign(self._state, ..., state)
        never = self._times.zero_().numpy(force=True) > 0
        return (Arrivals(0, np.arange(self._count), as_arrays(obs), np.zeros(self._count), never, never, ~never),)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        self.env_steps += self._count
        with torch.no_grad():
            given = tree_map(lambda leaf: torch.as_tensor(leaf, device=self._device), actions[0])
            return self.advance(given, self._noise().flatten(1)).arrivals()

    def draw(self, ticks: int) -> np.ndarray:
        return self._rng.random((ticks, self._count, 2 * self._width), np.float32)

    def advance(self, actions: Tree, noise: Tensor) -> Transition:
        state, final_obs, rewards, terminated = self._steps(self._state, actions, noise[:, : self._width])
        fresh = self._starts(noise[:, self._width :])
        times = self._times + 1
        truncated = (times >= min(self._horizon, self.env.max_episode_steps or _ENDLESS)) & ~terminated
        ended = terminated | truncated

        def unless_ended(old: Tensor, new: Tensor) -> Tensor:
            return torch.where(ended.view(-1, *[1] * (old.ndim - 1)), new, old)

        state, obs = tree_map(unless_ended, (state, final_obs), fresh)
        assign((self._state, self._times), ..., (state, times * ~ended))
        return Transition(obs, rewards, terminated, truncated, final_obs)

    def _noise(self) -> Tensor:
        return torch.as_tensor(self.draw(1)[0], device=self._device).unflatten(1, (2, self._width))

    def _start(self, noise: Tensor) -> Tree:
        with self._device:
            state = tree_map(torch.as_tensor, self.env.reset(noise.clone()))
            return state, self._observe(state)

    def _step(self, state: Tree, action: Tree, noise: Tensor) -> Tree:
        with self._device:
            result = self.env.step(*tree_map(Tensor.clone, (state, action, noise)))  # it may change them in place
            if not (isinstance(result, tuple) and len(result) == 3):
                raise UserError(
                    f"{self._name}.step must return (state, reward, terminated). Its time limit is rltrain's."
                )
            after = self._fitted(result[0], state, "step returned the state", "that of reset")
            reward, terminated = map(torch.as_tensor, result[1:])
            if reward.numel() != 1 or terminated.numel() != 1:
                raise UserError(
                    f"{self._name}.step must return one reward and one flag, for the one env that it steps."
                )
            return after, self._observe(after), reward.reshape(()), terminated.reshape(()) != 0

    def _observe(self, state: Tree) -> Tree:
        obs = self.env.observe(tree_map(Tensor.clone, state))
        if self._privileged and isinstance(obs, dict):
            obs = obs | {CENTRAL: obs}
        return self._fitted(obs, self._obs_like, "observe returned obs", "the observation space's", self._flags)

    def _fitted(self, value: Tree, like: Tree, what: str, whose: str, flags: Tree = None) -> Tree:
        """In the structure, shapes and dtypes of `like`, where that changes no value."""
        if (keys := branches(like)) is not None:
            if not isinstance(value, type(like)) or not set(keys) <= set(branches(value)):
                raise UserError(f"{self._name}.{what} without the entries {list(keys)}, which {whose} has.")
            if flags is None and len(value) > len(keys):
                raise UserError(f"{self._name}.{what} with more entries than {whose}, {list(keys)}.")
            parts = {
                key: self._fitted(value[key], like[key], f"{what}[{key!r}]", whose, flags and flags[key])
                for key in keys
            }
            return parts if isinstance(like, dict) else tuple(parts.values())
        if isinstance(value, dict | tuple | list):
            raise UserError(f"{self._name}.{what} as a {type(value).__name__}. Return one tensor, from torch.stack.")
        value = torch.as_tensor(value)
        if value.shape != like.shape and not value.numel() == like.numel() == 1:
            raise UserError(f"{self._name}.{what} in the shape {list(value.shape)}, and {whose} is {list(like.shape)}.")
        value = value != 0 if flags else value
        if not like.is_floating_point() and torch.promote_types(value.dtype, like.dtype) != like.dtype:
            raise UserError(
                f"{self._name}.{what} as {value.dtype}, and {whose} is {like.dtype}. Convert one of them with .to()."
            )
        return value.reshape(like.shape).to(like.dtype)

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if method == "render":
            return [self.env.render(tree_map(lambda leaf: leaf[0].cpu(), self._state))]
        if not hasattr(self.env, method):
            raise unknown("env method", method, (name for name in dir(self.env) if name[0] != "_"))
        with self._device:
            return [getattr(self.env, method)(*args, **kwargs)]

    def state_dict(self) -> dict[str, Any]:
        state = tree_map(np.copy, as_arrays((self._state, self._times)))
        return {"state": state, "rng": self._rng.bit_generator.state, "attributes": self._attributes.state_dict()}

    def restore(self, state: dict[str, Any]) -> bool:
        self._attributes.load_state_dict(state["attributes"])
        self._rng.bit_generator.state = state["rng"]
        forms = (
            tree_map(lambda leaf: (leaf.shape, leaf.dtype), s) for s in (state["state"], self.state_dict()["state"])
        )
        if fits := next(forms) == next(forms):  # the env's code may have been edited
            assign((self._state, self._times), ..., tree_map(torch.from_numpy, state["state"]))
        return fits

    def close(self) -> None:
        pass


def _some_actions(spaces: Spaces, count: int) -> Tree:
    """The lowest choice, or the nearest to 0."""

    def fill(space: Any, values: np.ndarray) -> np.ndarray:
        return values.clip(space.low, space.high) if hasattr(space, "low") else values + getattr(space, "start", 0)

    return tree_map(fill, space_tree(spaces.action), zeros(spaces.action, count))
