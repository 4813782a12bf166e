"""An env's own vector implementation behind the batched interface, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rltrain.errors import unknown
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
            self.env_steps += len(first) - int(np.count_nonzero(first))
            return (self._arrivals(obs, rewards, terminated, truncated, first, info),)
        self.env_steps += len(ended)
        if not ended.any():
            return (self._arrivals(obs, rewards, ended, ended, ended, info),)
        slots = np.flatnonzero(ended)
        final_obs = zeros(self.env.single_observation_space, len(slots))
        for row, slot in enumerate(slots):
            if self._mode is AutoresetMode.SAME_STEP:
                value = info["final_obs"][slot]
            else:
                value = tree_map(lambda leaf, slot=slot: leaf[slot], obs)
            write_observation(final_obs, row, value, self.env.single_observation_space)
        infos = self._infos(info.get("final_info", info), slots)
        finals = Arrivals(0, slots, final_obs, rewards[slots], terminated[slots], truncated[slots], ended[slots], infos)
        if self._mode is AutoresetMode.DISABLED:
            obs, reset_info = self.env.reset(options={"reset_mask": ended})
            now = self._arrivals(obs, rewards, self._never, self._never, ended, info)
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
        return [_info_of(info, slot) for slot in slots] if self._keeps_infos else None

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


def _info_of(info: Mapping[str, Any], slot: int) -> dict[str, Any]:
    """One env's part of a vector info, in which `_key` says which envs have `key`."""
    return {
        key: _info_of(value, slot) if isinstance(value, Mapping) else value[slot]
        for key, value in info.items()
        if not key.startswith(("_", "final_")) and (f"_{key}" not in info or info[f"_{key}"][slot])
    }
