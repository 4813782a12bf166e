"""One PettingZoo env, parallel or turn-based, as a stream of what each agent sees."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rltrain import UserError
from rltrain.protocols import Agent


class Turn(NamedTuple):
    agent: Agent
    obs: Any
    """`None` where an agent ends without a new observation."""
    reward: float
    """Everything paid to the agent since its last action."""
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class ParallelGame:
    def __init__(self, env: Any) -> None:
        self.env = env
        self._owed: dict[Agent, float] = {}
        self._ended: set[Agent] = set()

    def start(self, seed: int) -> Iterator[Turn]:
        observations, infos = self.env.reset(seed=seed)
        self._owed, self._ended = {}, set()
        return self._turns(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Agent, Any]) -> Iterator[Turn]:
        return self._turns(*self.env.step(actions))

    def _turns(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> Iterator[Turn]:
        owed, ended, live = self._owed, self._ended, set(self.env.agents)
        for agent, reward in rewards.items():
            if agent not in ended:
                owed[agent] = owed.get(agent, 0.0) + reward
            elif reward:
                raise UserError(
                    f"Agent '{agent}' was paid {reward} after its end. Pay it by its last step, or end it later."
                )
        for agent in {**observations, **terminations, **truncations}:
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent in ended and agent in live and agent in observations and not (terminated or truncated):
                raise UserError(f"Agent '{agent}' came back after its end. Give each life an agent id of its own.")
            if agent in ended or not (terminated or truncated or (agent in live and agent in observations)):
                continue
            if truncated and not terminated and agent not in observations:
                raise UserError(f"Agent '{agent}' was truncated without an observation, which its value target needs.")
            if terminated or truncated:
                ended.add(agent)
            yield Turn(
                agent, observations.get(agent), owed.pop(agent, 0.0), terminated, truncated, infos.get(agent, {})
            )

    @property
    def over(self) -> bool:
        return self._ended.issuperset(self.env.agents)

    def waiting(self, agent: Agent) -> Turn:
        """The last turn of an agent whose game is cut off while it waits."""
        return Turn(agent, None, self._owed.pop(agent, 0.0), False, True, {})


class TurnBasedGame:
    def __init__(self, env: Any) -> None:
        self.env = env

    def start(self, seed: int) -> Iterator[Turn]:
        self.env.reset(seed=seed)
        return self._turns()

    def step(self, actions: dict[Agent, Any]) -> Iterator[Turn]:
        (action,) = actions.values()
        self.env.step(action)
        return self._turns()

    def _turns(self) -> Iterator[Turn]:
        """Finished agents get a closing turn each, which is no step. Then comes the agent that moves next."""
        env = self.env
        while env.agents:
            turn = Turn(env.agent_selection, *env.last())
            yield turn
            if not (turn.terminated or turn.truncated):
                return
            env.step(None)

    @property
    def over(self) -> bool:
        return not self.env.agents

    def waiting(self, agent: Agent) -> Turn:
        terminated = self.env.terminations[agent]
        return Turn(agent, None, self.env._cumulative_rewards[agent], terminated, not terminated, {})
