"""The loop of every search: a method names the trials of a round, and learns their scores.

A search is resumed by playing it again. Its method is seeded, so it names the same trials, and only those whose scores
are not on disk yet are launched.
"""

import dataclasses
import itertools
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from rltrain.config.arguments import literal
from rltrain.persistence import provenance
from rltrain.persistence.layout import OWN_NAMES, RUN_FILE
from rltrain.sweeps.folder import JobRecord, Objective, SearchRecord, Standing, Stint, SweepFolder
from rltrain.sweeps.search_space import SearchSpace

_NUMBER = re.compile(r"=[-+.\de]+$")


class StoppedError(Exception):
    """The sweep was told to stop before a round was over."""


@dataclass
class Contender:
    number: int
    overrides: list[str]
    """Those that its job began with."""
    settings: dict[str, Any]
    """The searched ones, as they are now."""
    donor: int | None = None
    """The trial whose state it takes before this round."""
    changes: list[str] | None = None
    """Laid over its config before this round. `None` in a search that changes no run."""
    score: float | None = field(default=None, init=False)
    """At the end of its last round."""


class SearchLoop:
    def __init__(self, config: DictConfig, context: HydraContext, launcher: Launcher, sweep: SweepFolder) -> None:
        self.config, self._context, self._launcher, self.sweep = config, context, launcher, sweep
        plan = sweep.read_plan()
        self.space = SearchSpace.of(config, first_release=plan.config_version == 1)
        self.objective = Objective.parse(plan.objective)
        self.seed: int = config.seed if isinstance(config.seed, int) else 0
        self._record = SearchRecord(config.hydra.sweeper["_method_"], plan.objective)
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def enter(self, number: int, settings: dict[str, Any]) -> Contender:
        return Contender(number, [*self.space.lines(settings), *self.space.fixed.values()], settings)

    def play(self, trials: Sequence[Contender], *, stage: int = 0, until: float = 1.0) -> list[Contender]:
        """Train each trial up to this share of its budget, in its `stage`-th round. Returns them ranked.

        Those without a score, such as failed ones, are left out.
        """
        stints = {trial.number: Stint(trial.number, stage, until, trial.changes) for trial in trials}
        for trial in trials:
            if trial.donor is not None:  # all of them first, since the donors are about to move on
                self._take(trial.number, trial.donor, stage)
        waiting = [trial for trial in trials if self.sweep.scores(stints[trial.number], self.objective) is None]
        if waiting and (stage or until < 1):
            logging.getLogger("rltrain").info("Round %d: up to %.0f%% of the budget", stage + 1, 100 * until)
        for trial in waiting if stage == 0 else ():
            self.compose(trial.overrides)  # a mistake is then one error, and not every job's
        for batch in itertools.batched(waiting, self.config.hydra.sweeper.max_batch_size or len(trials), strict=False):
            lines = [[*trial.overrides, *self._orders(stints[trial.number])] for trial in batch]
            for job in self._launcher.launch(lines, batch[0].number) if not self.sweep.stop_flag.exists() else ():
                _ = job.return_value  # raises what the job could not record
        scores = [self.sweep.scores(stints[trial.number], self.objective) for trial in trials]
        if None in scores or self.sweep.stop_flag.exists():
            self.sweep.stop_flag.touch()
            raise StoppedError
        for trial, own in zip(trials, scores, strict=True):
            trial.score = self.objective.over_seeds(own or [])
        self._note(trials, until)
        scored = (trial for trial in trials if trial.score is not None)
        return sorted(scored, key=lambda trial: self.objective.rank_key(trial.score))

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """The config of this trial, or of one that differs from it in numbers alone."""
        kind = tuple(_NUMBER.sub("", line) for line in overrides)
        if kind not in self._composed:
            self._composed[kind] = self._context.config_loader.load_sweep_config(self.config, list(overrides))
        return self._composed[kind]

    def conclude(self, winner: Contender | None, best: tuple[dict[str, Any], float | None] | None = None) -> None:
        """`best` are the settings and the score to publish, if they are not the winner's."""
        self._record.finished, self._record.winner = True, winner.number if winner else None
        self.sweep.write_search(self._record)
        if best := best or ((winner.settings, winner.score) if winner else None):
            found = {"name": self._record.method, "best_params": best[0], "best_value": best[1]}
            OmegaConf.save(OmegaConf.create(found), self.sweep.path / "optimization_results.yaml")

    def _orders(self, stint: Stint) -> list[str]:
        """Hydra numbers the jobs of a launch in a row, whichever trials they are."""
        folders: Any = OmegaConf.to_container(self.config.hydra.sweep)
        folder = str(folders["subdir"]).replace("${hydra.job.num}", str(stint.number))
        return [f"hydra.sweep.subdir={literal(folder)}", f"{Stint.KEY}={literal(dataclasses.asdict(stint))}"]

    def _take(self, number: int, donor: int, stage: int) -> None:
        """Until the record says that this is done, no job of the round starts, so a kill in between does no harm."""
        with self.sweep.lock(number):
            job, source = self.sweep.job(number), self.sweep.job(donor)
            assert job and source
            if job.taken >= stage:
                return
            for own, theirs in zip(job.runs, source.runs, strict=True):
                self._copy(theirs, own)
            failed: list[list[float | None]] = [[] for _ in range(stage - len(job.pauses))]
            self.sweep.write_job(dataclasses.replace(job, error=None, pauses=job.pauses + failed, taken=stage))

    def _copy(self, source: JobRecord, target: JobRecord) -> None:
        """The run keeps its own `run.json`, and so its name in the loggers."""
        old, new = self.sweep.folder_of(source), self.sweep.folder_of(target)
        new.mkdir(parents=True, exist_ok=True)
        if not provenance.read(new):  # it failed before its first step
            provenance.record(new, source.overrides, self.sweep.read_plan().name)
        for name in set(OWN_NAMES) - {RUN_FILE}:
            if (new / name).is_dir():
                shutil.rmtree(new / name)
            (new / name).unlink(missing_ok=True)
            if (old / name).exists():
                (shutil.copytree if (old / name).is_dir() else shutil.copyfile)(old / name, new / name)

    def _note(self, trials: Sequence[Contender], until: float) -> None:
        record = self._record
        record.shares += [until] * (until not in record.shares)
        for trial in trials:
            if trial.number == len(record.trials):
                record.trials.append(Standing(trial.number, [], [], []))
            standing = record.trials[trial.number]
            standing.settings = self.space.lines(trial.settings)
            standing.scores.append(trial.score)
            standing.donors.append(trial.donor)
        self.sweep.write_search(record)
