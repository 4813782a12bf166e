"""Means over finished episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

LABELS = ("env", "agent", "id")
"""What says which episode it is, among the values of finished episodes."""


def summarize(episodes: Mapping[str, np.ndarray], prefix: str) -> dict[str, float]:
    """The mean of each per-episode value, over the episodes that have it."""
    known = {name: values[~np.isnan(values)] for name, values in episodes.items() if name not in LABELS}
    return {f"{prefix}{name}_mean": float(values.mean()) for name, values in known.items() if len(values)}


class EpisodeWindow:
    """The episodes that ended since the last row, and enough earlier ones to make up `size`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.total = 0
        self._fresh = 0
        self._parts: list[Mapping[str, np.ndarray]] = []

    def add(self, finished: Mapping[str, np.ndarray]) -> None:
        self._parts.append(finished)
        self._fresh += len(finished["return"])
        self.total += len(finished["return"])

    def episodes(self) -> dict[str, np.ndarray]:
        keep = max(self.size, self._fresh)
        names = self._parts[0] if self._parts else ()
        merged = {name: np.concatenate([part[name] for part in self._parts])[-keep:] for name in names}
        self._parts = [merged] if merged else []
        return merged

    def take(self) -> dict[str, float]:
        summary = summarize(self.episodes(), "episode_")
        self._fresh = 0
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total, "fresh": self._fresh, "episodes": self.episodes()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total, self._fresh = state["total"], state["fresh"]
        self._parts = [state["episodes"]] if state["episodes"] else []
