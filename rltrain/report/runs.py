"""Finds runs and reads them. No plugin is loaded and no code is run, so anybody's runs can be compared."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config import compose, references
from rltrain.config.registry import SINGLE_KINDS
from rltrain.errors import UserError
from rltrain.persistence import provenance
from rltrain.persistence.config_file import read_yaml
from rltrain.persistence.layout import CONFIG_FILE, METRICS_FILE, RESULT_FILE, RUN_FILE
from rltrain.trees import flattened

_POINTS = 200  # of a curve: about all that a chart can show


@dataclass(frozen=True)
class LoggedRun:
    path: Path
    settings: dict[str, Any]
    """The resolved config, by the keys that an override would use."""
    overrides: dict[str, str]
    axis: str
    """`env_steps`, or `updates` for an offline run."""
    curves: dict[str, np.ndarray]
    """By metric, [2, points]: the axis and the values."""
    last: dict[str, float]
    finished: bool


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Every run at or below the paths. One that cannot be read is named and left out."""
    folders: dict[Path, None] = {}
    for path in paths:
        if not (found := list(_run_folders(path))):
            raise UserError(f"There is no run in {path}. Give the folder that a run or a sweep printed.")
        folders |= dict.fromkeys(found)
    runs = []
    for folder in folders:
        try:
            runs.append(_read(folder))
        except (OSError, ValueError, KeyError, AttributeError) as error:
            logging.getLogger("rltrain").warning("%s is left out: %s", folder, error)
    if not runs:
        raise UserError("None of these runs has any metrics to show.")
    return runs


def _run_folders(path: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(path.resolve()):
        subfolders.sort(key=lambda name: (len(name), name))  # job 2 before job 10
        if CONFIG_FILE in names and {RUN_FILE, METRICS_FILE} & set(names):
            subfolders.clear()
            yield Path(folder)


def _read(folder: Path) -> LoggedRun:
    config = read_yaml(folder / CONFIG_FILE)
    config = references.map_strings(references.concealed, config)  # an older run's config may hold a password
    for key in ("format_version", "seal"):
        config.pop(key, None)
    lines = map(compose.without_secrets, (provenance.read(folder) or {}).get("overrides", ()))
    overrides = {key.lstrip("+"): value for key, _, value in (line.partition("=") for line in lines)}
    settings = flattened(config) | {"connector": list(config["connector"]), "callback": list(config["callback"])}
    settings |= {key.removesuffix(".name"): settings.pop(key) for key in list(settings) if _is_choice(key)}
    series = _series(folder / METRICS_FILE)
    last = {name: points[-1][1] for name, points in series.items()}
    finished = (folder / RESULT_FILE).exists()
    if finished:
        last |= _numbers(json.loads((folder / RESULT_FILE).read_bytes()))
    if not last:
        raise ValueError("it has logged no metrics yet")
    axis = "env_steps" if last["env_steps"] else "updates"
    steps = dict(series.get(axis, ()))
    curves = {name: _thinned(np.array([(steps[row], y) for row, y in points]).T) for name, points in series.items()}
    return LoggedRun(folder, settings, overrides, axis, curves, last, finished)


def _is_choice(key: str) -> bool:
    return key in (f"{kind}.name" for kind in SINGLE_KINDS)


def _series(path: Path) -> dict[str, list[tuple[int, float]]]:
    """By metric, the numbers of the rows that have it, with its values."""
    series = defaultdict(list)
    if path.exists():
        with path.open(encoding="utf-8") as file:
            for row, line in enumerate(file):
                if line.endswith("\n"):  # the last line of a live or killed run may be torn
                    for name, value in _numbers(json.loads(line)).items():
                        series[name].append((row, value))
    return series


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Means of blocks of neighbouring points, between the first and the last point."""
    count = curve.shape[1]
    if count <= _POINTS:
        return curve
    starts = np.r_[0, np.linspace(1, count - 1, _POINTS - 1).astype(int)]
    return np.add.reduceat(curve, starts, axis=1) / np.diff(starts, append=count)
