"""Ranks and compares groups of runs, in a section for each env: returns of different envs do not compare."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.errors import UserError, unknown
from rltrain.report.groups import Group, estimate, grouped
from rltrain.report.runs import LoggedRun
from rltrain.report.searches import LoggedSearch
from rltrain.support.intervals import probability_of_improvement
from rltrain.sweeps.folder import Objective

RETURNS = ("episode_return_mean", "eval_return_mean", "estimated_value")
_COMPARED = 8  # all pairs would grow with the square of a sweep
Baseline = Callable[[Sequence[LoggedRun]], Group]


@dataclass(frozen=True)
class Section:
    task: str
    objective: Objective
    groups: list[Group]
    """The best first."""
    rules: list[Group]
    """Those of them that are baselines."""
    stopped: list[Group]
    """Those of them that a search left at an earlier round than others. They come last, and are compared with none."""

    def comparisons(self) -> list[dict[str, Any]]:
        """Each pair among the best groups, and every other with the very best and with each baseline."""
        sign, groups = -1 if self.objective.minimize else 1, [g for g in self.groups if g not in self.stopped]
        scores = [own for group in groups if len(own := sign * group.last_values(self.objective.metric))]
        marks = [0, *(rank for rank, group in enumerate(groups[: len(scores)]) if group in self.rules)]
        pairs = {(min(pair), max(pair)) for pair in itertools.product(marks, range(len(scores))) if len(set(pair)) > 1}
        pairs.update(itertools.combinations(range(len(scores))[:_COMPARED], 2))
        return [
            {"a": groups[a].name, "b": groups[b].name}
            | dict(zip(("probability", "low", "high"), probability_of_improvement(scores[a], scores[b]), strict=True))
            for a, b in sorted(pairs)
        ]


def sections(
    runs: Sequence[LoggedRun],
    objective: str | None,
    baselines: Sequence[Baseline] = (),
    searches: Sequence[LoggedSearch] = (),
) -> list[Section]:
    """Groups are ranked by `objective`, or else by the runs' own."""
    logged = {name for run in runs for name in run.last}
    if objective and Objective.parse(objective).metric not in logged:
        raise unknown("metric", Objective.parse(objective).metric, logged)
    members: dict[tuple[str, str], list[LoggedRun]] = defaultdict(list)
    for run in runs:
        members[str(run.settings.get("env.id") or run.settings.get("dataset.path")), run.axis].append(run)
    behind = {
        folder: share
        for search in searches
        for folder, share in search.reached.items()
        if 0 < share < search.record.shares[-1]
    }
    return [_section(task, own, objective, baselines, behind) for (task, _), own in members.items()]


def _section(
    task: str, runs: list[LoggedRun], asked: str | None, baselines: Sequence[Baseline], behind: Mapping[Path, float]
) -> Section:
    choices = map(Objective.parse, [asked] if asked else [str(runs[0].settings["objective"]), *reversed(RETURNS)])
    objective = next((c for c in choices if any(c.metric in run.last for run in runs)), Objective(RETURNS[1], False))
    rules = [baseline(runs) for baseline in baselines]
    for rule in (rule for rule in rules if score(rule, objective) is None):
        raise UserError(f"{rule.label} has no {objective.metric}. Rank by a return, with --objective.")
    reached = {g: max(1 if run.finished else behind.get(run.path, 1) for run in g.runs) for g in grouped(runs)}
    reached |= dict.fromkeys(rules, 1)
    groups = sorted(reached, key=lambda group: (-reached[group], objective.rank_key(group.middle(objective.metric))))
    return Section(task, objective, groups, rules, [group for group in groups if reached[group] < 1])


def score(group: Group, objective: Objective) -> tuple[float, float, float] | None:
    values = group.last_values(objective.metric)
    return estimate(values) if len(values) else None
