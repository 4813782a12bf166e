"""Rows of metrics: when one is due, what goes into it, and who gets it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.config.schema import Config
from rltrain.sampling.episode_stats import info_metrics
from rltrain.sampling.summaries import EpisodeWindow
from rltrain.support.means import Means
from rltrain.training.callbacks import Logger
from rltrain.training.learner import Learner
from rltrain.training.progress import Progress


class Reporter:
    def __init__(
        self,
        config: Config,
        progress: Progress,
        learners: Mapping[str, Learner],
        policies: Sequence[str],
        logged: Means,
        evaluate: Callable[[], dict[str, float]],
    ) -> None:
        self._config, self._progress, self._learners = config, progress, learners
        self._logged, self._evaluate = logged, evaluate
        self.loggers: dict[str, Logger] = {}
        self.episodes = EpisodeWindow(config.metrics.window)
        """Of the policies that learn."""
        self._windows = {"": self.episodes}
        self._windows |= {f"{name}/": EpisodeWindow(config.metrics.window) for name in policies if len(policies) > 1}
        self._last_row = self._last_evaluation = 0

    def add_episodes(self, policy: str, finished: Mapping[str, np.ndarray]) -> None:
        if f"{policy}/" in self._windows:
            self._windows[f"{policy}/"].add(finished)
        if policy in self._learners:
            self.episodes.add(finished)

    def write_if_due(self) -> None:
        steps, every = self._progress.steps, self._config.eval.every_steps
        evaluate = every is not None and steps // every > self._last_evaluation // every
        every = self._config.metrics.every_steps
        if evaluate or steps // every > self._last_row // every:
            self.write_row(evaluate=evaluate)

    def finish(self) -> None:
        """The last row, with the final evaluation."""
        steps = self._progress.steps
        if self._last_evaluation < steps or self._last_row < steps:
            self.write_row(evaluate=self._last_evaluation < steps)
        for key in info_metrics(self._config.metrics.info) if self.episodes.total else ():
            if f"episode_{key}_mean" not in self._progress.metrics:
                logging.getLogger("rltrain").warning("No episode had the info key '%s' of metrics.info.", key)

    def write_row(self, *, evaluate: bool) -> None:
        progress = self._progress
        row: dict[str, float] = {"env_steps": progress.env_steps, "updates": progress.updates}
        row["episodes"] = self.episodes.total
        for prefix, window in self._windows.items():
            row |= {prefix + name: value for name, value in window.take().items()}
        for name, learner in self._learners.items():
            prefix = f"{name}/" if len(self._learners) > 1 else ""
            row |= {prefix + key: value for key, value in learner.take_metrics().items()}
        if evaluate:
            self._last_evaluation = progress.steps
            with progress.off_the_clock("eval_seconds"):
                row |= self._evaluate()
        row |= self._logged.take() | {"train_seconds": progress.seconds} | progress.timers
        self._last_row = progress.steps
        progress.metrics |= row
        for logger in self.loggers.values():
            logger.log(row)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": {"last_row": self._last_row, "last_evaluation": self._last_evaluation},
            "logged": self._logged.totals,
            "windows": {prefix: window.state_dict() for prefix, window in self._windows.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_row, self._last_evaluation = state["counters"]["last_row"], state["counters"]["last_evaluation"]
        self._logged.totals = state["logged"]
        for prefix, window in self._windows.items():
            window.load_state_dict(state["windows"][prefix])
