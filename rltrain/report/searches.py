"""The rounds of the searches that a report's runs belong to."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rltrain.errors import UserError
from rltrain.sweeps.folder import Objective, SearchRecord, Standing, SweepFolder


@dataclass(frozen=True)
class LoggedSearch:
    path: Path
    record: SearchRecord
    reached: dict[Path, float]
    """By a run's folder, the share of its budget at which its last round ended."""

    @property
    def ranked(self) -> list[Standing]:
        """Those that got furthest first, since scores of different rounds do not compare."""
        rank_key = Objective.parse(self.record.objective).rank_key
        return sorted(self.record.trials, key=lambda trial: (-len(trial.scores), rank_key(trial.scores[-1])))

    @property
    def spent(self) -> float:
        """In whole budgets, for each seed."""
        return sum(self.record.shares[len(trial.scores) - 1] for trial in self.record.trials)

    @property
    def ancestors(self) -> list[int]:
        """For each round, the trial that was training what became the winner."""
        line = [] if self.record.winner is None else [self.record.winner]
        for stage in range(len(self.record.shares) - 1, 0, -1) if line else ():
            donor = self.record.trials[line[0]].donors[stage]
            line.insert(0, line[0] if donor is None else donor)
        return line


def read_searches(runs: Sequence[Path]) -> list[LoggedSearch]:
    """One whose record cannot be read is named and left out."""
    searches = []
    for sweep in map(SweepFolder, dict.fromkeys(folder for run in runs for folder in run.parents)):
        try:
            if sweep.exists() and (record := sweep.read_search()):
                shares = {trial.job: record.shares[len(trial.scores) - 1] for trial in record.trials}
                own = (run for job in sweep.jobs() for run in job.runs)
                reached = {sweep.path / run.folder: shares.get(run.number, 0.0) for run in own}
                searches.append(LoggedSearch(sweep.path, record, reached))
        except (UserError, OSError, IndexError, TypeError) as error:
            logging.getLogger("rltrain").warning("The rounds of %s are left out: %s", sweep.path, error)
    return searches
