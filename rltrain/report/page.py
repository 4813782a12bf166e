"""Lays ranked groups of runs out as a page."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.errors import require
from rltrain.report import charts
from rltrain.report.groups import Group
from rltrain.report.ranking import RETURNS, Section, score
from rltrain.report.runs import LoggedRun
from rltrain.report.searches import LoggedSearch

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


def render(runs: Sequence[LoggedRun], sections: Sequence[Section], searches: Sequence[LoggedSearch]) -> str:
    root = next((folder for folder in runs[0].path.parents if all(folder in run.path.parents for run in runs)), Path())
    jinja = require("jinja2", extra="report")
    environment = jinja.Environment(autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        root=root,
        count=len(runs),
        phases=_PHASES,
        coloured=len(charts.COLOURS),
        searches=searches,
        sections=list(map(_laid_out, sections)),
    )


def _laid_out(section: Section) -> dict[str, Any]:
    groups, objective = section.groups, section.objective
    runs = [run for group in groups for run in group.runs]
    axis = runs[0].axis.replace("_", " ")
    # A single point, or a constant such as a fixed learning rate, is no curve.
    varying = {name for run in runs for name, curve in run.curves.items() if np.ptp(curve[1]) > 0} - set(_COUNTERS)
    main = [name for name in dict.fromkeys([*RETURNS, objective.metric]) if name in varying]

    def draw(names: list[str], *, width: float, height: float) -> dict[str, str]:
        curves = {name: [group.curve(name, round(_POINTS_AN_INCH * width)) for group in groups] for name in names}
        return {name: charts.chart(curves[name], axis, width=width, height=height) for name in names}

    rows = [_row(rank, group, section) for rank, group in enumerate(groups)]
    return {
        "task": section.task,
        "comparisons": section.comparisons(),
        "axis": axis,
        "objective": objective,
        "rows": rows,
        "longest": max(sum(row["seconds"]) for row in rows) or 1,
        "main_charts": draw(main, width=10 if len(main) == 1 else 5.6, height=3.8),
        "other_charts": draw(sorted(varying - set(main)), width=3.8, height=2.4),
    }


def _row(rank: int, group: Group, section: Section) -> dict[str, Any]:
    def mean(metric: str) -> float:
        values = group.last_values(metric)
        return float(values.mean()) if len(values) else 0.0

    steps, training, sampling = mean(group.runs[0].axis), mean("train_seconds"), mean("sample_seconds")
    return {
        "colour": charts.colour(rank),
        "label": group.name,
        "is_rule": group in section.rules,
        "is_stopped": group in section.stopped,
        "runs": group.runs,
        "unfinished": sum(not run.finished for run in group.runs),
        "score": score(group, section.objective),
        "steps": steps,
        "rate": steps / training if training else math.nan,
        "seconds": [sampling, max(0.0, training - sampling), mean("eval_seconds"), mean("checkpoint_seconds")],
    }


def _number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
