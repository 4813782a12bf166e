"""A local plugin file, and envs with known answers."""

import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rltrain


class Pays(gym.Env):
    """Episodes of three steps, whose return is `pay` plus a uniform share of `spread`. Frame t has brightness 80 t."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, pay=1.0, spread=0.0, render_mode=None):
        if pay == 13:
            raise ZeroDivisionError("unlucky")
        self.pay, self.spread, self.render_mode = pay, spread, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = self.pay + self.spread * self.np_random.random() if self.t == 3 else 0.0
        return np.zeros(1, np.float32), reward, self.t == 3, False, {}

    def render(self):
        return np.full((21, 33, 3), 80 * self.t, np.uint8) if self.render_mode and self.pay else None


class Picture(Pays):
    observation_space, action_space = Box(0, 1, (1, 6, 6)), Box(-1, 1, (1,))

    def reset(self, **options):
        super().reset(**options)
        return self.np_random.random((1, 6, 6), np.float32), {}

    def step(self, action):
        return self.np_random.random((1, 6, 6), np.float32), *super().step(action)[1:]


SPACES = {
    "box": (Box(-20, 20, (1,)), Box(0, 10, (1,))),
    "bounded": (Box(-5, 5, (2, 2), np.float64), Box(np.float32([0, -1]), np.float32([10, 3]))),
    "masked": (Dict(observation=MultiDiscrete([3, 4]), action_mask=MultiBinary(4)), Discrete(4, start=-1)),
    "image": (Box(0, 255, (12, 12, 3), np.uint8), Discrete(3)),
    "flags": (Box(0, 1, (3,), bool), MultiDiscrete([2, 3], dtype=np.int8)),
    "nested": (
        Dict(
            a=Tuple([Discrete(3, start=2), MultiBinary([2, 2])]),
            b=Box(-1, 1, (2,), np.float64),
            c=Box(0, 255, (2,), np.uint8),
            e=Box(-9, 9, (1,), np.int16),
        ),
        Tuple(
            [
                Discrete(3),
                Dict(
                    bits=MultiBinary([2, 2]),
                    choices=MultiDiscrete([[2], [3]]),
                    force=Box(-1, 4, (2,), np.float64),
                    gear=Box(0, 5, (1,), np.int32),
                ),
            ]
        ),
    ),
}


class Noise(gym.Env):
    """Random observations and rewards, in the spaces named."""

    def __init__(self, kind="box"):
        self.observation_space, self.action_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observe(), {"speed": self.np_random.normal()}

    def step(self, action):
        rng = self.np_random
        return self.observe(), rng.normal(), rng.random() < 0.15, False, {"speed": rng.normal()}

    def observe(self):
        obs = self.observation_space.sample()
        if isinstance(obs, dict) and "action_mask" in obs:
            obs["action_mask"][self.np_random.integers(4)] = 1
        return obs


class TimesSpeed(rltrain.Connector):
    views = {"obs": rltrain.View("obs"), "speed": rltrain.View("infos.speed")}

    def forward(self, obs, speed):
        return obs * speed.view(-1, *[1] * (obs.ndim - 1))


class Branches(rltrain.Connector):
    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


@dataclass
class SignalConfig:
    name_of_signal: str = "SIGINT"
    seed: int = 0
    to: str = "self"
    later: str = ""


class SignalOnce(rltrain.Callback):
    """Signals after the second iteration of the run with that seed, and then waits to be stopped."""

    def on_start(self, run):
        run.log("threads", torch.get_num_threads())
        run.log("started_at", run.env_steps)
        self.sent = False

    def on_iteration_end(self, run):
        if run.config.seed == self.config.seed and run.iterations == 2:
            with (Path(run.directory) / "signals").open("a") as file:
                file.write("x")
            if (Path(run.directory) / "signals").read_text() == "x":
                while self.config.to == "group" and not (run.directory.parent / "1/config.yaml").exists():
                    time.sleep(0.05)  # a worker that is still starting would die of the signal
                target = {"self": os.getpid(), "parent": os.getppid(), "group": 0}[self.config.to]
                os.kill(target, getattr(signal, self.config.name_of_signal))
                self.sent = True
                if self.config.later:  # after the run has been saved
                    threading.Timer(1.5, os.kill, [target, getattr(signal, self.config.later)]).start()
        if self.sent and not run.stop_reason:
            time.sleep(0.3)


@rltrain.hookimpl
def rltrain_register(register):
    register("connector", "times_speed", TimesSpeed)
    register("connector", "branches", Branches)
    register("callback", "signal_once", SignalOnce, SignalConfig)
