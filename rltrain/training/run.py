"""What callbacks and loggers see of a run, and what they may do to it."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.schema import Config
from rltrain.errors import UserError, unknown
from rltrain.persistence.layout import RESULT_FILE
from rltrain.persistence.saved_run import GIVEN_IN_PYTHON
from rltrain.protocols import Runner
from rltrain.sampling.evaluation import Evaluator
from rltrain.serving.policy import Policy
from rltrain.serving.video import film
from rltrain.support.means import Means
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.training.learner import Learner
from rltrain.training.progress import Progress
from rltrain.training.roster import Roster, against_opponent
from rltrain.training.saver import Saver


def _reading(name: str, doc: str) -> Any:
    return property(lambda run: getattr(run._progress, name), doc=doc)


class Run:
    """A run in progress, as callbacks and loggers can read and steer it."""

    env_steps: int = _reading("env_steps", "Env steps so far.")
    updates: int = _reading("updates", "Minibatch updates so far, of all learners.")
    iterations: int = _reading("iterations", "Iterations so far.")
    steps: int = _reading("steps", "What `every_steps` counts: env steps, or updates in an offline run.")
    seconds: float = _reading("seconds", "Time spent training.")
    timers: Mapping[str, float] = _reading("timers", "Time spent sampling, evaluating and saving.")
    progress: float = _reading("spent", "The share of the budget that is spent.")
    metrics: Mapping[str, float] = _reading("metrics", "The latest value of everything that has been logged.")
    online: bool = _reading("online", "Whether it steps envs to learn from.")
    stop_reason: str | None = _reading("stop_reason", "Why it ends after this iteration, if it does.")

    def __init__(
        self,
        *,
        config: Config,
        directory: Path,
        provenance: Mapping[str, Any],
        learners: Mapping[str, Learner],
        roster: Roster,
        progress: Progress,
        runner: Runner,
        evaluator: Evaluator | None,
        logged: Means,
        saver: Saver,
    ) -> None:
        self.config, self.directory, self.learners = config, directory, learners
        self.provenance = provenance
        """`run.json`: an `id` that lasts across resumes, the `overrides`, the name of its `sweep`, and more."""
        self._progress, self._runner, self._evaluator, self._logged = progress, runner, evaluator, logged
        self._roster, self._saver = roster, saver

    @property
    def settings(self) -> dict[str, Any]:
        """The config as plain values, with references in place of secrets."""
        return typed.to_dict(self.config)

    @property
    def finished(self) -> bool:
        """Whether it has come to its end, rather than been interrupted or failed."""
        return (self.directory / RESULT_FILE).exists()

    @property
    def evaluates(self) -> bool:
        """Whether it plays evaluation episodes, at least at its end."""
        return self._evaluator is not None

    def log(self, name: str, value: float) -> None:
        """Add a value to the next row of metrics. Several values of one name are averaged."""
        self._logged.add(name, value)

    def stop(self, reason: str = "callback") -> None:
        """End the run after this iteration."""
        self._progress.stop(reason)

    def checkpoint(self) -> None:
        """Save at the end of this iteration, however recent the last checkpoint is."""
        self._saver.request()

    def policy(self, *, explore: bool = False, seed: int | None = None) -> Policy:
        """Acts as `load_policy`'s does, on the live weights and statistics, with memory and noise of its own."""
        modules = {name: copy.copy(module) for name, module in self._roster.modules.items()}
        for module in modules.values():  # what training compiles must not depend on who else acts
            module.accelerator = Accelerator(str(module.accelerator.device), compile=False, cuda_graphs=False)
        return Policy(modules, self._roster.policy_of, explore=explore, seed=seed)

    def save_policy(self, path: str | os.PathLike[str]) -> None:
        """Write the policy as it is now, for `load_policy`. A relative path is in the run's folder."""
        self._saver.save_policy(self.directory / path)

    def record_video(
        self, path: str | os.PathLike[str], *, episodes: int = 1, max_steps: int | None = None, fps: float | None = None
    ) -> None:
        """Film the policy as it is now, in an env of its own. A relative path is in the run's folder."""
        config, roster, path = self.config, self._roster, self.directory / path
        if path.suffix != ".mp4" or episodes < 1:
            raise UserError(f"A video needs a .mp4 file and 1 or more episodes, not {path.name} and {episodes}.")
        if config.value("env.id") == GIVEN_IN_PYTHON:
            raise UserError("A video needs an env that has a name. Define its class or factory in a module of its own.")
        with global_generators(derive_seed(config.seed, "video")):
            source = config.env.build(None)
            if source is None:
                raise UserError("A video needs an env. Set env.id.")
            horizon = min(filter(None, [max_steps, config.eval.horizon or self._runner.horizon]), default=None)
            players = against_opponent(config, roster.modules, roster.lineup)
            path.parent.mkdir(parents=True, exist_ok=True)
            film(path, config, source, *players, scored=roster.trained, horizon=horizon, episodes=episodes, fps=fps)

    def set(self, name: str, value: float, *, policy: str | None = None) -> None:
        """Change a hyperparameter, such as `lr`, from the next update on. That ends its schedule."""
        if policy is not None and policy not in self.learners:
            raise unknown("trained policy", policy, self.learners)
        tables = [learner.module.hyperparameters for key, learner in self.learners.items() if policy in (None, key)]
        for hyperparameters in [table for table in tables if name in table.values] or tables:
            hyperparameters.set(name, value)

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, and return the results."""
        return self._runner.call_envs(method, *args, **kwargs)

    def call_eval_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._evaluator is None:
            raise UserError("This run has no evaluation envs. Set env.id, and eval.episodes to 1 or more.")
        return self._evaluator.call_envs(method, *args, **kwargs)
