"""Writes `metrics.jsonl`, one JSON object for each row."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from rltrain import Logger, Run, UserError

METRICS_FILE = "metrics.jsonl"


class JsonlLogger(Logger):
    def __init__(self, config: object, run: Run) -> None:
        if (path := run.directory / METRICS_FILE).is_symlink():
            raise UserError(
                f"{path} is a link, and a resume would cut the file that it points to. Copy that file there."
            )
        self._file = path.open("a", buffering=1, newline="\n")

    def log(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN.
        self._file.write(json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}) + "\n")

    def state_dict(self) -> dict[str, Any]:
        os.fsync(self._file.fileno())
        return {"bytes": os.fstat(self._file.fileno()).st_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Drop the rows since the checkpoint, which the run is about to write again."""
        self._file.truncate(min(state["bytes"], os.fstat(self._file.fileno()).st_size))

    def close(self) -> None:
        self._file.close()
