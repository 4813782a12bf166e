"""The task with which Andrychowicz et al. 2017 introduce hindsight. Random play almost never meets its goal."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary

from rltrain.spaces import ACHIEVED, DESIRED


class BitFlip(gym.Env):
    """An action flips one bit. Each step costs 1 until all match the goal's, and there are as many steps as bits."""

    def __init__(self, bits: int = 15) -> None:
        self._max_episode_steps = bits
        self.action_space = Discrete(bits)
        self.observation_space = Dict({ACHIEVED: MultiBinary(bits), DESIRED: MultiBinary(bits)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self._max_episode_steps), dtype=np.int8)
        self.t = 0
        return {ACHIEVED: self.bits.copy(), DESIRED: self.goal}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.bits[action] ^= 1
        self.t += 1
        done = bool(self.compute_terminated(self.bits, self.goal, {}))
        obs = {ACHIEVED: self.bits.copy(), DESIRED: self.goal}
        return obs, done - 1.0, done, self.t == self._max_episode_steps, {"success": done}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0
