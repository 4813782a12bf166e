"""The cooperative game of Rashid et al. 2018, section 5, whose best play no sum of two agents' values can show."""

from typing import Any

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv  # type: ignore[import-untyped]

_PAYOFFS = {1: [[7, 7], [7, 7]], 2: [[0, 1], [1, 8]]}


class TwoStep(ParallelEnv):
    """The first agent's first action picks the matrix that both then play. Each sees the stage, and who it is."""

    def __init__(self) -> None:
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent: str) -> Discrete:
        return Discrete(6)

    def action_space(self, agent: str) -> Discrete:
        return Discrete(2)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents, self.stage = list(self.possible_agents), 0
        return self._observe(), self._all({})

    def step(self, actions: dict[str, int]) -> tuple[Any, Any, Any, Any, Any]:
        over = self.stage > 0
        reward = _PAYOFFS[self.stage][actions["first"]][actions["second"]] if over else 0
        self.agents, self.stage = ([], self.stage) if over else (self.agents, 1 + int(actions["first"]))
        return self._observe(), self._all(reward), self._all(over), self._all(False), self._all({})

    def _observe(self) -> dict[str, int]:
        return {"first": self.stage, "second": 3 + self.stage}

    def _all(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)
