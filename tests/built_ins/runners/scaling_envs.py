"""Envs with known answers, which the tests name by this file's path."""

import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from pettingzoo import ParallelEnv


class Counter(gym.Env):
    """Observes (time, level), pays 1 a step, and ends after `length` steps."""

    observation_space = gym.spaces.Box(-1e6, 1e6, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=5):
        self.length, self.level, self.t, self.fault, self.marker = length, 0, 0, None, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        if self.fault and self.t == 3 and self.first_to_fail():
            self.fail()
        return self.observe(), 1.0, self.t == self.length, False, {}

    def observe(self):
        return np.array([self.t, self.level], np.float32)

    def first_to_fail(self):
        try:
            return not self.marker or not Path(self.marker).mkdir()
        except FileExistsError:
            return False

    def fail(self):
        if self.fault == "raise":
            raise ValueError("boom")
        if self.fault == "hang":
            time.sleep(3600)
        os._exit(7)

    def break_down(self, fault, marker=None):
        """With a marker, only one env does, and once."""
        self.fault, self.marker = fault, marker

    def level_up(self):
        self.level += 1

    def pid(self):
        return os.getpid()

    def start_simulator(self):
        return subprocess.Popen(["sleep", "600"]).pid


class Noisy(Counter):
    """Draws from every global generator, as careless envs do."""

    def observe(self):
        return np.array([self.t, random.random() + np.random.rand() + torch.rand(()).item()], np.float32)


class Gated(Counter):
    """Once the process `pid` is held, its nth episode waits for the file `gates/n`, and says that it does."""

    gates = None

    def hold(self, pid, gates):
        self.gates, self.episodes = gates if pid == os.getpid() else None, 0

    def step(self, action):
        if self.gates and not self.t:
            self.episodes += 1
            Path(self.gates, f"at {self.episodes}").touch()
            while not any(Path(self.gates, name).exists() for name in (str(self.episodes), "all")):
                time.sleep(0.01)
        return super().step(action)


class Duel(ParallelEnv):
    """Three steps, each of which pays the left agent 1 and the right one 2."""

    metadata = {"name": "duel"}
    possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return gym.spaces.Discrete(4)

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.each(0), self.each({})

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 3 else []
        return self.each(self.t), {"left": 1.0, "right": 2.0}, self.each(self.t == 3), self.each(False), self.each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
