"""A user's vector env behind the batched interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import Tensor

from rltrain import UserError
from rltrain.protocols import Transition
from rltrain.spaces import space_tree, zeros
from rltrain.trees import Tree, leaves, tree_map
from rltrain_plugins.envs import factories
from rltrain_plugins.envs.attributes import is_complete
from rltrain_plugins.envs.native import NativeEnv, on_host
from rltrain_plugins.envs.simulators import members_have
from rltrain_plugins.envs.snapshot import Snapshots
from rltrain_plugins.envs.vector_steps import Completed


class SimulatedEnv(NativeEnv):
    env: Completed

    def __init__(self, env: Completed, release: Callable[[], None], *, infos: bool) -> None:
        super().__init__(env, infos=infos)
        self._release, loop = release, env.unwrapped
        self._members = Snapshots(loop.envs if isinstance(loop, SyncVectorEnv) else [])

    def call(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if method == "render":  # a picture for each env, or one of them all
            frames: Any = on_host(self.env.render())
            return list(map(on_host, frames)) if isinstance(frames, tuple | list) or np.ndim(frames) == 4 else [frames]
        loop: Any = self.env.unwrapped
        if members_have(self.env, method):
            return list(loop.call(method, *args, **kwargs))
        on_a_layer = any(hasattr(layer, method) for layer in factories.layers(self.env))
        return factories.call_all([self.env if on_a_layer else loop], method, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        state, members = super().state_dict(), self._members.capture()
        if members:  # the loop's own snapshot cannot see into its list of envs
            *wrappers, loop = state["snapshot"]["layers"]
            rest = {name: value for name, value in loop.items() if name not in ("envs", "env_fns")}
            whole = all(map(is_complete, [*wrappers, rest])) and all(member["complete"] for member in members)
            state["snapshot"]["complete"] = whole
        return state | {"members": members}

    def restore(self, state: dict[str, Any]) -> bool:
        for index, member in enumerate(state["members"]):
            self._members.restore(index, member, arrays=state["snapshot"]["complete"])
        return super().restore(state)

    def close(self) -> None:
        self._release()


class SimulatedBatch(SimulatedEnv):
    """Its tensors stay on their device."""

    pure = False

    @staticmethod
    def suits(env: Completed, device: str) -> bool:
        """Only the host can see whether a value survives a cast that may lose it."""
        if env.metadata["autoreset_mode"] is not AutoresetMode.SAME_STEP or env.device is None:
            return False
        safe = tree_map(_casts_safely, env.example, _dtypes(env.env.single_observation_space))
        return all(leaves(safe)) and env.device == torch.empty(0, device=device).device

    def __init__(self, env: Completed, release: Callable[[], None], *, infos: bool) -> None:
        super().__init__(env, release, infos=infos)
        self._dtypes, self._actions = _dtypes(env.single_observation_space), _dtypes(env.single_action_space)
        self._action_spaces = space_tree(env.single_action_space)

    def draw(self, ticks: int) -> np.ndarray:
        self.env.report_lost()  # it waits for the device, and so is for between fragments
        return np.zeros((ticks, self.env.num_envs, 0), np.float32)

    def advance(self, actions: Tree, noise: Tensor) -> Transition:
        actions = tree_map(
            lambda dtype, space, part: part.to(dtype).reshape(-1, *space.shape),
            *(self._actions, self._action_spaces, actions),
        )
        obs, rewards, terminated, truncated, info = self.env.own_step(actions)
        obs, final_obs = (tree_map(self._cast, self._dtypes, tree) for tree in (obs, info["final_obs"]))
        return Transition(obs, rewards.float(), terminated, truncated, final_obs)

    def _cast(self, dtype: torch.dtype, values: Tensor) -> Tensor:
        if not _casts_safely(values, dtype):
            raise UserError(
                f"{self.env.name}.step returned {values.dtype} for a space of {dtype}, and reset did not. "
                "Return the space's dtype."
            )
        return values.to(dtype)


def _dtypes(space: Any) -> Tree:
    return tree_map(lambda leaf: torch.from_numpy(leaf).dtype, zeros(space, 0))


def _casts_safely(values: Tensor, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or values.dtype == dtype or torch.promote_types(values.dtype, dtype) == dtype
