"""Checkpoints: a small manifest for each, and segments of buffer rows that they share."""

import contextlib
import logging
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.episodes.buffer import StampedRows
from rltrain.errors import UserError
from rltrain.persistence.layout import CHECKPOINTS_FOLDER
from rltrain.persistence.migrations import VERSION, current_state
from rltrain.support import states

_SEGMENTS = "__segments__"
_SEGMENT_BYTES = 2**26


class Checkpoints:
    def __init__(self, run_directory: Path, *, keep: int) -> None:
        self._folder, self._keep = run_directory / CHECKPOINTS_FOLDER, keep
        self._logs: dict[str, dict[str, Any]] = {}
        self._segments_of: dict[Path, set[str]] = {}

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder.glob(f"iteration-{'[0-9]' * 10}.zip"))

    def save(self, state: dict[str, Any], *, iteration: int) -> None:
        (self._folder / "segments").mkdir(parents=True, exist_ok=True)
        path = self._folder / f"iteration-{iteration:010d}.zip"
        logs: dict[str, dict[str, Any]] = {}
        states.save(path, self._store_rows(state, "", logs), version=VERSION)
        self._logs, self._segments_of[path] = logs, _names(logs)
        self._prune(path)

    def load_newest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, with its `path`."""
        damage = None
        for path in reversed(self.paths()):
            try:
                self._logs = {}
                state, version = states.load_with_version(path, version=VERSION)
                state = self._open_rows(state, "", self._logs)
                for name in _names(self._logs):
                    self._read_segment(name)
            except states.DamagedFileError as error:
                damage = damage or error
                continue
            if damage:
                logging.getLogger("rltrain").warning("%s Going on from %s.", damage, path.name)
            if version < VERSION:
                self._logs = {}  # rows may have another layout by now, so the next checkpoint writes its own
            return current_state(state, version) | {"path": path}
        if damage:
            raise UserError(f"{damage} No other checkpoint is whole. To keep the weights, start a run with init_from.")
        return None

    def forget_rows(self) -> None:
        """The buffers have been filled anew, so the next checkpoint shares no segment with the earlier ones."""
        self._logs = {}

    def copy(self, path: Path, run_directory: Path) -> None:
        """One checkpoint and its rows, into another run's folder."""
        logs: dict[str, dict[str, Any]] = {}
        iteration = self._open_rows(states.load(path, version=VERSION), "", logs)["run"]["counters"]["iterations"]
        (run_directory / CHECKPOINTS_FOLDER / "segments").mkdir(parents=True)
        for name in (Path("segments", Path(name).name) for name in _names(logs)):
            self._read_segment(name.name)
            shutil.copyfile(self._folder / name, run_directory / CHECKPOINTS_FOLDER / name)
        shutil.copyfile(path, run_directory / CHECKPOINTS_FOLDER / f"iteration-{iteration:010d}.zip")

    def _store_rows(self, value: Any, key: str, logs: dict[str, dict[str, Any]]) -> Any:
        if isinstance(value, dict):
            return {name: self._store_rows(item, f"{key}/{name}", logs) for name, item in value.items()}
        if not isinstance(value, StampedRows):
            return value
        earlier = self._logs.get(key, {"clock": 0, _SEGMENTS: []})
        slots = np.flatnonzero(value.stamps >= 0)
        slots = slots[np.argsort(value.stamps[slots], kind="stable")]
        stamps = value.stamps[slots]
        segments = [
            s for s in earlier[_SEGMENTS] if np.diff(np.searchsorted(stamps, [s["first"], s["last"] + 1])).any()
        ]
        size = max(1, _SEGMENT_BYTES // value.data[0].nbytes)
        for start in range(int(np.searchsorted(stamps, earlier["clock"])), len(slots), size):
            part = slots[start : start + size]
            name = f"{uuid.uuid4().hex}.zip"
            rows = {"slots": part, "data": value.data[part]}
            states.save(self._folder / "segments" / name, rows, version=VERSION)
            segments.append({"name": name, "first": int(stamps[start]), "last": int(value.stamps[part[-1]])})
        logs[key] = {"clock": value.clock, _SEGMENTS: segments}
        return logs[key]

    def _open_rows(self, value: Any, key: str, logs: dict[str, dict[str, Any]]) -> Any:
        if not isinstance(value, dict):
            return value
        if _SEGMENTS not in value:
            return {name: self._open_rows(item, f"{key}/{name}", logs) for name, item in value.items()}
        logs[key] = value
        return self._rows(value[_SEGMENTS])

    def _rows(self, segments: list[dict[str, Any]]) -> Iterator[dict[str, np.ndarray]]:
        return (self._read_segment(segment["name"]) for segment in segments)

    def _read_segment(self, name: str) -> dict[str, np.ndarray]:
        return states.load(self._folder / "segments" / Path(name).name, version=VERSION)

    def _prune(self, newest: Path) -> None:
        # Checkpoints after the newest are damaged ones that a resume passed over.
        kept = [path for path in self.paths() if path <= newest][-self._keep :]
        for path in set(self.paths()) - set(kept):
            path.unlink()
        self._segments_of = {path: self._segments_of.get(path) or self._named_in(path) for path in kept}
        wanted = set().union(*self._segments_of.values())
        for path in (self._folder / "segments").glob(f"{'[0-9a-f]' * 32}.zip"):
            if path.name not in wanted:
                path.unlink()

    def _named_in(self, path: Path) -> set[str]:
        logs: dict[str, dict[str, Any]] = {}
        if path not in self._segments_of:
            with contextlib.suppress(states.DamagedFileError):
                self._open_rows(states.load(path, version=VERSION), "", logs)
        return _names(logs)


def _names(logs: dict[str, dict[str, Any]]) -> set[str]:
    return {segment["name"] for log in logs.values() for segment in log[_SEGMENTS]}
