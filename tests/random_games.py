"""Random multi-agent games that keep their own books."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv


class Books:
    """An observation is [game, env time, agent]. `paid[game, agent]` lists what followed each of its actions."""

    metadata = {"name": "random"}

    def __init__(self, count=3, irregular=True, ledger=None):
        self.possible_agents = [f"p{i}" for i in range(count)]
        self.irregular, self.paid = irregular, {} if ledger is None else ledger

    def observation_space(self, agent):
        return Box(0, np.inf, (3,), np.float64)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return np.array([self.game, self.t, int(agent[1:])], np.float64)

    def state(self):
        return np.float32([self.t, len(self.agents)])

    def deal(self, seed):
        self.rng, self.game, self.t = np.random.default_rng(seed), seed, 0
        late = self.rng.random(len(self.possible_agents)) < 0.3 * self.irregular
        self.late = [agent for agent, is_late in zip(self.possible_agents[1:], late, strict=False) if is_late]
        self.agents = [agent for agent in self.possible_agents if agent not in self.late]

    def advance(self, actors):
        """Rewards, terminations and truncations for the live agents, after one may have joined."""
        self.t += 1
        for agent in actors:
            self.paid.setdefault((self.game, agent), []).append(0)
        if self.late and self.rng.random() < 0.4:
            self.agents = [*self.agents, self.late.pop()]
        rewards = {agent: int(self.rng.integers(-3, 4)) for agent in self.agents}
        for agent in (agent for agent in self.agents if (self.game, agent) in self.paid):
            self.paid[self.game, agent][-1] += rewards[agent]
        over = self.rng.random() < 0.15
        terminations = {agent: bool(self.rng.random() < 0.1 * self.irregular) for agent in self.agents}
        return rewards, terminations, dict.fromkeys(self.agents, over)


class Simultaneous(Books, ParallelEnv):
    """When irregular, agents join late, finish early and sit out steps."""

    def reset(self, seed=None, options=None):
        self.deal(seed)
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards, terminations, truncations = self.advance(actions)
        silent = [a for a in self.agents if not truncations[a] and self.rng.random() < 0.3 * self.irregular]
        observations = {agent: self.observe(agent) for agent in self.agents if agent not in silent}
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, {}


class TurnBased(Books, AECEnv):
    """Round-robin, or when irregular in any order, with late joiners and early finishers."""

    def reset(self, seed=None, options=None):
        self.deal(seed)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, self.agents[0]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            assert action is None
            self.agents = [agent for agent in self.agents if agent != mover]
        else:
            assert action in (0, 1)
            self.rewards, self.terminations, self.truncations = self.advance([mover])
            owed = self._cumulative_rewards | {mover: 0}
            self._cumulative_rewards = {agent: owed.get(agent, 0) + self.rewards[agent] for agent in self.agents}
            self.infos = {agent: {} for agent in self.agents}
        finished = [agent for agent in self.agents if self.terminations[agent] or self.truncations[agent]]
        if self.agents:
            turn = self.rng.integers(99) if self.irregular else self.t
            self.agent_selection = finished[0] if finished else self.agents[turn % len(self.agents)]
