"""Level-based foraging (`pip install lbforaging`) as a PettingZoo game that pays each agent the team's reward."""

import gymnasium as gym
from pettingzoo import ParallelEnv


class Foraging(ParallelEnv):
    def __init__(self, task: str = "Foraging-2s-8x8-2p-2f-coop-v3") -> None:
        self.game = gym.make(f"lbforaging:{task}", disable_env_checker=True).unwrapped
        self.possible_agents = [f"player_{i}" for i in range(len(self.game.players))]

    def observation_space(self, agent):
        return self.game.observation_space[0]

    def action_space(self, agent):
        return self.game.action_space[0]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        obs, info = self.game.reset(seed=seed)
        return dict(zip(self.agents, obs, strict=True)), dict.fromkeys(self.agents, info)

    def step(self, actions):
        everyone = self.agents
        obs, rewards, over, _, _ = self.game.step([int(actions[agent]) for agent in everyone])
        late = bool(over and self.game.field.any())  # it reports its time limit as a termination
        self.agents = [] if over else everyone
        shared = (dict.fromkeys(everyone, value) for value in (sum(rewards), over and not late, late, {}))
        return dict(zip(everyone, obs, strict=True)), *shared
