"""Envs that the manual names as the reader's own, without showing them."""

import gymnasium as gym
import numpy as np


class Furnace(gym.Env):
    """It never ends."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return action, -abs(float(action[0])), False, False, {}


def make_game():
    from pettingzoo.classic.tictactoe import tictactoe

    return tictactoe.env()
