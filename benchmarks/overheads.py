"""What rltrain itself costs: an iteration of one step, and an agent's step in small and large games."""

import tempfile
import time

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

import rltrain

OBS, SPACE, ACTIONS = np.zeros(4, np.float32), gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)


class Idle(gym.Env):
    observation_space, action_space = SPACE, ACTIONS

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return OBS, {}

    def step(self, action: int) -> tuple:
        return OBS, 0.0, False, False, {}


class IdleGame:
    metadata = {"name": "idle"}

    def __init__(self, count: int) -> None:
        self.possible_agents = self.agents = list(range(count))
        self.rewards = self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = self.truncations = dict.fromkeys(self.agents, False)
        self.observations, self.infos = dict.fromkeys(self.agents, OBS), {agent: {} for agent in self.agents}

    def observation_space(self, agent: int) -> gym.Space:
        return SPACE

    def action_space(self, agent: int) -> gym.Space:
        return ACTIONS


class Simultaneous(IdleGame, ParallelEnv):
    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.observations, self.infos

    def step(self, actions: dict) -> tuple:
        return self.observations, self.rewards, self.terminations, self.truncations, self.infos


class TurnBased(IdleGame, AECEnv):
    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.agent_selection = 0

    def observe(self, agent: int) -> np.ndarray:
        return OBS

    def step(self, action: int) -> None:
        self.agent_selection = (self.agent_selection + 1) % len(self.agents)


class Stopwatch(rltrain.Callback):
    """Times the second half of the run. With `updates=False`, a batch is drawn but not learned from."""

    def __init__(self, *, updates: bool) -> None:
        self.updates, self.marks = updates, []

    def on_start(self, run: rltrain.Run) -> None:
        if not self.updates:
            run.learners["default"].module.algorithm.update = lambda batch: None

    def on_iteration_end(self, run: rltrain.Run) -> None:
        self.marks.append(time.perf_counter())


def microseconds_per_iteration(overrides: list[str], env: object, *, updates: bool = True) -> float:
    stopwatch, quiet = Stopwatch(updates=updates), ["compile=true", "threads=1", "device=cpu", "eval.episodes=0"]
    with tempfile.TemporaryDirectory() as folder:
        rltrain.train([*overrides, *quiet, "logger=[jsonl]", f"hydra.run.dir={folder}"], env=env, callbacks=[stopwatch])
    return np.diff(stopwatch.marks[len(stopwatch.marks) // 2 :]).mean() * 1e6


def main() -> None:
    for algorithm in ("dqn", "sac"):
        one_step = [
            f"algorithm={algorithm}",
            "runner.fragment_length=1",
            "algorithm.replay_ratio=1",
            "stop.env_steps=10000",
        ]
        cost = microseconds_per_iteration(one_step, Idle, updates=False)
        print(f"{algorithm}, an iteration of one step without the env and the update: {cost:.0f} µs")
    for kind in (Simultaneous, TurnBased):
        for count in (3, 100):
            overrides = ["env=pettingzoo", "runner.num_envs=8", "runner.fragment_length=128", "stop.env_steps=6144"]
            cost = microseconds_per_iteration([*overrides, f"env.kwargs.count={count}"], kind)
            agent_steps = 1024 * (count if kind is Simultaneous else 1)
            print(f"ppo, {kind.__name__}, {count} agents: {cost / agent_steps:.1f} µs an agent step")


if __name__ == "__main__":
    main()
