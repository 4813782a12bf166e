"""What callbacks and loggers see of a run, and what they may do to it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rltrain.config import typed
from rltrain.config.schema import Config
from rltrain.errors import UserError, unknown
from rltrain.persistence.layout import RESULT_FILE
from rltrain.protocols import Runner
from rltrain.sampling.evaluation import Evaluator
from rltrain.support.means import Means
from rltrain.training.learner import Learner
from rltrain.training.progress import Progress


def _reading(name: str, doc: str) -> Any:
    return property(lambda run: getattr(run._progress, name), doc=doc)


class Run:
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
        progress: Progress,
        runner: Runner,
        evaluator: Evaluator | None,
        logged: Means,
        request_checkpoint: Callable[[], None],
    ) -> None:
        self.config, self.directory, self.learners = config, directory, learners
        self.provenance = provenance
        """`run.json`: an `id` that lasts across resumes, the `overrides`, the name of its `sweep`, and more."""
        self._progress, self._runner, self._evaluator, self._logged = progress, runner, evaluator, logged
        self._request_checkpoint = request_checkpoint

    @property
    def settings(self) -> dict[str, Any]:
        """The config as plain values, with references in place of secrets."""
        return typed.to_dict(self.config)

    @property
    def finished(self) -> bool:
        """Whether it has come to its end, rather than been interrupted or failed."""
        return (self.directory / RESULT_FILE).exists()

    def log(self, name: str, value: float) -> None:
        """Add a value to the next row of metrics. Several values of one name are averaged."""
        self._logged.add(name, value)

    def stop(self, reason: str = "callback") -> None:
        """End the run after this iteration."""
        self._progress.stop(reason)

    def checkpoint(self) -> None:
        """Save at the end of this iteration, however recent the last checkpoint is."""
        self._request_checkpoint()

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
