"""Changes the settings of a paused run, which a plain resume refuses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.config import typed
from rltrain.errors import UserError
from rltrain.persistence.saved_run import SavedRun, write_config
from rltrain.training.callbacks import Callback
from rltrain.training.run import Run


def rewrite_config(directory: Path, changes: Sequence[str]) -> None:
    saved = SavedRun(directory, changes)
    write_config(directory, typed.to_dict(saved.config), saved.seal.sources)


class FollowConfig(Callback):
    """A checkpoint brings back the values of the hyperparameters. This undoes that where the config has changed.

    One with a schedule needs nothing: it goes on along the same curve, from its new start.
    """

    dispensable = True

    def on_setup(self, run: Run) -> None:
        for name, entry in run.config.policies.items():
            if name in run.learners and (entry.algorithm or entry.overrides or entry.load):
                raise UserError(
                    f"PBT cannot change policy '{name}', which has settings of its own. Use hydra/sweeper=halving."
                )
        self._built = {name: dict(learner.module.hyperparameters.values) for name, learner in run.learners.items()}
        self._earlier = self._built

    def on_start(self, run: Run) -> None:
        for policy, values in self._built.items():
            scheduled = run.learners[policy].module.hyperparameters.get_extra_state()["scheduled"]
            for name, value in values.items():
                if value != self._earlier[policy].get(name) and name not in scheduled:
                    run.set(name, value, policy=policy)

    def state_dict(self) -> dict[str, Any]:
        return self._built

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state
