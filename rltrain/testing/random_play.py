"""Random play through training's own sampler, with a record of all that the envs return."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rltrain.policy.module import PolicyModule
from rltrain.protocols import Arrivals, EnvRequest, EnvSource, Lineup
from rltrain.sampling.sampler import Sampler
from rltrain.sampling.settings import SamplerSettings
from rltrain.spaces import categories, space_tree
from rltrain.trees import Tree, leaves, leaves_like

_MOST_TICKS_AT_ONCE = 64


@dataclasses.dataclass
class Extent:
    """The least and the greatest value of each entry."""

    low: Any = np.inf
    high: Any = -np.inf

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))

    @property
    def span(self) -> list[float] | None:
        low, high = float(np.min(self.low)), float(np.max(self.high))
        return [low, high] if low <= high else None

    def stray(self, space: Any) -> tuple[float, float, float] | None:
        """The value that lies furthest outside the space, with its bounds."""
        if isinstance(space, Box):
            low, high = space.low, space.high
        else:
            counts, low = categories(space)
            high = low + counts - 1
        least, most, low, high = (np.ravel(a) for a in np.broadcast_arrays(self.low, self.high, low, high))
        for values, excess in ((most, most - high), (least, low - least)) if self.span else ():
            if excess[i := excess.argmax()] > 1e-6 * abs(values[i]):
                return float(values[i]), float(low[i]), float(high[i])
        return None


@dataclasses.dataclass
class Seen:
    """By the agents of one policy."""

    spaces: Tree
    observations: list[Extent]
    rewards: Extent = dataclasses.field(default_factory=Extent)
    returns: list[float] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    terminations: int = 0

    def add(self, arrivals: Arrivals) -> None:
        for extent, rows in zip(self.observations, leaves_like(self.spaces, arrivals.obs), strict=True):
            extent.add(rows[~np.asarray(arrivals.terminated, bool)])  # nothing is learned from those
        self.rewards.add(arrivals.rewards[~arrivals.first])
        self.terminations += int(np.count_nonzero(arrivals.terminated))


class RandomPlay:
    """It stands between a sampler and its envs, as both their source and the envs themselves."""

    def __init__(
        self, source: EnvSource, players: Mapping[str, PolicyModule], lineup: Lineup, settings: SamplerSettings
    ) -> None:
        self._source, self.name = source, source.name
        trees = {name: space_tree(players[name].spaces.observation) for name in lineup.seats(settings.num_envs)}
        self.seen = {name: Seen(tree, [Extent() for _ in leaves(tree)]) for name, tree in trees.items()}
        self.digests: list[bytes] = []
        """Of what each reset and each step returned."""
        self.env_seconds, self.restored = 0.0, False
        watched: Any = self
        self.sampler = Sampler(watched, players, lineup, settings, next(iter(players.values())).accelerator)

    def play(self, ticks: int, seconds: float = np.inf) -> int:
        """Step every env so many times, or until the time is up. Returns how often it did."""
        start, done = time.monotonic(), 0
        while done < ticks and not (done and time.monotonic() - start > seconds):
            count = min(ticks - done, 1 + done // 4, _MOST_TICKS_AT_ONCE)
            for name, finished in self.sampler.sample(count).finished.items():
                self.seen[name].returns += finished["return"].tolist()
                self.seen[name].lengths += finished["length"].tolist()
            done += count
        return done

    def make(self, request: EnvRequest) -> RandomPlay:
        self._envs = self._source.make(request)
        self.turn_based, self.state_dict, self.close = self._envs.turn_based, self._envs.state_dict, self._envs.close
        return self

    @property
    def env_steps(self) -> int:
        return self._envs.env_steps

    @env_steps.setter
    def env_steps(self, steps: int) -> None:
        self._envs.env_steps = steps

    def restore(self, state: dict[str, Any]) -> bool:
        self.restored = self._envs.restore(state)
        return self.restored

    def reset(self, seed: int) -> Sequence[Arrivals]:
        return self._note(self._envs.reset(seed))

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        start = time.perf_counter()
        groups = self._envs.step(actions)
        self.env_seconds += time.perf_counter() - start
        return self._note(groups)

    def _note(self, groups: Sequence[Arrivals]) -> Sequence[Arrivals]:
        digest, seen = hashlib.sha256(), list(self.seen.values())
        for arrivals in groups:
            seen[arrivals.group].add(arrivals)
            rewards = np.where(arrivals.first, 0, arrivals.rewards)
            for values in (arrivals.slots, *leaves(arrivals.obs), rewards, arrivals.terminated, arrivals.truncated):
                digest.update(np.asarray(values).tobytes())
        self.digests.append(digest.digest())
        return groups
