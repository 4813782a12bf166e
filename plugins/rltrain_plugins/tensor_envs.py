"""Envs as tensor functions, to train on and to copy from: `env.id=rltrain_plugins.tensor_envs:CartPole`."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from rltrain import TensorEnv


class CartPole(TensorEnv):
    """The dynamics of Gymnasium's CartPole-v1; Barto et al. 1983. The state is what is observed."""

    GRAVITY, MASS, POLE_MASS, HALF_POLE, FORCE, SECONDS = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    TRACK, LEAN = 2.4, math.radians(12)
    noise_width, max_episode_steps = 4, 500

    def __init__(self) -> None:
        bounds = np.array([2 * self.TRACK, np.inf, 2 * self.LEAN, np.inf], np.float32)
        self.observation_space, self.action_space = Box(-bounds, bounds), Discrete(2)

    def reset(self, noise: Tensor) -> Tensor:
        return 0.1 * noise - 0.05

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, float, Tensor]:
        _, speed, angle, spin = state
        sin, cos, moment = angle.sin(), angle.cos(), self.POLE_MASS * self.HALF_POLE / self.MASS
        push = self.FORCE * (2 * action - 1) / self.MASS + moment * spin**2 * sin
        turn = (self.GRAVITY * sin - cos * push) / (4 / 3 * self.HALF_POLE - moment * cos**2)
        state = state + self.SECONDS * torch.stack([speed, push - moment * turn * cos, spin, turn])
        return state, 1.0, (state[0].abs() > self.TRACK) | (state[2].abs() > self.LEAN)

    def render(self, state: Tensor) -> np.ndarray:
        return _drawn_by("CartPole-v1", state)


class Pendulum(TensorEnv):
    """The dynamics of Gymnasium's Pendulum-v1. The state is the angle from upright, and its rate."""

    TOP_SPEED, TOP_TORQUE, SECONDS = 8.0, 2.0, 0.05
    noise_width, max_episode_steps = 2, 200

    def __init__(self, g: float = 10.0) -> None:
        bounds = np.array([1, 1, self.TOP_SPEED], np.float32)
        self.observation_space, self.action_space = Box(-bounds, bounds), Box(-self.TOP_TORQUE, self.TOP_TORQUE, (1,))
        self.gravity = g

    def reset(self, noise: Tensor) -> Tensor:
        return (2 * noise - 1) * torch.tensor([math.pi, 1.0])

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, bool]:
        (angle, spin), torque = state, action[0].clamp(-self.TOP_TORQUE, self.TOP_TORQUE)
        cost = ((angle + math.pi) % math.tau - math.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + self.SECONDS * (1.5 * self.gravity * angle.sin() + 3 * torque)).clamp(
            -self.TOP_SPEED, self.TOP_SPEED
        )
        return torch.stack([angle + self.SECONDS * spin, spin]), -cost, False

    def observe(self, state: Tensor) -> Tensor:
        return torch.stack([state[0].cos(), state[0].sin(), state[1]])

    def render(self, state: Tensor) -> np.ndarray:
        return _drawn_by("Pendulum-v1", state)


class StockControl(TensorEnv):
    """Each day, order units that arrive two days later. Demand follows a cycle, and what is not in stock is not sold.

    Rewards are dollars. Demand has a gamma distribution around its forecast, which a sum of exponentials gives.
    """

    LARGEST_ORDER, CYCLE_DAYS = 1500, 14
    noise_width, max_episode_steps = 16, 120
    observation_space = Dict(stock=Box(0, np.inf, (1,)), due=Box(0, np.inf, (2,)), forecast=Box(0, np.inf, (3,)))
    action_space = Box(0, LARGEST_ORDER)

    def __init__(self, price: float = 50, cost: float = 30, holding: float = 2, goodwill: float = 10) -> None:
        self.price, self.cost, self.holding, self.goodwill = price, cost, holding, goodwill

    def reset(self, noise: Tensor) -> dict[str, Tensor]:
        return {"phase": math.tau * noise[0], "stock": torch.tensor(400.0), "due": torch.full((2,), 400.0)}

    def step(self, state: dict[str, Tensor], action: Tensor, noise: Tensor) -> tuple[dict[str, Tensor], Tensor, bool]:
        order, demand = action[0], -self.forecast(state)[0] * torch.log1p(-noise).mean()
        available = state["stock"] + state["due"][0]
        sold = torch.minimum(demand, available)
        left, due = available - sold, torch.stack([state["due"][1], order])
        profit = self.price * sold - self.cost * order - self.holding * left - self.goodwill * (demand - sold)
        return {"phase": state["phase"] + math.tau / self.CYCLE_DAYS, "stock": left, "due": due}, profit, False

    def observe(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"stock": state["stock"], "due": state["due"], "forecast": self.forecast(state)}

    def forecast(self, state: dict[str, Tensor]) -> Tensor:
        return 400 + 200 * torch.sin(state["phase"] + torch.arange(3) * math.tau / self.CYCLE_DAYS)


def _drawn_by(name: str, state: Tensor) -> np.ndarray:
    twin: Any = gym.make(name, render_mode="rgb_array").unwrapped
    twin.state, twin.last_u = state.tolist(), None
    return twin.render()
