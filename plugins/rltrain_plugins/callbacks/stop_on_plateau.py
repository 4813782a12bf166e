"""Ends a run whose return has stopped improving."""

import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rltrain import Callback, EpisodeResult, Run, UserError, setting

_REASON = "plateau"
_EPISODES_IN_A_SCORE = 10
_SMOOTHED_OVER = 5  # scores
_FEWEST_SCORES = 8  # for a trend
_FLAT = 0.35  # of the whole gain; a straight line makes half of that gain in its second half
_LONG_WAIT = 4  # patiences


@dataclass(kw_only=True)
class StopOnPlateauConfig:
    patience: int | None = setting(
        None, "Steps without improvement; by default it waits until noise cannot be hiding one", at_least=1
    )
    min_gain: float = setting(0.02, "The least improvement, as a share of the run's whole gain", at_least=0, below=1)


@dataclass
class _Scores:
    first: float | None = None
    latest: list[float] = field(default_factory=list)
    since_best: list[float] = field(default_factory=list)
    best: float = -math.inf
    best_at: int = 0
    last_at: int = 0
    varied: bool = False

    def add(self, steps: int, score: float, min_gain: float) -> None:
        self.first = score if self.first is None else self.first
        self.varied |= not math.isclose(score, self.first, abs_tol=1e-12)
        self.latest, self.last_at = [*self.latest, score][-_SMOOTHED_OVER:], steps
        level = statistics.fmean(self.latest)
        if level > self.best + min_gain * max(0.0, self.best - self.first):
            self.best_at, self.since_best = steps, []
            self.best = level if len(self.latest) == _SMOOTHED_OVER else self.best  # one lucky score sets no record
        else:
            self.since_best.append(score)

    def surely_flat(self, least_wait: int) -> bool:
        """Noise can hide a slow rise for long, so the trend since the best must be known to be small."""
        waited, patience, count = self.last_at - self.best_at, max(self.best_at, least_wait), len(self.since_best)
        # A return that never varies is a reward not yet found, or the two sides of a zero-sum game.
        if self.first is None or not self.varied or waited < patience or count < _FEWEST_SCORES:
            return False
        rise = count * statistics.linear_regression(range(count), self.since_best).slope
        noise = statistics.stdev(self.since_best)
        error, gain = noise * math.sqrt(12 / count), self.best - self.first - 2 * noise
        return rise + 2 * error < _FLAT * gain or (rise <= 0 and waited >= _LONG_WAIT * patience)


class StopOnPlateau(Callback):
    def __init__(self, config: StopOnPlateauConfig) -> None:
        super().__init__(config)
        self._scores = _Scores()
        self._total, self._episodes = 0.0, 0

    def on_setup(self, run: Run) -> None:
        self._by_evaluation = run.evaluates and run.config.eval.every_steps is not None
        if not (run.online or self._by_evaluation):
            raise UserError(
                "callback=[stop_on_plateau] needs a return, and an offline run has one only in evaluations. "
                "Set env.id and eval.every_steps, with eval.episodes at 1 or more."
            )
        if run.config.self_play.pool and not (self._by_evaluation and run.config.eval.opponent):
            raise UserError(
                "callback=[stop_on_plateau] cannot judge self-play, whose opponents improve too. "
                "Pass eval.opponent=random and eval.every_steps=10000, say."
            )

    def on_start(self, run: Run) -> None:
        self._stop_if_flat(run)  # a signal may have ended the very iteration that was to be the last

    def on_episode_end(self, run: Run, episode: EpisodeResult) -> None:
        if episode.policy in run.learners and not (self._by_evaluation and self._scores.first is not None):
            self._total, self._episodes = self._total + episode.episode_return, self._episodes + 1

    def on_iteration_end(self, run: Run) -> None:
        if self._episodes >= _EPISODES_IN_A_SCORE:
            score, self._total, self._episodes = self._total / self._episodes, 0.0, 0
            if not self._by_evaluation:
                self._add(run, score)
            elif self._scores.first is None:  # all may have been learned by the first evaluation
                self._scores.first = score

    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        if self._by_evaluation:
            self._add(run, metrics["eval_return_mean"])

    def _add(self, run: Run, score: float) -> None:
        self._scores.add(run.steps, score, self.config.min_gain)
        self._stop_if_flat(run)

    def _stop_if_flat(self, run: Run) -> None:
        scores, patience = self._scores, self.config.patience
        waited = scores.last_at - scores.best_at
        flat = waited >= patience if patience else scores.surely_flat(run.config.stop.default_steps // 2)
        if run.stop_reason or not flat:
            return
        logging.getLogger("rltrain").info("Stopping: the return has not improved for %s steps.", f"{waited:,}")
        run.stop(_REASON)
        scores.best_at, scores.since_best = scores.last_at, []  # a run that is told to train on waits anew

    def state_dict(self) -> dict[str, Any]:
        return {"scores": asdict(self._scores), "total": self._total, "episodes": self._episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores, self._total, self._episodes = _Scores(**state["scores"]), state["total"], state["episodes"]
