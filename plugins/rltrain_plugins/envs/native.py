"""An env's own vector implementation behind the batched interface, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from rltrain.errors import UserError, unknown
from rltrain.protocols import Arrivals
from rltrain.spaces import write_observation, zeros
from rltrain.trees import Tree, tree_map
from rltrain_plugins.envs import snapshot


class NativeEnv:
    turn_based = False

    def __init__(self, env: VectorEnv, *, infos: bool = False) -> None:
        self.env, self.env_steps, self._snapshots = env, 0, snapshot.Snapshots([env])
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._slots, self._keeps_infos = np.arange(env.num_envs), infos
        self._never = np.zeros(env.num_envs, bool)
        self._obs = zeros(env.single_observation_space, env.num_envs)
        self._resetting = self._never

    def reset(self, seed: int) -> Sequence[Arrivals]:
        obs, info = self.env.reset(seed=seed % 2**30)  # envs add their index to it, and some take an int32
        self._resetting = self._never
        return (self._arrivals(obs, np.zeros(len(self._slots)), self._never, self._never, ~self._never, info),)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        obs, rewards, terminated, truncated, info = self.env.step(actions[0])
        ended = np.logical_or(terminated, truncated)
        if self._mode is AutoresetMode.NEXT_STEP:
            # An env that ended spends this call on its reset, which is no step.
            first, self._resetting = self._resetting, ended
            resets = int(np.count_nonzero(first))
            if resets and (first & ended).any():
                raise UserError(
                    f"{type(self.env.unwrapped).__name__} ended an episode in the step after another, which its "
                    "autoreset mode, NEXT_STEP, spends on the reset. Pass env.autoreset=same_step or disabled."
                )
            self.env_steps += len(first) - resets
            return (self._arrivals(obs, rewards, terminated, truncated, first, info),)
        self.env_steps += len(ended)
        if not ended.any():
            return (self._arrivals(obs, rewards, ended, ended, ended, info),)
        slots = np.flatnonzero(ended)
        final_obs = zeros(self.env.single_observation_space, len(slots))
        given = info["final_obs"] if self._mode is AutoresetMode.SAME_STEP else obs
        if isinstance(given, np.ndarray) and given.dtype == object:  # an entry for each env
            rows = tree_map(lambda _, *parts: np.stack(parts), final_obs, *given[slots])
        else:
            rows = tree_map(lambda _, leaf: leaf[slots], final_obs, given)
        write_observation(final_obs, ..., rows, self.env.single_observation_space, slots.shape)
        infos = self._infos(info.get("final_info", info), slots)
        ends = terminated[slots], truncated[slots]
        finals = Arrivals(0, slots, final_obs, rewards[slots], *ends, self._never[slots], infos)
        if self._mode is AutoresetMode.DISABLED:
            rewards, infos = rewards.copy(), self._infos(info, self._slots)  # a reset may overwrite the step's arrays
            obs, reset_info = self.env.reset(options={"reset_mask": ended})
            now = self._arrivals(obs, rewards, self._never, self._never, ended, {})._replace(infos=infos)
            for slot, slot_info in zip(slots, self._infos(reset_info, slots) or (), strict=False):
                now.infos[slot] = slot_info  # type: ignore[index]
            return finals, now
        return finals, self._arrivals(obs, rewards, self._never, self._never, ended, info)

    def _arrivals(self, obs: Tree, rewards: Any, terminated: Any, truncated: Any, first: Any, info: Any) -> Arrivals:
        write_observation(self._obs, ..., obs, self.env.single_observation_space, self._slots.shape)
        return Arrivals(
            0, self._slots, self._obs, rewards, terminated, truncated, first, self._infos(info, self._slots)
        )

    def _infos(self, info: Mapping[str, Any], slots: np.ndarray) -> list[dict[str, Any]] | None:
        if not self._keeps_infos:
            return None
        info = _plain(info)
        return [_info_of(info, slot, len(self._slots)) for slot in slots]

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if not hasattr(self.env.unwrapped, method):
            names = (name for name in dir(self.env.unwrapped) if name[0] != "_")
            raise unknown("env method", method, names, hint="To reach the single envs, pass env.native=false.")
        return [getattr(self.env.unwrapped, method)(*args, **kwargs)]

    def state_dict(self) -> dict[str, Any]:
        return {"snapshot": self._snapshots.capture()[0], "resetting": self._resetting}

    def restore(self, state: dict[str, Any]) -> bool:
        complete, self._resetting = state["snapshot"]["complete"], state["resetting"]
        self._snapshots.restore(0, state["snapshot"], arrays=complete)  # a curriculum's level outlasts the episodes
        return complete

    def close(self) -> None:
        self.env.close()


def on_host(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if not str(key).startswith("final_")}
    value = on_host(value)
    return np.asarray(value) if hasattr(value, "__array__") else value


def _info_of(info: Mapping[str, Any], slot: int, count: int) -> dict[str, Any]:
    """One env's part of a vector info, in which `_key` says which envs have `key`. What has no rows is for all."""

    def part(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _info_of(value, slot, count)
        has_rows = value.shape[:1] == (count,) if isinstance(value, np.ndarray) else isinstance(value, list | tuple)
        return value[slot] if has_rows and len(value) == count else value

    return {
        key: part(value)
        for key, value in info.items()
        if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][slot])
    }
