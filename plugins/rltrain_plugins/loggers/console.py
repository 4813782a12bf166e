"""A progress bar with the return, the rate and the time left."""

import sys
import threading
from collections.abc import Mapping

from tqdm import tqdm

from rltrain import Logger, Run

# Its own lock is one between processes, which starts a process to track it.
tqdm.set_lock(threading.RLock())


class ConsoleLogger(Logger):
    def __init__(self, config: object, run: Run) -> None:
        self._run = run
        self._bar = tqdm(
            total=1.0,
            initial=run.progress,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc} [{elapsed}, {remaining} left]",
            desc="starting",
            mininterval=0.2 if sys.stderr.isatty() else 10,  # a log file keeps every refresh
            miniters=0,
        )
        self._earlier = (run.steps, run.seconds)
        self._rate = 0.0

    def log(self, metrics: Mapping[str, float]) -> None:
        run, (steps, seconds) = self._run, self._earlier
        if run.seconds - seconds >= 0.5 or (run.seconds > seconds and not self._rate):
            self._rate, self._earlier = (run.steps - steps) / (run.seconds - seconds), (run.steps, run.seconds)
        unit = "steps" if run.online else "updates"
        parts = [f"{run.steps:,} {unit}", f"{self._rate:,.0f} {unit}/s"]
        for label, name in (("return", "episode_return_mean"), ("eval", "eval_return_mean")):
            parts += [f"{label} {run.metrics[name]:.4g}"] if name in run.metrics else []
        self._bar.set_description_str(", ".join(parts), refresh=False)
        self._bar.update(run.progress - self._bar.n)

    def close(self) -> None:
        self._bar.close()
