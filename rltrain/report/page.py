"""Lays groups of runs out as a page, with a section for each env: returns of different envs do not compare."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.errors import require, unknown
from rltrain.report import charts
from rltrain.report.groups import Group, estimate, grouped
from rltrain.report.runs import LoggedRun
from rltrain.sweeps.folder import Objective

_RETURNS = ("episode_return_mean", "eval_return_mean")
_POINTS_AN_INCH = 12
_PHASES = ("sampling", "learning", "evaluation", "checkpoints")
_COUNTERS = (
    "env_steps",
    "updates",
    "episodes",
    "train_seconds",
    "sample_seconds",
    "eval_seconds",
    "checkpoint_seconds",
)


def render(runs: Sequence[LoggedRun], objective: str | None = None) -> str:
    """Groups are ranked by `objective`, or else by the runs' own."""
    logged = {name for run in runs for name in run.last}
    if objective and Objective.parse(objective).metric not in logged:
        raise unknown("metric", Objective.parse(objective).metric, logged)
    sections: dict[tuple[str, str], list[LoggedRun]] = defaultdict(list)
    for run in runs:
        task = run.settings.get("env.id") or run.settings.get("dataset.path")
        sections[str(task), run.axis].append(run)
    root = next((folder for folder in runs[0].path.parents if all(folder in run.path.parents for run in runs)), Path())
    jinja = require("jinja2", extra="report")
    environment = jinja.Environment(autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        root=root,
        count=len(runs),
        phases=_PHASES,
        coloured=len(charts.COLOURS),
        sections=[_section(task, members, objective) for (task, _), members in sections.items()],
    )


def _section(task: str, runs: list[LoggedRun], asked: str | None) -> dict[str, Any]:
    choices = map(Objective.parse, [asked] if asked else [str(runs[0].settings["objective"]), *reversed(_RETURNS)])
    objective = next((c for c in choices if any(c.metric in run.last for run in runs)), Objective(_RETURNS[1], False))
    scores = [(group, _score(group, objective.metric)) for group in grouped(runs)]
    scores.sort(key=lambda pair: objective.rank_key(pair[1] and pair[1][0]))
    groups, axis = [group for group, _ in scores], runs[0].axis.replace("_", " ")
    # A single point, or a constant such as a fixed learning rate, is no curve.
    varying = {name for run in runs for name, curve in run.curves.items() if np.ptp(curve[1]) > 0} - set(_COUNTERS)
    main = [name for name in dict.fromkeys([*_RETURNS, objective.metric]) if name in varying]

    def draw(names: list[str], *, width: float, height: float) -> dict[str, str]:
        curves = {name: [group.curve(name, round(_POINTS_AN_INCH * width)) for group in groups] for name in names}
        return {name: charts.chart(curves[name], axis, width=width, height=height) for name in names}

    rows = [_row(rank, group, score) for rank, (group, score) in enumerate(scores)]
    return {
        "task": task,
        "axis": axis,
        "objective": objective,
        "rows": rows,
        "longest": max(sum(row["seconds"]) for row in rows) or 1,
        "main_charts": draw(main, width=10 if len(main) == 1 else 5.6, height=3.8),
        "other_charts": draw(sorted(varying - set(main)), width=3.8, height=2.4),
    }


def _score(group: Group, metric: str) -> tuple[float, float, float] | None:
    values = group.last_values(metric)
    return estimate(values) if len(values) else None


def _row(rank: int, group: Group, score: tuple[float, float, float] | None) -> dict[str, Any]:
    def mean(metric: str) -> float:
        values = group.last_values(metric)
        return float(values.mean()) if len(values) else 0.0

    steps, training, sampling = mean(group.runs[0].axis), mean("train_seconds"), mean("sample_seconds")
    return {
        "colour": charts.colour(rank),
        "label": group.label or f"algorithm={group.runs[0].settings['algorithm']}",
        "runs": group.runs,
        "unfinished": sum(not run.finished for run in group.runs),
        "score": score,
        "steps": steps,
        "rate": steps / training if training else math.nan,
        "seconds": [sampling, max(0.0, training - sampling), mean("eval_seconds"), mean("checkpoint_seconds")],
    }


def _number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
