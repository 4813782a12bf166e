"""A run in progress: its counters, and what falls due after an iteration. Callbacks and loggers are handed it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.budget import Budget, compile_after
from rltrain.config.schema import Config
from rltrain.errors import UserError, unknown
from rltrain.evaluation import Evaluator
from rltrain.learner import Learner
from rltrain.metrics import EpisodeWindow, Means
from rltrain.protocols import Callback, EpisodeResult, Logger, Runner, Sample
from rltrain.sampling.episode_stats import info_metrics

_COUNTERS = ("env_steps", "updates", "iterations", "seconds", "metrics", "_last_row", "_last_evaluation")


class Run:
    def __init__(
        self,
        *,
        config: Config,
        directory: Path,
        runner: Runner,
        learners: Mapping[str, Learner],
        policies: Sequence[str],
        evaluator: Evaluator | None,
        callbacks: Sequence[Callback],
        logged: Means,
    ) -> None:
        self.config, self.directory, self.learners = config, directory, learners
        self.provenance: dict[str, Any] = {}
        """`run.json`: an `id` that lasts across resumes, the `overrides`, the name of its `sweep`, and more."""
        self.online = runner.steps_per_action > 0
        self.budget = Budget.of(config.stop, online=self.online)
        self.env_steps = self.updates = self.iterations = 0
        self.seconds = 0.0
        """Time spent training, without evaluation."""
        self.timers = dict.fromkeys(("sample_seconds", "eval_seconds", "checkpoint_seconds"), 0.0)
        self.stop_reason: str | None = None
        self.metrics: dict[str, float] = {}
        """The latest value of everything that has been logged."""
        self.loggers: dict[str, Logger] = {}
        self.after_rows: Callable[[], None] = lambda: None
        self._runner, self._evaluator, self._callbacks, self._logged = runner, evaluator, callbacks, logged
        self._agents = list(runner.agents())
        self._episode_callbacks = [c for c in callbacks if type(c).on_episode_end is not Callback.on_episode_end]
        prefixes = ["", *(f"{name}/" for name in policies if len(policies) > 1)]
        self._windows = {prefix: EpisodeWindow(config.metrics.window) for prefix in prefixes}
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
        if policy is not None and policy not in self.learners:
            raise unknown("trained policy", policy, self.learners)
        tables = self._hyperparameters if policy is None else [self.learners[policy].module.hyperparameters]
        for hyperparameters in [table for table in tables if name in table.values] or tables:
            hyperparameters.set(name, value)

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
        self._advance_schedules()
        self._close_iteration()

    def end_sampling(self) -> None:
        self.timers["sample_seconds"] += self._tick()

    def end_iteration(self, sample: Sample) -> None:
        self.iterations += 1
        self.env_steps += sample.env_steps
        self.updates = 0
        for learner in self.learners.values():
            learner.check_finite()
            self.updates += learner.updates
        self._tick()
        self._advance_schedules()
        for policy, finished in sample.finished.items():
            self._end_episodes(policy, finished)
        for callback in self._callbacks:
            callback.on_iteration_end(self)
        self._close_iteration()

    def finish(self) -> None:
        """The last row, with the final evaluation."""
        if self._last_evaluation < self.steps or self._last_row < self.steps:
            self._write_row(evaluate=self._last_evaluation < self.steps)
        for key in info_metrics(self.config.metrics.info) if self._windows[""].total else ():
            if f"episode_{key}_mean" not in self.metrics:
                logging.getLogger("rltrain").warning("No episode had the info key '%s' of metrics.info.", key)

    def off_the_clock(self, timer: str, work: Callable[[], Any]) -> Any:
        self._tick()
        result = work()
        start, self._clock = self._clock, time.perf_counter()
        self.timers[timer] += self._clock - start
        return result

    def _tick(self) -> float:
        start, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - start
        return self._clock - start

    def _advance_schedules(self) -> None:
        progress = self.progress
        for hyperparameters in self._hyperparameters:
            hyperparameters.advance(progress=progress, env_steps=self.env_steps)
        self._accelerator.compile = self.updates >= self._compile_after
        self._accelerator.starting = not self.updates
        self._accelerator.epoch += 1

    def _close_iteration(self) -> None:
        self.stop_reason = self.stop_reason or self.budget.reached(self.env_steps, self.updates, self.seconds)
        if not self.stop_reason:  # the last row is written by `finish`
            steps, every = self.steps, self.config.eval.every_steps
            evaluate = every is not None and steps // every > self._last_evaluation // every
            every = self.config.metrics.every_steps
            if evaluate or steps // every > self._last_row // every:
                self._write_row(evaluate=evaluate)
            self.after_rows()

    def _end_episodes(self, policy: str, finished: Mapping[str, np.ndarray]) -> None:
        window = self._windows[""]
        if f"{policy}/" in self._windows:
            self._windows[f"{policy}/"].add(finished)
        if policy in self.learners:
            window.add(finished)
            if self.config.stop.episode_return is not None and window.total >= window.size:
                self._check_return(window.episodes()["return"].mean())
        for i in range(len(finished["return"]) if self._episode_callbacks else 0):
            values = {name: column[i].item() for name, column in finished.items() if not np.isnan(column[i])}
            env, agent, total, length, _ = map(values.pop, ("env", "agent", "return", "length", "id"))
            for callback in self._episode_callbacks:
                callback.on_episode_end(self, EpisodeResult(policy, env, self._agents[agent], total, length, values))

    def _check_return(self, mean: float) -> None:
        if self.config.stop.episode_return is not None and mean >= self.config.stop.episode_return:
            self.stop("episode_return")

    def _evaluate(self) -> dict[str, float]:
        self._last_evaluation = self.steps
        results = (self._evaluator.evaluate() if self._evaluator else {}) | self._runner.evaluate()
        if "eval_return_mean" in results:
            self._check_return(results["eval_return_mean"])
        for callback in self._callbacks if results else ():
            callback.on_evaluation_end(self, results)
        return results

    def _write_row(self, *, evaluate: bool) -> None:
        row: dict[str, float] = {"env_steps": self.env_steps, "updates": self.updates}
        row["episodes"] = self._windows[""].total
        for prefix, window in self._windows.items():
            row |= {prefix + name: value for name, value in window.take().items()}
        for name, learner in self.learners.items():
            prefix = f"{name}/" if len(self.learners) > 1 else ""
            row |= {prefix + key: value for key, value in learner.take_metrics().items()}
        if evaluate:
            row |= self.off_the_clock("eval_seconds", self._evaluate)
        row |= self._logged.take() | {"train_seconds": self.seconds} | self.timers
        self._last_row = self.steps
        self.metrics |= row
        for logger in self.loggers.values():
            logger.log(row)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": {name.lstrip("_"): getattr(self, name) for name in _COUNTERS},
            "timers": self.timers,
            "logged": self._logged.totals,
            "windows": {prefix: window.state_dict() for prefix, window in self._windows.items()},
            "runner": self._runner.state_dict(),
            "learners": {name: learner.state_dict() for name, learner in self.learners.items()},
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self, name, state["counters"][name.lstrip("_")])
        self._runner.load_state_dict(state["runner"])
        self.timers, self._logged.totals = state["timers"], state["logged"]
        for parts, key in (
            (self._windows, "windows"),
            (self.learners, "learners"),
            (self._named_callbacks(), "callbacks"),
        ):
            for name, part in parts.items():
                if name in state[key]:  # a resumed run may gain a callback
                    part.load_state_dict(state[key][name])

    def _named_callbacks(self) -> dict[str, Callback]:
        names = [type(callback).__name__ for callback in self._callbacks]
        return {f"{name} {names[:i].count(name)}": self._callbacks[i] for i, name in enumerate(names)}
