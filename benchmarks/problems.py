"""Two problems in the raw units of a business, each with the rule that an engineer would write; and other units."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class StockControl(gym.Env):
    """Each day, order units that arrive two days later. Demand follows a cycle, and what is not in stock is not sold.

    Rewards are dollars. With `pallets`, an order is a choice among whole pallets.
    """

    PRICE, COST, HOLDING, GOODWILL = 50.0, 30.0, 2.0, 10.0
    LARGEST_ORDER, PALLET, DAYS = 1500, 100, 120
    observation_space = Dict(stock=Box(0, np.inf, (1,)), due=Box(0, np.inf, (2,)), forecast=Box(0, np.inf, (3,)))

    def __init__(self, pallets=False):
        self.pallets = pallets
        self.action_space = Discrete(self.LARGEST_ORDER // self.PALLET + 1) if pallets else Box(0, self.LARGEST_ORDER)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.phase = 0, self.np_random.uniform(0, 2 * np.pi)
        self.stock, self.due = 400.0, [400.0, 400.0]
        return self.observe(), {}

    def observe(self):
        self.forecast = 400 + 200 * np.sin(self.phase + (self.day + np.arange(3)) * 2 * np.pi / 14)
        return {"stock": np.float32([self.stock]), "due": np.float32(self.due), "forecast": np.float32(self.forecast)}

    def step(self, action):
        order = float(action * self.PALLET if self.pallets else action[0])
        demand = self.np_random.gamma(16, self.forecast[0] / 16)
        available = self.stock + self.due[0]
        sold = min(demand, available)
        self.stock, self.due, self.day = available - sold, [self.due[1], order], self.day + 1
        profit = self.PRICE * sold - self.COST * order - self.HOLDING * self.stock - self.GOODWILL * (demand - sold)
        return self.observe(), profit, False, self.day == self.DAYS, {}

    def rule(self, obs, cover=1.2):
        """Order up to the forecast until the order arrives, with a margin. `cover` is the best of a search."""
        wanted = cover * obs["forecast"].sum() - obs["stock"][0] - obs["due"].sum()
        order = np.clip(wanted, 0, self.LARGEST_ORDER)
        return round(order / self.PALLET) if self.pallets else np.float32([order])


class Scheduling(gym.Env):
    """One machine serves three kinds of job. Each hour it works on one kind, and a change of kind loses that hour.

    It sees the seconds of work that wait, and its present set-up. Rewards are euros: minus the cost of the waiting.
    """

    JOBS_AN_HOUR = np.array([1.0, 0.8, 1.2])
    SECONDS_A_JOB = np.array([600.0, 900.0, 450.0])
    EUROS_AN_HOUR = np.array([120.0, 40.0, 15.0])
    HOURS = 160
    observation_space = Box(0, np.inf, (6,))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.set_up, self.jobs = 0, 0, self.np_random.poisson(2 * self.JOBS_AN_HOUR).astype(float)
        return self.observe(), {}

    def observe(self):
        return np.float32([*(self.jobs * self.SECONDS_A_JOB), *np.eye(3)[self.set_up]])

    def step(self, action):
        if action == self.set_up:
            self.jobs[action] = max(0, self.jobs[action] - 3600 / self.SECONDS_A_JOB[action])
        cost = float(self.jobs @ self.EUROS_AN_HOUR)
        self.jobs += self.np_random.poisson(self.JOBS_AN_HOUR)
        self.hour, self.set_up = self.hour + 1, int(action)
        return self.observe(), -cost, False, self.hour == self.HOURS, {}

    def rule(self, obs, patience=8.0):
        """Serve the kind whose waiting costs most, but favour the present one. `patience` is the best of a search."""
        costs = obs[:3] / self.SECONDS_A_JOB * self.EUROS_AN_HOUR
        return int(np.argmax(costs * np.where(obs[3:] > 0, patience, 1)))


class OtherUnits(gym.Wrapper):
    """Scales each entry of a Box observation by 1e-3 to 3e3 and offsets it, and multiplies rewards by `reward`."""

    def __init__(self, env, reward):
        super().__init__(env)
        size = env.observation_space.shape[0]
        self.scales, self.reward = np.geomspace(1e-3, 3e3, size), reward
        self.offsets = self.scales * np.resize([100, -30, 7], size)
        self.observation_space = Box(-np.inf, np.inf, (size,))

    def original(self, obs):
        return (obs - self.offsets) / self.scales

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return np.float32(obs * self.scales + self.offsets), info

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return np.float32(obs * self.scales + self.offsets), reward * self.reward, *rest


def swing_up(obs):
    """A rule for Pendulum: pump energy in until it is near the top, and then hold it there."""
    cos, sin, speed = obs
    if cos > 0.85:
        return np.float32([np.clip(-10 * np.arctan2(sin, cos) - 2 * speed, -2, 2)])
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return np.float32([np.clip((speed if abs(speed) > 0.01 else 1) * missing_energy, -2, 2)])
