"""A report's tables, as JSON and CSV files beside its page."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.report.ranking import Section, score
from rltrain.report.searches import LoggedSearch
from rltrain.support import files

FORMAT_VERSION = 1
_COLUMNS = {
    "ranking": ("task", "rank", "settings", "runs", "objective", "iqm", "low", "high"),
    "comparisons": ("task", "a", "b", "probability", "low", "high"),
    "runs": ("task", "settings", "folder", "seed", "finished", "objective", "value", "steps", "train_seconds"),
    "rounds": ("search", "method", "trial", "last_settings", "share", "objective", "value", "from_trial", "won"),
}


def check_replaceable(page: Path) -> None:
    files.check_replaceable(page.with_suffix(".json"), b'"comparisons"')
    for name, columns in _COLUMNS.items():
        files.check_replaceable(_csv_path(page, name), ",".join(columns).encode())


def write(page: Path, sections: Sequence[Section], searches: Sequence[LoggedSearch]) -> None:
    tables: dict[str, list[dict[str, Any]]] = {name: [] for name in _COLUMNS}

    def add(name: str, *cells: Any) -> None:
        known = (None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells)
        tables[name].append(dict(zip(_COLUMNS[name], known, strict=True)))

    for section in sections:
        task, metric = section.task, section.objective.metric
        for rank, group in enumerate(section.groups, 1):
            scores = score(group, section.objective)
            add("ranking", task, scores and rank, group.name, len(group.runs), metric, *scores or [None] * 3)
            for run in group.runs if group not in section.rules else ():
                figures = map(run.last.get, (metric, run.axis, "train_seconds"))
                add("runs", task, group.name, str(run.path), run.settings["seed"], run.finished, metric, *figures)
        for pair in section.comparisons():
            add("comparisons", task, *pair.values())
    for search in searches:
        record, line = search.record, search.ancestors
        for trial in search.ranked:
            who = (str(search.path), record.method, trial.job, " ".join(trial.settings))
            for stage, (value, donor) in enumerate(zip(trial.scores, trial.donors, strict=True)):
                won = line[stage : stage + 1] == [trial.job]
                add("rounds", *who, record.shares[stage], record.objective.removeprefix("-"), value, donor, won)
    if not searches:
        del tables["rounds"]
    files.write_json(page.with_suffix(".json"), {"format_version": FORMAT_VERSION} | tables)
    for name, rows in tables.items():
        csv.writer(text := io.StringIO()).writerows([_COLUMNS[name], *(map(_inert, row.values()) for row in rows)])
        files.write_text(_csv_path(page, name), text.getvalue())


def _csv_path(page: Path, name: str) -> Path:
    return page.with_name(f"{page.stem}-{name}.csv")


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that opens as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
