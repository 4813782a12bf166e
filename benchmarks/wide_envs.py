"""Cheap envs with Dict, image and goal observations, so that a benchmark measures the trainer."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


def dict_pendulum() -> gym.Env:
    space = Dict({"angle": Box(-1, 1, (2,)), "speed": Box(-8, 8, (1,)), "rising": Discrete(2)})
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1", disable_env_checker=True),
        lambda obs: {"angle": obs[:2], "speed": obs[2:], "rising": int(obs[2] > 0)},
        space,
    )


class Catch(gym.Env):
    """Move the green paddle under the red ball, on a board of 8x8 cells drawn at 64x64."""

    observation_space, action_space = Box(0, 255, (64, 64, 3), np.uint8), Discrete(3)

    def picture(self) -> np.ndarray:
        image = np.zeros((8, 8, 8, 8, 3), np.uint8)
        image[self.height, :, self.ball, :, 0] = image[7, :, self.paddle, :, 1] = 255
        return image.reshape(64, 64, 3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.height, self.ball, self.paddle = 0, int(self.np_random.integers(8)), 4
        return self.picture(), {}

    def step(self, action: int) -> tuple:
        self.height, self.paddle = self.height + 1, min(max(self.paddle + action - 1, 0), 7)
        landed = self.height == 7
        return self.picture(), 100.0 * (landed and self.ball == self.paddle), landed, False, {}


class Reach(gym.Env):
    """A goal env: steer a point to within 0.1 of another."""

    action_space = Box(-1, 1, (2,))
    observation_space = Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), action_space))

    def observe(self) -> dict:
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1).astype(np.float32) - 1

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.place = (self.place + action / 10).clip(-1, 1)
        return self.observe(), float(self.compute_reward(self.place, self.goal, {})), False, False, {}


gym.register("Reach-v0", Reach, max_episode_steps=50)
gym.register("DictPendulum-v0", dict_pendulum, disable_env_checker=True)
gym.register("Catch-v0", Catch)
