"""Decides when a run is saved, and puts a saved one back."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from rltrain.errors import UserError
from rltrain.persistence import states
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.policy_file import BEST_FILE, FORMAT_VERSION, POLICY_FILE, policy_state
from rltrain.protocols import Callback
from rltrain.roster import Roster
from rltrain.run import Run
from rltrain.seeding import global_state, set_global_state


class Saver(Callback):
    def __init__(self, roster: Roster, checkpoints: Checkpoints) -> None:
        super().__init__()
        self.roster, self._checkpoints = roster, checkpoints
        self._best = -math.inf
        self._saved_at = -math.inf  # the first checkpoint comes before the first step

    def on_start(self, run: Run) -> None:
        run.after_rows = lambda: self._save_if_due(run)
        if (run.directory / BEST_FILE).exists():  # it may be newer than the checkpoint
            self._best = states.load(run.directory / BEST_FILE, version=FORMAT_VERSION)["eval_return_mean"]

    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if metrics.get("eval_return_mean", -math.inf) > self._best:
            self._best = metrics["eval_return_mean"]
            state = self._policy() | {"eval_return_mean": self._best, "env_steps": run.env_steps}
            states.save(run.directory / BEST_FILE, state, version=FORMAT_VERSION)

    def _save_if_due(self, run: Run) -> None:
        if time.monotonic() - self._saved_at >= run.config.checkpoint.every_seconds and run.config.checkpoint.enabled:
            try:
                self.save(run)
            except OSError as error:
                logging.getLogger("rltrain").warning("No checkpoint was written (%s). The last one is whole.", error)

    def save(self, run: Run) -> None:
        try:
            run.off_the_clock("checkpoint_seconds", lambda: self._write(run))
        finally:
            self._saved_at = time.monotonic()

    def _write(self, run: Run) -> None:
        for name, module in self.roster.modules.items():
            if not all(math.isfinite(weight.detach().sum()) for weight in module.parameters()):
                raise UserError(f"The weights of policy '{name}' became NaN or infinite. Lower the learning rate.")
        policy = self._policy()
        if run.iterations:
            states.save(run.directory / POLICY_FILE, policy, version=FORMAT_VERSION)
        if run.config.checkpoint.enabled:
            state = {
                "run": run.state_dict(),
                "loggers": {name: logger.state_dict() for name, logger in run.loggers.items()},
                "generators": global_state(),
            }
            self._checkpoints.save(policy | state, iteration=run.iterations)

    def _policy(self) -> dict[str, Any]:
        return policy_state(self.roster.modules, self.roster.policy_of, self.roster.trained)

    def restore(self, run: Run, state: dict[str, Any]) -> None:
        """All but the loggers, which are built later, so that they open on the run's true position."""
        for name, module in self.roster.modules.items():
            module.load_state_dict(state["policies"][name]["weights"])
        run.load_state_dict(state["run"])
        set_global_state(state["generators"])
