"""An env in which an observation tells everything about its step, so that any row can be checked alone."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from rltrain.spaces import MASK

_ACTIONS = {"bounded Box": Box(np.array([0, -1], np.float32), np.array([10, 3], np.float32)), "Discrete": Discrete(3)}
ACTION_KINDS = tuple(_ACTIONS)


def length(tag: np.ndarray | int) -> Any:
    return 3 + tag % 5


def terminates(tag: np.ndarray | int) -> Any:
    """The other episodes are truncated."""
    return tag % 2 == 0


def reward(tag: np.ndarray | int, t: np.ndarray | int) -> Any:
    return tag / 1024 + t


def observation(tag: int, t: int) -> np.ndarray:
    return np.array([tag / 1024, t / 8], np.float32)


def tag_and_time(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.rint(obs[..., 0] * 1024).astype(int), np.rint(obs[..., 1] * 8).astype(int)


class Probe(gym.Env):
    """It observes its episode's random tag and the time. With discrete actions, one is illegal at each step."""

    def __init__(self, actions: str = ACTION_KINDS[0]) -> None:
        self.action_space, self.observation_space = _ACTIONS[actions], Box(0, 1, (2,))
        self.masked = actions == "Discrete"
        if self.masked:
            self.observation_space = Dict({"observation": self.observation_space, MASK: MultiBinary(3)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.tag, self.t = int(self.np_random.integers(1, 1024)), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise AssertionError(f"The action {action!r} is not in {self.action_space}.")
        if self.masked and action == self.t % 3:
            raise AssertionError("An action was taken that obs.action_mask forbids.")
        self.t += 1
        ends, terminal = self.t == length(self.tag), terminates(self.tag)
        return self._observe(), reward(self.tag, self.t - 1), ends and terminal, ends and not terminal, {}

    def _observe(self) -> Any:
        obs = observation(self.tag, self.t)
        return {"observation": obs, MASK: (np.arange(3) != self.t % 3).astype(np.int8)} if self.masked else obs
