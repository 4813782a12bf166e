"""Envs with known answers, and with one fault each."""

import time

import gymnasium as gym
import numpy as np


class Sound(gym.Env):
    """Five steps that pay 1, 2, 3, 4 and 5."""

    observation_space, action_space = gym.spaces.Box(-1, 9, (2,)), gym.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        if self.fault == "raises" and self.t == 3:
            raise KeyError("door")
        if self.fault == "prints":
            print("step")
        time.sleep({"slow": 0.02, "hangs": 60}.get(self.fault, 0))
        reward = {"undefined": np.nan, "unpaid": 0.0, "large": 1e4 * self.t}.get(self.fault, float(self.t))
        terminated = self.fault == "clock" and self.t == 12
        return self.observe(), reward, terminated, self.t == 5 and self.fault not in ("endless", "clock"), {}

    def observe(self):
        source = {"unseeded": np.random.default_rng, "global": lambda: np.random}.get(
            self.fault, lambda: self.np_random
        )
        values = np.array([min(self.t, 9) + 20 * (self.fault == "bounds"), source().random()], np.float32)
        return values[:1] if self.fault == "shape" else values * (self.fault != "blind")


class OffByOne(Sound):
    observation_space = gym.spaces.Discrete(4)

    def observe(self):
        return self.t


class Forgetful(Sound):
    """Its state outlasts episodes, where no snapshot finds it."""

    def __init__(self):
        super().__init__()
        self.counter = (count for count in range(10**9))

    def observe(self):
        return np.array([self.t, next(self.counter) % 997 / 997], np.float32)
