"""Parts that no hook registers."""

import enum
from dataclasses import dataclass
from pathlib import Path

import torch

import rltrain
from rltrain_plugins.algorithms.ppo import PPO
from rltrain_plugins.models.feedforward import MLP


class Pace(enum.Enum):
    slow = 1
    fast = 2


@dataclass
class ScaledConfig:
    by: float = 2.0
    window: tuple[int, int] = (1, 2)
    table: Path = Path("none")
    pace: Pace = Pace.slow


class Scaled(rltrain.Connector):
    def forward(self, obs):
        return obs * self.config.by


class Huber(PPO):
    def value_loss(self, values, old_values, returns):
        return torch.nn.functional.huber_loss(values, returns, reduction="none")


class Wide(MLP):
    pass


class Tally(rltrain.Callback):
    def on_iteration_end(self, run):
        run.log("tallied", 7)


class Lines(rltrain.Logger):
    def __init__(self, config, run):
        self.path = run.directory / "lines.txt"

    def log(self, metrics):
        self.path.write_text(str(metrics["env_steps"]))


@rltrain.hookimpl
def rltrain_register(register):
    register("algorithm", "huber", Huber, "rltrain_plugins.algorithms.ppo:PPOConfig")
