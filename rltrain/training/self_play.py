"""Self-play against a pool of earlier snapshots."""

import copy
from typing import Any

import numpy as np

from rltrain.config.schema import Config
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.support.seeding import derive_seed
from rltrain.training.callbacks import Callback
from rltrain.training.roster import Roster
from rltrain.training.run import Run


class SelfPlay(Callback):
    """Some envs seat the current policies together. In the others, one agent faces a snapshot drawn each iteration.

    The pool is a uniform sample of all snapshots so far, so the policy keeps meeting the ways of its early selves.
    """

    def __init__(self, config: Config, roster: Roster) -> None:
        super().__init__(config.self_play)
        self._current = {f"{name}_past": roster.modules[name] for name in roster.trained}
        self.modules = {
            name: PolicyModule(name, m.config, m.spaces, m.accelerator) for name, m in self._current.items()
        }
        past = {agent: f"{name}_past" if name in roster.trained else name for agent, name in roster.policy_of.items()}
        self.lineup = Lineup([roster.policy_of, *roster.lineup.one_against_the_rest(past)])
        self._rng = np.random.default_rng(derive_seed(config.seed, "self-play"))
        self._pool: list[dict[str, Any]] = []
        self._taken = self._seated = 0

    def on_start(self, run: Run) -> None:
        if not self._pool:
            self._take_snapshot()
        self._seat(self._seated)

    def on_iteration_end(self, run: Run) -> None:
        if run.env_steps >= self._taken * self.config.every_steps:
            self._take_snapshot()
        self._seat(int(self._rng.integers(len(self._pool))))

    def _take_snapshot(self) -> None:
        self._taken += 1
        place = len(self._pool) if len(self._pool) < self.config.pool else self._rng.integers(self._taken)
        if place < self.config.pool:
            self._pool[place : place + 1] = [{name: copy.deepcopy(m.state_dict()) for name, m in self._current.items()}]

    def _seat(self, index: int) -> None:
        self._seated = index
        for name, module in self.modules.items():
            module.load_state_dict(self._pool[index][name])

    def state_dict(self) -> dict[str, Any]:
        return {"pool": self._pool, "taken": self._taken, "seated": self._seated, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pool, self._taken, self._seated = state["pool"], state["taken"], state["seated"]
        self._rng.bit_generator.state = state["rng"]
