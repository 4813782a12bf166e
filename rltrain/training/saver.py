"""Decides when a run's policy, its best policy and its checkpoints are written."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rltrain.config.schema import CheckpointConfig
from rltrain.errors import UserError
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.layout import BEST_FILE, POLICY_FILE
from rltrain.persistence.migrations import VERSION
from rltrain.persistence.policy_file import policy_state, seal_of
from rltrain.persistence.sources import Sources
from rltrain.support import files, states
from rltrain.training.progress import Progress
from rltrain.training.roster import Roster

StateGetter = Callable[[], dict[str, Any]]
_IN_EVERY_POLICY_FILE = b"\xa9policy_of"  # that key, as MessagePack


class Saver:
    def __init__(
        self, config: CheckpointConfig, directory: Path, roster: Roster, checkpoints: Checkpoints, copies: Sources
    ) -> None:
        self._config, self._directory, self._roster, self._checkpoints = config, directory, roster, checkpoints
        self._seals = {name: seal_of(module, copies) for name, module in roster.modules.items()}
        self._best = -math.inf
        if (best := directory / BEST_FILE).exists():  # it may be newer than the checkpoint
            try:
                self._best = max(_scores(states.load(best, version=VERSION)).values())
            except states.DamagedFileError as error:
                logging.getLogger("rltrain").warning("%s The next evaluation will replace it.", error)
        self.saved_iteration = -1
        self.request()  # the first checkpoint comes before the first step

    def request(self) -> None:
        self._saved_at = -math.inf

    def keep_if_best(self, metrics: Mapping[str, float], env_steps: int) -> None:
        if (score := max(_scores(metrics).values(), default=-math.inf)) > self._best:
            self._best = score
            state = self.policy() | _scores(metrics) | {"env_steps": env_steps}
            states.save(self._directory / BEST_FILE, state, version=VERSION)

    def save_policy(self, path: Path) -> None:
        files.check_replaceable(path, _IN_EVERY_POLICY_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        states.save(path, self.policy(), version=VERSION)

    def save_if_due(self, progress: Progress, state: StateGetter) -> None:
        if time.monotonic() - self._saved_at >= self._config.every_seconds and self._config.enabled:
            try:
                self.save(progress, state)
            except OSError as error:
                logging.getLogger("rltrain").warning("No checkpoint was written (%s). The last one is whole.", error)

    def save(self, progress: Progress, state: StateGetter) -> None:
        try:
            with progress.off_the_clock("checkpoint_seconds"):
                self._write(progress.iterations, state)
        finally:
            self._saved_at = time.monotonic()

    def _write(self, iteration: int, state: StateGetter) -> None:
        for name, module in self._roster.modules.items():
            if not all(math.isfinite(weight.detach().sum()) for weight in module.parameters()):
                raise UserError(f"The weights of policy '{name}' became NaN or infinite. Lower the learning rate.")
        policy = self.policy()
        if iteration:
            states.save(self._directory / POLICY_FILE, policy, version=VERSION)
        if self._config.enabled:
            self._checkpoints.save(policy | state(), iteration=iteration)
        self.saved_iteration = iteration

    def policy(self) -> dict[str, Any]:
        return policy_state(self._roster.modules, self._roster.policy_of, self._roster.trained, self._seals)


def _scores(values: Mapping[str, Any]) -> dict[str, float]:
    """A run has one of them: the second where it has no env."""
    return {name: values[name] for name in ("eval_return_mean", "estimated_value") if name in values}
