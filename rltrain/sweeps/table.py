"""The ranked table at the end of a sweep."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rltrain.support.intervals import interquartile_mean
from rltrain.sweeps.folder import Objective, SweepFolder


def ranking(sweep: SweepFolder, objective: Objective) -> str:
    """Every job that started, best first. For settings with several seeds, also their interquartile means."""
    jobs = sweep.jobs()
    results = {job.number: sweep.result(job) for job in jobs}
    values = {number: objective.value(result or {}) for number, result in results.items()}
    common = set.intersection(*(set(job.overrides) for job in jobs))
    seeds = jobs[0].seeds
    scores = [f"IQM {objective.metric}", *(f"seed={seed}" for seed in seeds)] if seeds else [objective.metric]
    rows, failures = [["rank", "job", *scores, "seconds", "overrides"]], []
    by_setting: dict[str, list[float]] = defaultdict(list)
    for rank, job in enumerate(sorted(jobs, key=lambda job: objective.rank_key(values[job.number])), start=1):
        result, value = results[job.number], values[job.number]
        differing = [override for override in job.overrides if override not in common]
        shown = "failed" if job.error else "unfinished" if result is None else "-" if value is None else f"{value:.6g}"
        each = [objective.value(sweep.result(run) or {}) for run in job.runs if seeds]
        scores = [shown, *("-" if own is None else f"{own:.6g}" for own in each)]
        seconds = f"{result['train_seconds'] * len(job.runs):.1f}" if result else ""
        rows.append(["" if value is None else str(rank), str(job.number), *scores, seconds, " ".join(differing)])
        if job.error:
            failures.append(f"Job {job.number} failed: {job.error}")
        if value is not None and not seeds:
            by_setting[" ".join(item for item in differing if not item.startswith("seed="))].append(value)
    blocks = [_aligned(rows)]
    if len(by_setting) > 1 and max(map(len, by_setting.values())) > 1:
        means = {setting: interquartile_mean(np.array(repeats)).item() for setting, repeats in by_setting.items()}
        rows = [["rank", "seeds", f"IQM {objective.metric}", "overrides"]]
        for rank, setting in enumerate(sorted(means, key=lambda name: objective.rank_key(means[name])), start=1):
            rows.append([str(rank), str(len(by_setting[setting])), f"{means[setting]:.6g}", setting])
        blocks.append(_aligned(rows))
    return "\n\n".join([*blocks, *(["\n".join(failures)] if failures else [])])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """The last column is text, and the others are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths, strict=False), row[-1]]).rstrip() for row in rows)
