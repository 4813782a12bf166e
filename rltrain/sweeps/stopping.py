"""The callbacks by which a sweep ends a run early, so that it can go on later."""

import signal
import time
from collections.abc import Callable

from rltrain.sweeps.folder import PAUSED
from rltrain.training.callbacks import Callback
from rltrain.training.run import Run

_POLL_SECONDS = 0.2  # an iteration can be a single env step, and the question may go to a network disk


class StopWhen(Callback):
    """As Ctrl-C would: saved, and not finished."""

    dispensable = True

    def __init__(self, is_due: Callable[[], bool]) -> None:
        super().__init__()
        self._is_due, self._next_poll = is_due, 0.0

    def on_iteration_end(self, run: Run) -> None:
        if (now := time.monotonic()) >= self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            if self._is_due() and not run.stop_reason:
                signal.raise_signal(signal.SIGINT)


class PauseAt(Callback):
    """At a share of the budget. A run saves before its final evaluation, so that leaves no trace when it goes on."""

    dispensable = True

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = share

    def on_iteration_end(self, run: Run) -> None:
        if self._share <= run.progress < 1:
            run.stop(PAUSED)

    on_start = on_iteration_end
