"""Ctrl-C and SIGTERM end a run at the close of its iteration, where it can be saved."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from typing import Any

from rltrain.run import Run

INTERRUPTED = "interrupted"


@contextlib.contextmanager
def deferred_signals(run: Run) -> Iterator[None]:
    """The signal takes effect after the block. A second one takes effect at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def on_signal(number: int, frame: Any) -> None:
        if received:
            _leave(number)
        received.append(number)
        run.stop(INTERRUPTED)
        logging.getLogger("rltrain").warning("Saving at the end of this iteration. Interrupt again to quit now.")

    previous = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        _leave(received[0])


def _leave(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
