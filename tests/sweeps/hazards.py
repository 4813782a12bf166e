"""An env whose process can die."""

import os

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Mortal(gym.Env):
    """Each step pays `pay`. Below 0, that is minus the signal that its process gets, at the 25th step of an env."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, pay=1):
        self.pay, self.steps = pay, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.pay < 0 and self.steps == 25:
            os.kill(os.getpid(), -self.pay)
        return np.zeros(1, np.float32), float(self.pay), True, False, {}
