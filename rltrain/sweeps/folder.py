"""A sweep's folder. Jobs may run in other processes or on other machines, so all that they share is on disk."""

import contextlib
import dataclasses
import json
import math
import pkgutil
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import filelock
import numpy as np

from rltrain.errors import UserError
from rltrain.persistence import named_code, trust
from rltrain.persistence.layout import RESULT_FILE
from rltrain.support import files
from rltrain.support.intervals import interquartile_mean

SWEEP_FILE = "sweep.json"
SEARCH_FILE = "search.json"
SCHEDULE_FILE = "schedule.json"
FORMAT_VERSION = 2
PAUSED = "paused"
"""The `stop_reason` of a run at the end of a round."""


@dataclass(frozen=True)
class Objective:
    metric: str
    minimize: bool

    @classmethod
    def parse(cls, text: str) -> Objective:
        return cls(text.removeprefix("-"), text.startswith("-"))

    def value(self, metrics: dict[str, Any]) -> float | None:
        value = metrics.get(self.metric)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def over_seeds(self, values: Sequence[float | None]) -> float | None:
        """A trial's score, which needs every seed's."""
        return interquartile_mean(np.array(values)).item() if values and None not in values else None

    def rank_key(self, value: float | None) -> float:
        """Sorts the best first, and a missing value last."""
        return math.inf if value is None else value if self.minimize else -value


@dataclass
class Plan:
    """All that is needed to launch the same jobs again."""

    name: str
    arguments: list[str]
    cwd: str
    objective: str = ""
    search: bool = False
    """Whether the jobs' settings depend on earlier jobs' results."""
    changes: list[str] = field(default_factory=list)
    """What `rltrain resume` has laid over every job."""
    config_version: int = 1
    """Of the rltrain that launched it, whose defaults all of its jobs keep."""
    seeds: list[int] = field(default_factory=list)
    """In a search, those that every trial runs with."""
    shape: dict[str, Any] = field(default_factory=dict)
    """The sweeper's settings that a resume cannot change."""
    signature: str | None = None

    @property
    def signed(self) -> list[Any]:
        return [self.arguments, self.changes, self.cwd]


@dataclass(frozen=True)
class Stint:
    """What a job is to do in one launch. A search passes it in an override."""

    KEY: ClassVar = "++hydra.sweep.stint"

    number: int
    stage: int = 0
    """How many rounds lie behind it."""
    until: float = 1.0
    """The share of its budget at which it pauses."""
    changes: list[str] | None = None
    """Laid over its config first. `None` in a sweep that changes no run."""


@dataclass
class JobRecord:
    number: int
    folder: str
    """Relative to the sweep's, which may move."""
    overrides: list[str]
    error: str | None = None
    seeds: list[int] = field(default_factory=list)
    pauses: list[list[float | None]] = field(default_factory=list)
    """For each round that it paused after, each seed's objective. A round in which it had failed has none."""
    taken: int = 0
    """The last round before which it took another job's state."""

    @property
    def runs(self) -> list[JobRecord]:
        """The job itself, or its share for each of its seeds."""
        return [
            JobRecord(self.number, f"{self.folder}/seed-{seed}", [*self.overrides, f"seed={seed}"], self.error)
            for seed in self.seeds
        ] or [self]


@dataclass
class Standing:
    """A trial, with an entry for each round that it was in."""

    job: int
    settings: list[str]
    """The searched ones, in its last round."""
    scores: list[float | None]
    donors: list[int | None]
    """The trial whose state it began that round with."""


@dataclass
class SearchRecord:
    """The rounds that are over, for people and reports. Resuming reads the jobs' own records."""

    method: str
    objective: str
    shares: list[float] = field(default_factory=list)
    """Of the budget, at the end of each round."""
    trials: list[Standing] = field(default_factory=list)
    finished: bool = False
    winner: int | None = None

    def __post_init__(self) -> None:
        self.trials = [Standing(**trial) if isinstance(trial, dict) else trial for trial in self.trials]


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._jobs = self.path / ".jobs"
        self.stop_flag = self._jobs / "stop"
        """While this file exists, running jobs save and return, and no job starts."""

    def exists(self) -> bool:
        return (self.path / SWEEP_FILE).is_file()

    def read_plan(self) -> Plan:
        return _read(self.path / SWEEP_FILE, Plan)

    def admitted_plan(self) -> Plan:
        """The plan, once there is consent to the code that launching it would run."""
        plan = self.read_plan()
        if not trust.is_own(plan.signed, plan.signature):
            actions = named_code.in_arguments([*plan.arguments, *plan.changes])
            # Its working directory goes on Python's path, and submitit unpickles what it finds in its folder.
            cwd = Path(plan.cwd).resolve()
            if cwd.is_dir() and cwd != Path.cwd():
                actions += (
                    [f"the modules in {cwd}"]
                    if any(pkgutil.iter_modules([str(cwd)])) or any(cwd.glob("*-info"))
                    else []
                )
            actions += [f"the pickles in {self.path / '.submitit'}"] * (self.path / ".submitit").exists()
            trust.require(self.path / SWEEP_FILE, actions)
        return plan

    def write_plan(self, plan: Plan) -> None:
        _write(self.path / SWEEP_FILE, dataclasses.replace(plan, signature=trust.sign(plan.signed)))

    def read_search(self) -> SearchRecord | None:
        return _read(self.path / SEARCH_FILE, SearchRecord) if (self.path / SEARCH_FILE).exists() else None

    def write_search(self, record: SearchRecord) -> None:
        _write(self.path / SEARCH_FILE, record)

    def discard(self) -> None:
        """Free the folder of a sweep that was refused before its first job."""
        for name in (SWEEP_FILE, "multirun.yaml"):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self._jobs)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def job(self, number: int) -> JobRecord | None:
        path = self._jobs / f"{number}.json"
        return _read(path, JobRecord) if path.exists() else None

    def jobs(self) -> list[JobRecord]:
        """Those that have started."""
        return sorted((_read(path, JobRecord) for path in self._jobs.glob("*.json")), key=lambda job: job.number)

    def write_job(self, job: JobRecord) -> None:
        _write(self._jobs / f"{job.number}.json", job)

    def folder_of(self, run: JobRecord) -> Path:
        """For writing over: the record may be a stranger's."""
        if self.path not in (folder := (self.path / run.folder).resolve()).parents:
            raise UserError(f"Job {run.number} lies outside {self.path}. Choose another hydra.sweep.subdir.")
        return folder

    def scores(self, stint: Stint, objective: Objective) -> list[float | None] | None:
        """Each seed's objective after this stint. Empty if the job has failed, and `None` if it is still to do."""
        if (job := self.job(stint.number)) is None:
            return None
        if stint.stage < len(job.pauses):
            return job.pauses[stint.stage]
        if job.error:
            return []
        if stint.until < 1 or self.result(job) is None:
            return None
        return [objective.value(self.result(run) or {}) for run in job.runs]

    def result(self, job: JobRecord) -> dict[str, Any] | None:
        """With several seeds, the interquartile mean of each number that all of them have, once all have finished."""
        paths = [self.path / run.folder / RESULT_FILE for run in job.runs]
        if not all(path.exists() for path in paths):
            return None
        results = [json.loads(path.read_bytes()) for path in paths]
        if any(result.get("stop_reason") == PAUSED for result in results):
            return None
        if not job.seeds:
            return results[0]
        columns = {name: [result.get(name) for result in results] for name in results[0]}
        return {
            name: interquartile_mean(np.array(values)).item()
            if all(isinstance(value, int | float) for value in values)
            else None
            for name, values in columns.items()
        }

    def lock(self, name: int | str) -> filelock.BaseFileLock:
        """Held by a job, or the launcher, while it runs. A process never waits for itself."""
        self._jobs.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self._jobs / f"{name}.lock", is_singleton=True)

    def wait_for_running_jobs(self) -> None:
        for job in self.jobs():
            with self.lock(job.number):
                pass


def _write(path: Path, record: Any) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION} | dataclasses.asdict(record))


def _read(path: Path, record_class: Any) -> Any:
    try:
        values = json.loads(path.read_bytes())
        found = values.pop("format_version")
        if found <= FORMAT_VERSION:
            return record_class(**values)
    except ValueError, KeyError, TypeError, AttributeError:
        raise UserError(f"{path} is damaged, or rltrain did not write it. Each run still resumes alone.") from None
    raise UserError(f"{path} has format version {found}, and this rltrain reads up to {FORMAT_VERSION}. Upgrade it.")
