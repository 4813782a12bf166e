"""The env of the `ppo_multi` workload: three independent CartPoles as one game, which lasts until all have ended."""

import gymnasium as gym
from pettingzoo import ParallelEnv


class CartPoles(ParallelEnv):
    metadata = {"name": "cartpoles"}

    def __init__(self, count: int = 3) -> None:
        self.poles = {f"agent_{i}": gym.make("CartPole-v1", disable_env_checker=True) for i in range(count)}
        self.possible_agents = list(self.poles)

    def observation_space(self, agent: str) -> gym.Space:
        return self.poles[agent].observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self.poles[agent].action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.agents = list(self.poles)
        seeds = [None if seed is None else seed + i for i in range(len(self.poles))]
        observations = {a: pole.reset(seed=s)[0] for (a, pole), s in zip(self.poles.items(), seeds, strict=True)}
        return observations, {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple[dict, ...]:
        results: tuple[dict, ...] = ({}, {}, {}, {}, {})
        for agent, action in actions.items():
            for result, value in zip(results, self.poles[agent].step(action), strict=True):
                result[agent] = value
        self.agents = [agent for agent in self.agents if not (results[2][agent] or results[3][agent])]
        return results
