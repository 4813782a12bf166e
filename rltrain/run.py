"""A run in progress: its counters, and what falls due after an iteration. Callbacks and loggers are handed it."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.budget import Budget, compile_after
from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.evaluation import Evaluator
from rltrain.learner import Learner
from rltrain.metrics import EpisodeWindow, Means
from rltrain.protocols import Callback, EpisodeResult, Logger, Runner, Sample


class Run:
    def __init__(
        self,
        *,
        config: Config,
        directory: Path,
        runner: Runner,
        learners: Mapping[str, Learner],
        evaluator: Evaluator | None,
        callbacks: Sequence[Callback],
        logged: Means,
    ) -> None:
        self.config, self.directory, self.learners = config, directory, learners
        self.online = runner.steps_per_action > 0
        self.budget = Budget.of(config.stop, online=self.online)
        self.env_steps = self.updates = self.iterations = 0
        self.seconds = 0.0
        """Time spent training, without evaluation."""
        self.stop_reason: str | None = None
        self.metrics: dict[str, float] = {}
        """The latest value of everything that has been logged."""
        self.loggers: list[Logger] = []
        self._runner, self._evaluator, self._callbacks, self._logged = runner, evaluator, callbacks, logged
        self._episode_callbacks = [c for c in callbacks if type(c).on_episode_end is not Callback.on_episode_end]
        self._window = EpisodeWindow(config.metrics.window)
        modules = [learner.module for learner in learners.values()]
        self._hyperparameters = [module.hyperparameters for module in modules]
        self._accelerator = modules[0].accelerator
        self._compile_after = compile_after(config, self.budget, modules, runner.steps_per_action)
        self._accelerator.compile = self._compile_after == 0
        self._last_row = self._last_evaluation = 0
        self._clock = time.perf_counter()

    @property
    def steps(self) -> int:
        """What `every_steps` counts: env steps, or updates in an offline run."""
        return self.env_steps if self.online else self.updates

    @property
    def progress(self) -> float:
        """The share of the budget that is spent. It stays 0 in a run that only a return can stop."""
        return min(1.0, self.budget.progress(self.env_steps, self.updates, self.seconds))

    def log(self, name: str, value: float) -> None:
        """Add a value to the next row of metrics. Several values of one name are averaged."""
        self._logged.add(name, value)

    def stop(self, reason: str = "callback") -> None:
        """End the run after this iteration."""
        self.stop_reason = self.stop_reason or reason

    def set(self, name: str, value: float, *, policy: str | None = None) -> None:
        """Change a hyperparameter, such as `lr`, from the next update on. That ends its schedule."""
        for learner in self.learners.values() if policy is None else [self.learners[policy]]:
            learner.module.hyperparameters.set(name, value)

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, and return the results."""
        return self._runner.call_envs(method, *args, **kwargs)

    def call_eval_envs(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._evaluator is None:
            raise UserError("This run has no evaluation envs. Set env.id, and eval.episodes to 1 or more.")
        return self._evaluator.envs.call(method, *args, **kwargs)

    def start(self) -> None:
        for callback in self._callbacks:
            callback.on_start(self)
        self._clock = time.perf_counter()

    def end_iteration(self, sample: Sample) -> None:
        self.iterations += 1
        self.env_steps += sample.env_steps
        self.updates = sum([learner.updates for learner in self.learners.values()])
        self._tick()
        for learner in self.learners.values():
            learner.check_finite()
        progress = self.progress
        for hyperparameters in self._hyperparameters:
            hyperparameters.advance(progress=progress, env_steps=self.env_steps)
        self._accelerator.compile = self.updates >= self._compile_after
        for policy, finished in sample.finished.items():
            self._end_episodes(policy, finished)
        for callback in self._callbacks:
            callback.on_iteration_end(self)
        self.stop_reason = self.stop_reason or self.budget.reached(self.env_steps, self.updates, self.seconds)
        if not self.stop_reason:  # the last row is written by `finish`
            evaluate = self._due(self._last_evaluation, self.config.eval.every_steps)
            if evaluate or self._due(self._last_row, self.config.metrics.every_steps):
                self._write_row(evaluate=evaluate)

    def finish(self) -> None:
        evaluate = self._last_evaluation < self.steps and self.stop_reason != "interrupted"
        if evaluate or self._last_row < self.steps:
            self._write_row(evaluate=evaluate)

    def _due(self, last: int, every: int | None) -> bool:
        return every is not None and self.steps // every > last // every

    def _tick(self) -> None:
        now = time.perf_counter()
        self.seconds += now - self._clock
        self._clock = now

    def _end_episodes(self, policy: str, finished: Mapping[str, np.ndarray]) -> None:
        self._window.add(finished)
        if self.config.stop.episode_return is not None and self._window.total >= self._window.size:
            self._check_return(self._window.episodes()["return"].mean())
        for i in range(len(finished["return"]) if self._episode_callbacks else 0):
            values = {name: column[i].item() for name, column in finished.items() if not np.isnan(column[i])}
            episode = EpisodeResult(policy, values.pop("env"), values.pop("return"), values.pop("length"), values)
            for callback in self._episode_callbacks:
                callback.on_episode_end(self, episode)

    def _check_return(self, mean: float) -> None:
        if self.config.stop.episode_return is not None and mean >= self.config.stop.episode_return:
            self.stop("episode_return")

    def _write_row(self, *, evaluate: bool) -> None:
        row: dict[str, float] = {"env_steps": self.env_steps, "updates": self.updates, "episodes": self._window.total}
        row |= {"train_seconds": self.seconds} | self._window.take()
        for name, learner in self.learners.items():
            prefix = f"{name}/" if len(self.learners) > 1 else ""
            row |= {prefix + key: value for key, value in learner.take_metrics().items()}
        if evaluate and self._evaluator is not None:
            self._tick()
            self._last_evaluation = self.steps
            results = self._evaluator.evaluate()
            self._clock = time.perf_counter()
            self._check_return(results["eval_return_mean"])
            for callback in self._callbacks:
                callback.on_evaluation_end(self, results)
            row |= results
        row |= self._logged.take()
        self._last_row = self.steps
        self.metrics |= row
        for logger in self.loggers:
            logger.log(row)
