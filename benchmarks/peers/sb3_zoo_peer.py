"""SB3 or SBX with the RL Baselines3 Zoo's settings, until a return: `sb3_zoo_peer.py LIBRARY RACE_AS_JSON`."""

import importlib
import json
import math
import sys
import time

import torch
from sb3_peer import make_envs
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization


class Goal(BaseCallback):
    """Ends the run at the first greedy evaluation that meets the goal, or at the deadline."""

    def __init__(self, race: dict, tests: VecEnv) -> None:
        super().__init__()
        self.race, self.tests, self.best, self.evaluations = race, tests, -math.inf, 0

    def _on_step(self) -> bool:
        if self.num_timesteps // self.race["every"] > self.evaluations:
            self.evaluations += 1
            if isinstance(self.tests, VecNormalize):
                sync_envs_normalization(self.training_env, self.tests)
            self.best = max(self.best, float(evaluate_policy(self.model, self.tests, self.race["episodes"])[0]))
        return self.best < self.race["goal"] and time.time() < self.race["deadline"]


def arguments(zoo: dict, library: str) -> dict:
    """The Zoo writes schedules as `lin_RATE`, and the policy's settings as Python."""
    given = {key: value for key, value in zoo.items() if key not in ("n_envs", "n_timesteps", "normalize")}
    for key, value in given.items():
        if str(value).startswith("lin_"):
            given[key] = lambda left, first=float(value[4:]): first * left
    if library == "sbx":
        from flax import linen

        layers = type("nn", (), {"ReLU": linen.relu})
    else:
        layers = torch.nn
    given["policy_kwargs"] = eval(given.get("policy_kwargs", "{}"), {"nn": layers})
    if "n_steps" in given:  # SB3 takes a shorter batch where the rollout is shorter, and SBX must be told
        given["batch_size"] = min(given.get("batch_size", 64), given["n_steps"] * zoo.get("n_envs", 1))
    return given


def main(library: str, text: str) -> None:
    race = json.loads(text)
    zoo, seed = race["zoo"], race["seed"]
    if race["algorithm"] == "ppo" and "256" not in zoo.get("policy_kwargs", ""):
        torch.set_num_threads(1)  # the faster for small networks
    env, tests = (
        make_envs(race["env"], zoo.get("n_envs", 1), seed),
        make_envs(race["env"], race["episodes"], 1000 + seed),
    )
    if zoo.get("normalize"):
        env, tests = VecNormalize(env, gamma=zoo.get("gamma", 0.99)), VecNormalize(tests, training=False)
    algorithm, goal = getattr(importlib.import_module(library), race["algorithm"].upper()), Goal(race, tests)
    model = algorithm(env=env, seed=seed, device="cpu", **arguments(zoo, library))
    model.learn(max(race["steps"], int(zoo["n_timesteps"])), goal)
    print(json.dumps({"reached": goal.best >= race["goal"], "steps": model.num_timesteps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
