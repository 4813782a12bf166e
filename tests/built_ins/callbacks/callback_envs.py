import gymnasium as gym
import numpy as np


class Blind(gym.Env):
    """Draws from NumPy's global generator, so any stray draw changes the training run."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        return self._obs(), float(np.random.normal()), False, self.t == 4, {}

    def _obs(self):
        return np.random.uniform(-1, 1, 2).astype(np.float32)


class Drawn(Blind):
    def render(self):
        return np.full((16, 16, 3), 50 * self.t, np.uint8)
