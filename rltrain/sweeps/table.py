"""The ranked table at the end of a sweep."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rltrain.support.intervals import interquartile_mean
from rltrain.sweeps.folder import JobRecord, Objective, SweepFolder


def ranking(sweep: SweepFolder, objective: Objective) -> str:
    """Every job that started, best first. For settings with several seeds, also their interquartile means."""
    jobs, search = sweep.jobs(), sweep.read_search()
    results = {job.number: sweep.result(job) for job in jobs}
    each = {job.number: _latest(job, sweep, objective) for job in jobs}
    values = {number: objective.over_seeds(own) for number, own in each.items()}
    common = set.intersection(*(set(job.overrides) for job in jobs))
    settings = {trial.job: trial.settings for trial in search.trials} if search else {}
    # Scores at different shares of the budget do not compare, so those that got furthest come first.
    shares = search.shares if search else []
    paused = {job.number: len(job.pauses) for job in jobs if job.pauses and not results[job.number]}
    seeds = jobs[0].seeds
    scores = [f"IQM {objective.metric}", *(f"seed={seed}" for seed in seeds)] if seeds else [objective.metric]
    rows, failures = [["rank", "job", *scores, *["trained"] * bool(paused), "seconds", "overrides"]], []
    by_setting: dict[str, list[float]] = defaultdict(list)

    def place(job: JobRecord) -> tuple[bool, float, float]:
        value = values[job.number]
        return value is None, -paused.get(job.number, math.inf), objective.rank_key(value)

    for rank, job in enumerate(sorted(jobs, key=place), start=1):
        result, value, rounds = results[job.number], values[job.number], paused.get(job.number, 0)
        differing = settings.get(job.number) or [override for override in job.overrides if override not in common]
        shown = "failed" if job.error else f"{value:.6g}" if value is not None else "-" if result else "unfinished"
        scores = [shown, *("-" if own is None else f"{own:.6g}" for own in each[job.number] if seeds)]
        trained = "100%" if result else f"{shares[rounds - 1]:.0%}" if 0 < rounds <= len(shares) else ""
        seconds = f"{result['train_seconds'] * len(job.runs):.1f}" if result else ""
        cells = [str(job.number), *scores, *[trained] * bool(paused), seconds, " ".join(differing)]
        rows.append(["" if value is None else str(rank), *cells])
        if job.error:
            failures.append(f"Job {job.number} failed: {job.error}")
        if value is not None and not seeds and len(shares) < 2:
            by_setting[" ".join(item for item in differing if not item.startswith("seed="))].append(value)
    blocks = [_aligned(rows)]
    if len(by_setting) > 1 and max(map(len, by_setting.values())) > 1:
        means = {setting: interquartile_mean(np.array(repeats)).item() for setting, repeats in by_setting.items()}
        rows = [["rank", "seeds", f"IQM {objective.metric}", "overrides"]]
        for rank, setting in enumerate(sorted(means, key=lambda name: objective.rank_key(means[name])), start=1):
            rows.append([str(rank), str(len(by_setting[setting])), f"{means[setting]:.6g}", setting])
        blocks.append(_aligned(rows))
    return "\n\n".join([*blocks, *(["\n".join(failures)] if failures else [])])


def _latest(job: JobRecord, sweep: SweepFolder, objective: Objective) -> list[float | None]:
    """Each seed's objective, at its end or else at the job's last pause."""
    if job.pauses and job.pauses[-1] and not job.error and not sweep.result(job):
        return job.pauses[-1]
    return [objective.value(sweep.result(run) or {}) for run in job.runs]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The last column is text, and the others are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths, strict=False), row[-1]]).rstrip() for row in rows)
