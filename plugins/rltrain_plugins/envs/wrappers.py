"""Wrappers for `env.wrappers`."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from rltrain import UserError


class KeepEntries(gym.ObservationWrapper):
    """Shows only the given `entries` of a flat Box observation, in that order. Dropping velocities calls for memory."""

    def __init__(self, env: gym.Env, entries: Sequence[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise UserError(f"KeepEntries needs a Box with one axis, not {space}. Put FlattenObservation before it.")
        self._entries = np.asarray(entries)
        is_list = self._entries.ndim == 1 and self._entries.dtype.kind in "iu"
        if not is_list or not np.isin(self._entries, range(space.shape[0])).all():
            raise UserError(
                f"KeepEntries has entries={entries}. Give a list of integers from 0 to {space.shape[0] - 1}."
            )
        low, high = space.low[self._entries], space.high[self._entries]
        self.observation_space = gym.spaces.Box(low, high, dtype=low.dtype.type)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.asarray(observation)[self._entries]
