"""Wrappers that put what an env offers in the one place where the rest of rltrain looks for it: the observation."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary, Space, Text

from rltrain import UserError
from rltrain.errors import unknown
from rltrain.spaces import CENTRAL, MASK, flat_mask, space_with_entry, with_mask
from rltrain_plugins.envs.factories import call_all

MASK_METHOD = "action_masks"


class MaskInObservation(gym.Wrapper):
    """From the info, or from the method that SB3's users write."""

    def __init__(self, env: gym.Env, example: Any, *, from_method: bool) -> None:
        super().__init__(env)
        mask = MultiBinary(len(flat_mask(example)))
        self.observation_space = space_with_entry(env.observation_space, MASK, mask)
        self._all_legal, self._from_method = {MASK: np.ones(mask.shape, np.int8)}, from_method

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return with_mask(obs, self._source(info)), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        source = self._all_legal if terminated and MASK not in info else self._source(info)
        return with_mask(obs, source), reward, terminated, truncated, info

    def _source(self, info: dict[str, Any]) -> dict[str, Any]:
        return {MASK: call_all([self.env], MASK_METHOD)[0]} if self._from_method else info


def text_entries(space: Space) -> list[str]:
    """Those of a Dict that hold words, such as MiniGrid's mission, if it has others too."""
    entries = space.spaces if isinstance(space, Dict) else {}
    texts = [
        key for key, item in entries.items() if isinstance(item, Text) or np.dtype(item.dtype or float).kind == "U"
    ]
    return texts if len(texts) < len(entries) else []


def without_text(env: gym.Env) -> gym.Env:
    """Entries that a space does not list are never read."""
    space: Any = env.observation_space
    wrapper: gym.Wrapper = gym.Wrapper(env)
    wrapper.observation_space = Dict([(key, item) for key, item in space.items() if key not in text_entries(space)])
    return wrapper


class Privileged(gym.ObservationWrapper):
    """Moves keys of a Dict to the entry that only critics see."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self._keys, self.observation_space = keys, privileged_space(env.observation_space, keys)

    def observation(self, obs: Any) -> dict[str, Any]:
        return {**obs, CENTRAL: {key: obs[key] for key in self._keys}}


def privileged_space(space: Space, keys: Sequence[str]) -> Space:
    if not isinstance(space, Dict):
        raise UserError(f"env.privileged lists keys of a Dict observation, and this env's is {space}. Make it a Dict.")
    known = [key for key in space if key != MASK]
    for key in (key for key in keys if key not in known):
        raise unknown("key in env.privileged:", key, known)
    if set(known) <= set(keys):
        raise UserError("env.privileged leaves the actor nothing to see. List fewer keys.")
    shown = Dict([(key, part) for key, part in space.items() if key not in keys])
    return space_with_entry(shown, CENTRAL, Dict([(key, space[key]) for key in keys]))
