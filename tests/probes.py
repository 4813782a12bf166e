"""Envs with known answers, and short ways to build the trainer's parts around them."""

import functools

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rltrain import Callback, PolicyModule, Sampler, SamplerSettings
from rltrain.accelerate import Accelerator
from rltrain.config import compose, typed
from rltrain.protocols import Lineup
from rltrain.support.seeding import derive_seed


class Counter(gym.Env):
    """Observes [episode, step], and pays 1, 2, 3... Lengths and kinds of end follow `script` in a cycle."""

    def __init__(self, script=((2, "terminated"),)):
        self.observation_space, self.action_space = Box(0, 1e6, (2,)), Discrete(3)
        self.script, self.episode, self.t = script, -1, 0
        self.array = np.zeros(2, np.float32)  # reused on purpose

    def observe(self):
        self.array[:] = self.episode, self.t
        return self.array

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {"t": 0}

    def step(self, action):
        self.t += 1
        length, kind = self.script[self.episode % len(self.script)]
        over = self.t == length
        return (
            self.observe(),
            float(self.t),
            over and kind == "terminated",
            over and kind != "terminated",
            {"t": self.t},
        )


class Noise(gym.Env):
    """Random observations of any space. It insists that every action is in its action space."""

    def __init__(self, observation_space, action_space, end_chance=0.15):
        self.observation_space, self.action_space = observation_space, action_space
        self.end_chance, self.received = end_chance, []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"speed": self.np_random.normal()}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(action)
        terminated, truncated = self.np_random.random(2) < self.end_chance / 2
        return self.observe(), self.np_random.normal(), terminated, truncated, {"speed": self.np_random.normal()}


class Steady(gym.Env):
    """Pays 1 at each step and ends after one. With discount 0.5 it is worth 1 if it terminates, and 2 if it is cut."""

    def __init__(self, end="terminated", continuous=False):
        self.observation_space, self.end = Box(0, 1, (1,)), end
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, self.end == "terminated", self.end == "truncated", {}


class Match(gym.Env):
    """Shows 0 or 1, and pays for answering with it: as a choice, or as the action 2 or 8 in [0, 10]."""

    def __init__(self, continuous=False):
        self.observation_space, self.continuous = Discrete(2), continuous
        self.action_space = Box(0, 10, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        reward = -abs(action[0] - (2, 8)[self.cue]) if self.continuous else action == self.cue
        return self.cue, float(reward), True, False, {}


class Keep(Callback):
    """Keeps the run, so that a test can look inside it afterwards."""

    dispensable = True

    def on_start(self, run):
        self.run = run

    @property
    def module(self):
        (learner,) = self.run.learners.values()
        return learner.module


@functools.cache
def _composed(overrides):
    return typed.to_dict(typed.from_composed(compose.compose(overrides)))


def config_of(*overrides):
    return typed.from_dict(_composed(overrides))


def module_for(env, *overrides, accelerator=None):
    """In the env's units unless the overrides say otherwise, so that a test can work its numbers out by hand."""
    config = config_of("normalize=false", *overrides)
    source = config.env.build(env)
    return PolicyModule("default", config, source.agents()[None], accelerator or Accelerator(compile=False)), source


def sampler_for(module, source, seed=0, **settings):
    sampler = Sampler(
        source, {"default": module}, Lineup([{None: "default"}]), SamplerSettings(**settings), module.accelerator
    )
    sampler.reset(derive_seed(seed))
    return sampler


def constant_outputs(head, values):
    """Make a head give `values` whatever it sees."""
    with torch.no_grad():
        head.output.weight.zero_()
        head.output.bias.copy_(torch.tensor(values).view_as(head.output.bias))
