"""Which policy plays which agent."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

Agent = Hashable
"""An agent's id. The one agent of a single-agent env is `None`."""

Seat = tuple[int, Agent]
"""One agent in one env."""


@dataclass(frozen=True)
class Lineup:
    """Which policy plays which agent, in each env."""

    seatings: Sequence[Mapping[Agent, str]]
    """Each maps every agent to a policy. The envs take them in turn, so that self-play can cover every side."""

    @property
    def multi_agent(self) -> bool:
        return None not in self.seatings[0]

    def seats(self, num_envs: int, first_env: int = 0) -> dict[str, list[Seat]]:
        """The seats of each policy that has any. A seat's place in its list is its slot."""
        seats: dict[str, list[Seat]] = {}
        for env in range(num_envs):
            for agent, policy in self.seatings[(first_env + env) % len(self.seatings)].items():
                seats.setdefault(policy, []).append((env, agent))
        return seats

    def one_against_the_rest(self, rival: Mapping[Agent, str]) -> list[dict[Agent, str]]:
        """A seating for each agent, in which it keeps its policy and the others get their `rival`."""
        return [{**rival, agent: policy} for agent, policy in self.seatings[0].items()]
