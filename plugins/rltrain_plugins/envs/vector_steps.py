"""Checks what a user's vector env returns, and completes it: masks, critics' entries and final observations."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor

from rltrain import UserError
from rltrain.spaces import CENTRAL, MASK, Spaces, flat_mask, space_tree, space_with_entry, with_entry
from rltrain.trees import Tree, assign, leaves, tree_map
from rltrain_plugins.envs.adapters import MASK_METHOD, privileged_space
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.native import on_host
from rltrain_plugins.envs.simulators import attribute, members_have

_CRITICS_GROUPS = {"policy": "critic", "state": "privileged_state"}  # Isaac Lab's and MuJoCo Playground's
_STEP = ("rewards", "terminated", "truncated")


class Completed(VectorWrapper):
    """`reset` and `step` speak NumPy. `own_step` stays with the env's arrays, and never waits for their device.

    If envs reset in the same step, `info["final_obs"]` is always there, as a whole batch.
    """

    def __init__(self, env: VectorEnv, config: GymnasiumConfig, name: str) -> None:
        super().__init__(env)
        self.name, self._mode = name, env.metadata["autoreset_mode"]
        space: Any = env.single_observation_space
        self._own_space, self._tree = space, space_tree(space, "observation")
        self._device: torch.device | None = None
        obs, info = env.reset(seed=0)
        if not isinstance(info, Mapping):
            raise UserError(f"A wrapper of {name} gives its info as a {type(info).__name__}. Leave it as one dict.")
        self._observations(obs)
        devices = [leaf.device for leaf in leaves(tree_map(lambda _, x: x, self._tree, obs)) if torch.is_tensor(leaf)]
        self._device = devices[0] if devices else None
        self.example = self._observations(obs)

        groups = list(space) if isinstance(space, Dict) else []
        usual = [critic for actor, critic in _CRITICS_GROUPS.items() if actor in groups and critic in groups]
        self._hidden = list(dict.fromkeys([*config.privileged, *usual]))
        space = privileged_space(space, self._hidden) if self._hidden else space
        if usual and len(shown := [key for key in groups if key not in (*self._hidden, MASK)]) > 1:
            logging.getLogger("rltrain").warning(
                "The actor sees the groups %s of %s. env.privileged lists those that only critics may see.", shown, name
            )

        self._asks_members = members_have(env, MASK_METHOD)
        self._in_info = config.info_mask and MASK in info
        by_method = config.method_mask and (self._asks_members or callable(attribute(env, MASK_METHOD)))
        self._masked = (self._in_info or by_method) and MASK not in groups
        self._before: Tree = None
        """The observations and the mask that the next actions answer."""
        if self._masked:
            space = space_with_entry(space, MASK, MultiBinary(self._mask(info, None).shape[1]))
        self.single_observation_space = space
        self.spaces = Spaces(space, env.single_action_space, mask_from_info=self._masked)
        self._lost: Any = False
        """Which envs have met a time limit without a final observation. None once that has been said."""

    @property
    def device(self) -> torch.device | None:
        """Of its tensors, or None if it has NumPy's arrays."""
        return self._device

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        obs, info = self.env.reset(seed=seed, options=options and tree_map(self._own, options))
        mask = self._mask(info, ~options["reset_mask"] if options else None) if self._masked else None
        return tree_map(on_host, self._arrive(self._observations(obs), mask)), info

    def step(self, actions: Tree) -> tuple[Any, Any, Any, Any, Any]:
        if self._device is None:
            result = self.own_step(actions)
        else:
            *arrays, info = self.own_step(tree_map(self._own, actions))
            if "final_obs" in info:
                info["final_obs"] = tree_map(on_host, info["final_obs"])
            result = (*tree_map(on_host, tuple(arrays)), info)
        self.report_lost()
        return result

    def own_step(self, actions: Tree) -> tuple[Any, Any, Any, Any, Any]:
        obs, *vectors, info = self.env.step(actions)
        rewards, terminated, truncated = map(self._vector, _STEP, vectors, strict=True)
        terminated = terminated != 0
        truncated = (truncated != 0) & ~terminated
        obs, mask = self._observations(obs), self._mask(info, terminated) if self._masked else None
        given = info.get("final_obs", info.get("final_observation"))
        if self._mode is AutoresetMode.SAME_STEP:
            info = {**info, "final_obs": self._final(given, info, truncated)}
        elif given is not None:
            raise UserError(
                f"{self.name} gave a final observation in its info, so it resets in the same step, and not as "
                f"{self._mode.name} says. Pass env.autoreset=same_step."
            )
        return self._arrive(obs, mask), rewards, terminated, truncated, info

    def _final(self, given: Any, info: Mapping[str, Any], truncated: Any) -> Tree:
        """Where it is lost, the observation before it stands in. The one after the reset is another episode's."""
        obs, mask = self._before
        if given is None:
            if self._lost is not None:
                self._lost = truncated | self._lost
            return self._composed(obs, mask)
        if isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype == object):
            for row, value in ((row, value) for row, value in enumerate(given) if value is not None):
                assign(obs, row, self._observations(value, ()))
        else:
            obs = self._observations(given)
        if self._masked:
            last = info.get("final_info", {})
            mask = self._flat(last[MASK]) if self._in_info and MASK in last else mask * 0 + 1
        return self._composed(obs, mask)

    def report_lost(self) -> None:
        if self._lost is not None and self._lost is not False and self._lost.any():
            self._lost = None
            logging.getLogger("rltrain").warning(
                "%s gives no info['final_obs'], so a time limit is bootstrapped from the observation before it.",
                self.name,
            )

    def _arrive(self, obs: Tree, mask: Any) -> Tree:
        keeps = self._mode is AutoresetMode.SAME_STEP  # a copy, since the env may overwrite its arrays
        self._before = tree_map(np.copy if self._device is None else torch.clone, obs) if keeps else None, mask
        return self._composed(obs, mask)

    def _composed(self, obs: Tree, mask: Any) -> Tree:
        if self._hidden:
            shown = {key: part for key, part in obs.items() if key not in self._hidden}
            obs = shown | {CENTRAL: {key: obs[key] for key in self._hidden}}
        return obs if mask is None else with_entry(obs, MASK, mask)

    def _own(self, values: Any) -> Any:
        """As the kind of array that the env's observations are."""
        if self._device is None:
            return np.asarray(on_host(values))
        return torch.as_tensor(values, device=self._device).detach()

    def _observations(self, obs: Any, batch: tuple[int, ...] | None = None) -> Tree:
        rows = (self.num_envs,) if batch is None else batch

        def checked(space: Any, values: Any) -> Any:
            if (values := self._own(values)).shape != rows + space.shape:
                raise ValueError(f"it has the shape {tuple(values.shape)} in place of {rows + space.shape}")
            return values

        try:
            return tree_map(checked, self._tree, obs)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"An observation of {self.name} does not fit its single_observation_space, {self._own_space}: "
                f"{error!s}. Return a row for each of its {self.num_envs} envs."
            ) from None

    def _vector(self, name: str, values: Any) -> Any:
        if (shape := tuple(np.shape(values))) != (self.num_envs,):
            raise UserError(
                f"{self.name}.step returned {name} of the shape {shape}. Return one for each env: ({self.num_envs},)."
            )
        return self._own(values)

    def _mask(self, info: Mapping[str, Any], excused: Any) -> Any:
        """Envs that are `excused` from giving one keep their last."""
        if not self._in_info:
            loop: Any = self.unwrapped
            if self._asks_members:
                return self._flat(np.stack([flat_mask(mask) for mask in loop.call(MASK_METHOD)]))
            return self._flat(attribute(self.env, MASK_METHOD)())
        if MASK in info and f"_{MASK}" not in info:
            return self._flat(info[MASK])
        given = on_host(info.get(f"_{MASK}", np.zeros(self.num_envs, bool)))
        if not (given | (False if excused is None else on_host(excused))).all():
            raise UserError(f"{self.name} gave info['{MASK}'] at first, and now it is missing. Give it at every step.")
        mask = self._flat(info[MASK]) if MASK in info else self._before[1]
        if not given.all():
            mask[~given] = self._before[1][~given]
        return mask

    def _flat(self, mask: Any) -> Any:
        if isinstance(mask, np.ndarray) and mask.dtype == object:  # Gymnasium's batch of tuples
            some = next(row for row in mask if row is not None)
            mask = np.stack([flat_mask(some if row is None else row) for row in mask])
        parts = [self._own(part) for part in leaves(mask)]
        if any(part.ndim < 2 or len(part) != self.num_envs for part in parts):
            shapes = ", ".join(str(tuple(part.shape)) for part in parts)
            raise UserError(f"{self.name} gave an action mask of the shape {shapes}. Give a row for each env.")
        parts = [part.reshape(self.num_envs, -1) != 0 for part in parts]
        return torch.cat(parts, 1).to(torch.int8) if isinstance(parts[0], Tensor) else np.hstack(parts).astype(np.int8)

    def state_dict(self) -> dict[str, Any]:
        return {"before": tree_map(lambda leaf: leaf if leaf is None else on_host(leaf).copy(), self._before)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before = tree_map(lambda leaf: leaf if leaf is None else self._own(leaf.copy()), state["before"])
