"""Writes `metrics.jsonl`, one JSON object for each row."""

import json
import math
from collections.abc import Mapping

from rltrain import Run

METRICS_FILE = "metrics.jsonl"


class JsonlLogger:
    def __init__(self, config: object, run: Run) -> None:
        self._file = (run.directory / METRICS_FILE).open("a", buffering=1)

    def log(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN.
        self._file.write(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}) + "\n")

    def close(self) -> None:
        self._file.close()
