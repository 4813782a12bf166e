"""Ctrl-C and SIGTERM end a run at the close of its iteration, where it can be saved."""

import contextlib
import logging
from collections.abc import Iterator

from rltrain.support.signals import leave, on_stop_signals
from rltrain.training.run import Run

INTERRUPTED = "interrupted"


@contextlib.contextmanager
def deferred_signals(run: Run) -> Iterator[None]:
    """The signal takes effect after the block. A second one takes effect at once."""
    received: list[int] = []

    def on_signal(number: int) -> None:
        if received:
            leave(number)
        received.append(number)
        run.stop(INTERRUPTED)
        logging.getLogger("rltrain").warning("Saving at the end of this iteration. Interrupt again to quit now.")

    with on_stop_signals(on_signal):
        yield
    if received:
        leave(received[0])
