"""Runs that differ only by their seed form a group, which is named by what sets it apart from the others."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.report.runs import LoggedRun
from rltrain.support.intervals import bootstrap_interval, interquartile_mean

# These do not change what is learned. They split groups only where the user has varied them.
_INCIDENTAL = ("logger", "checkpoint", "objective", "threads", "device", "compile", "plugins")


@dataclass(frozen=True)
class Curve:
    """Each array has an entry for each point. The interval is NaN where only one run reaches it."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    label: str
    runs: list[LoggedRun]

    @property
    def name(self) -> str:
        return self.label or f"algorithm={self.runs[0].settings['algorithm']}"

    def middle(self, metric: str) -> float | None:
        return interquartile_mean(values).item() if len(values := self.last_values(metric)) else None

    def last_values(self, metric: str) -> np.ndarray:
        """Of the finished runs, where there are any: one that is half way would pull the others down."""
        runs = [run for run in self.runs if run.finished] or self.runs
        return np.array([run.last[metric] for run in runs if metric in run.last])

    def curve(self, metric: str, points: int) -> Curve | None:
        """At each point, over the runs that had got that far."""
        curves = [run.curves[metric] for run in self.runs if metric in run.curves]
        if not curves:
            return None
        x = np.unique(np.linspace(min(c[0, 0] for c in curves), max(c[0, -1] for c in curves), points))
        # Equal budgets end a few steps apart, which is no reason to drop a run from the end of a curve.
        slack = 0.02 * x[-1]
        values = np.array([np.interp(x, *curve) for curve in curves]).T
        present = np.array([(x >= curve[0, 0] - slack) & (x <= curve[0, -1] + slack) for curve in curves]).T
        middle, low, high = np.full((3, len(x)), np.nan)
        for runs in np.unique(present[present.any(1)], axis=0):
            where = (present == runs).all(1)
            middle[where], low[where], high[where] = estimate(values[where][:, runs])
        return Curve(x, middle, low, high, present.sum(1))


def estimate(values: np.ndarray) -> tuple[Any, Any, Any]:
    """The interquartile mean over the runs on the last axis, and its interval."""
    low, high = bootstrap_interval(values, interquartile_mean) if values.shape[-1] > 1 else (np.nan, np.nan)
    return interquartile_mean(values), low, high


def grouped(runs: Sequence[LoggedRun]) -> list[Group]:
    """The resolved configs decide, since a preset may have been edited, or a default spelt out, between two runs."""
    typed = [key for key in dict.fromkeys(key for run in runs for key in run.overrides) if key != "seed"]
    varied = [key for key in typed if len({run.overrides[key] for run in runs if key in run.overrides}) > 1]
    known = dict.fromkeys(key for run in runs for key in run.settings)
    keys = [key for key in known if key != "seed" and (key in varied or key.partition(".")[0] not in _INCIDENTAL)]
    members: dict[tuple[str, ...], list[LoggedRun]] = defaultdict(list)
    for run in runs:
        members[tuple(_text(run.settings.get(key)) for key in keys)].append(run)
    examples = [group[0] for group in members.values()]

    def kinds(by: list[str]) -> int:
        return len({tuple(_value(run, key) for key in by) for run in examples})

    # What the user typed comes first, then the choice of parts, then whatever else it takes to tell groups apart.
    shown = [key for key in typed if (key in keys or key not in known) and kinds([key]) > 1]
    for key in sorted(keys, key=lambda key: key.count(".")):
        if kinds(shown) < len(examples) and kinds([*shown, key]) > kinds(shown):
            shown.append(key)
    return [
        Group(" ".join(f"{key}={value}" for key in shown if (value := _value(group[0], key)) is not None), group)
        for group in members.values()
    ]


def _value(run: LoggedRun, key: str) -> str | None:
    return _text(run.settings[key]) if key in run.settings else run.overrides.get(key)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
