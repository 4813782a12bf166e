"""Tensor envs with known answers."""

import math
import random

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rltrain


class Ladder(rltrain.TensorEnv):
    """Climbs a rung a step and pays the rung, until the top, which is drawn for each episode."""

    observation_space = Dict(rung=Discrete(9), top=Box(0, 9, (1,)), action_mask=MultiBinary(3))
    action_space, noise_width, max_episode_steps = Discrete(3, start=-1), 1, 4

    def __init__(self):
        self.bonus, self.table = 0.0, {"pay": torch.arange(9.0)}

    def reset(self, noise):
        return {"rung": 0, "top": 1 + (6 * noise).floor()}

    def step(self, state, action, noise):
        legal = self.observe(state)["action_mask"][action + 1]
        state["rung"] += 1
        return state, self.table["pay"][state["rung"]] + self.bonus - 100 * ~legal, state["rung"] == state["top"]

    def observe(self, state):
        return state | {"action_mask": torch.arange(3) != state["rung"] % 3}

    def promote(self, by):
        self.bonus += by
        self.table["pay"] *= 2


class Steady(rltrain.TensorEnv):
    """Pays 1 at every step, and ends after one: by termination or by its time limit."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))
    max_episode_steps = 1

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, noise):
        return torch.ones(1)

    def step(self, state, action, noise):
        return state, 1, self.terminates


class Faulty(Steady):
    def __init__(self, fault):
        self.fault, self.count, self.total = fault, 0, torch.zeros(())

    def step(self, state, action, noise):
        match self.fault:
            case "branch":
                state = state if action > 0 else -state
            case "math":
                state = state * math.cos(action)
            case "numpy":
                state = state * np.cos(action)
            case "list":
                state = torch.tensor([action[0]])
            case "write":
                torch.zeros(1)[0] = action[0]
            case "torch_random":
                state = torch.rand(1)
            case "python_random":
                state = state * random.random()
            case "numpy_random":
                state = state * np.random.rand()
            case "attribute":
                self.count += 1
            case "tensor_attribute":
                self.total += 1
            case "shape":
                state = torch.cat([state, state])
            case "five":
                return state, 1, False, False, {}
            case "nan":
                state = state / 0 * 0
        return state, 1, False
