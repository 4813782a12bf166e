"""Envs whose attributes a checkpoint must treat with care, and a curriculum."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import rltrain

TABLE = np.random.default_rng(0).random(10**6)


class Levels(gym.Env):
    """Shows the time and its level, and pays the level for action 1. Episodes take 7 steps."""

    observation_space, action_space = Box(0, 1e6, (2,)), Discrete(2)

    def __init__(self):
        self.level, self.t = 1, 0

    def set_level(self, level):
        self.level = level

    def observe(self):
        return np.float32([self.t, self.level])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.level * (1 + action)), self.t == 7, False, {}


class Client(Levels):
    """Keeps secrets in every way that comes to mind, and insists on the present ones."""

    def __init__(self, token="", url="", options=None):
        super().__init__()
        self.api_key, self.given = os.environ["SERVICE_KEY"], (token, url, options)
        self.session = {"key": self.api_key, "pin": "X1Y2", "calls": 0}
        self.queue = [self.api_key]

    def reset(self, **options):
        self.headers = {"Authorization": f"Bearer {self.api_key}"}
        self.late = os.environ["LATE_KEY"]
        self.access_token = os.environ["LATE_KEY"][::-1]
        self.queue = [self.api_key, self.t]
        return super().reset(**options)

    def step(self, action):
        self.session["calls"] += 1
        key = os.environ["SERVICE_KEY"]
        assert (self.session["key"], self.queue[0], self.headers["Authorization"]) == (key, key, f"Bearer {key}")
        assert (self.late, self.given[0]) in ((os.environ["LATE_KEY"], token) for token in ("", os.environ["TOKEN"]))
        return super().step(action)


class Scratch(Levels):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()

    def reset(self, **options):
        self.log = f"{self.folder}/episode"
        return super().reset(**options)

    def step(self, action):
        Path(self.log).write_text(str(action))
        return super().step(action)

    def close(self):
        shutil.rmtree(self.folder)


class Tabled(Levels):
    def __init__(self):
        super().__init__()
        self.table, self.own_copy = TABLE, TABLE.copy()

    def reset(self, **options):
        self.in_use, self.loaded = self.table, LOADED
        return super().reset(**options)


LOADED = TABLE + 1


class Drawn(Levels):
    """Its constructor draws a level that no seed decides."""

    def __init__(self):
        super().__init__()
        self.level = np.random.default_rng().random()


class Engine(Levels):
    """Neither playing it again nor its attributes could bring it back."""

    def __init__(self):
        super().__init__()
        self.lock, self.engine = threading.Lock(), type("Engine", (), {"noise": 0.0})()

    def step(self, action):
        self.engine.noise += np.random.random()
        return self.observe() + np.float32(self.engine.noise), *super().step(action)[1:]

    def state_dict(self):
        return {"noise": self.engine.noise, "t": self.t}

    def load_state_dict(self, state):
        self.engine.noise, self.t = state["noise"], state["t"]


class Fails(Levels):
    """Once the file `broken` exists, in the way that this says."""

    def step(self, action):
        obs, *rest = super().step(action)
        if Path("broken").exists() and self.t == 3:
            if Path("broken").read_text() == "raise":
                raise ConnectionError("the simulator has gone")
            obs = obs * np.nan
        return obs, *rest


class Curriculum(rltrain.Callback):
    def on_iteration_end(self, run):
        if run.iterations % 5 == 2:
            run.call_envs("set_level", run.iterations)
            run.call_eval_envs("set_level", 2 * run.iterations)


@rltrain.hookimpl
def rltrain_register(register):
    register("callback", "curriculum", Curriculum)
