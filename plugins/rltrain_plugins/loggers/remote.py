"""What loggers for other programs share: their client runs in a thread, so that its outage costs training nothing."""

import collections
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rltrain import Logger, Run, UserError, setting

LoggedRow = tuple[int, dict[str, float]]
"""The env steps (the updates, in an offline run) and the metrics."""

_BACKLOG = 100_000  # rows kept through an outage; then the oldest go
_BATCH = 100
_LONGEST_PAUSE = 60.0
_FIRST_ANSWER_SECONDS = 10.0


@dataclass(kw_only=True)
class RemoteConfig:
    timeout: float = setting(30.0, "Seconds to wait for the last rows to be delivered when the run ends", above=0)


class RemoteLogger(Logger):
    """Subclasses write `connect`, `send` and `finish`. The thread calls the first two again until they succeed.

    A `UserError` from `connect` is a mistake that no waiting mends, and ends the run.
    """

    can_refuse = False
    """Whether `connect` may raise such an error, so that the run should give it a moment before it starts."""

    def __init__(self, config: RemoteConfig, run: Run) -> None:
        self.config: Any = config
        self.run = run
        self.settings = run.settings
        names = [part.plugin.name for part in run.config.logger if part.config is config]
        self.own_settings: dict[str, Any] = self.settings["logger"][names[0]] if names else vars(config)
        """What may be published of `config`: it has references in place of secrets."""
        self.first_step = run.steps
        self.sweep: str | None = run.provenance["sweep"]
        self.run_name = " ".join([run.directory.name, *run.provenance["overrides"]])
        self._rows: collections.deque[LoggedRow] = collections.deque(maxlen=_BACKLOG)
        self._closing, self._warned, self._abandoned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._work, name=type(self).__name__, daemon=True)
        self._tried = threading.Event()
        self._mistake: UserError | None = None
        self._thread.start()
        self._tried.wait(min(_FIRST_ANSWER_SECONDS, config.timeout / 3) if self.can_refuse else 0)
        if self._mistake:
            raise self._mistake

    def connect(self) -> None:
        raise NotImplementedError

    def send(self, rows: Sequence[LoggedRow]) -> None:
        raise NotImplementedError

    def finish(self, *, completed: bool) -> None:
        """`completed` is false for a run that was interrupted or that failed."""
        raise NotImplementedError

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._mistake:
            raise self._mistake
        self._rows.append((self.run.steps, dict(metrics)))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self.config.timeout)
        if self._thread.is_alive():
            self.warn(f"gave no answer within {self.config.timeout:g} s, so it may lack some of this run's rows.")
            self._abandoned = True

    def warn(self, message: str) -> None:
        logging.getLogger("rltrain").warning("%s %s", type(self).__name__.removesuffix("Logger"), message)

    def _work(self) -> None:
        connected, pause = False, 1.0
        unsent: list[LoggedRow] = []
        while True:
            last_try = self._closing.is_set()
            try:
                if not connected:
                    self.connect()
                    connected = True
                    self._tried.set()
                while unsent or self._rows:
                    unsent = unsent or [self._rows.popleft() for _ in range(min(len(self._rows), _BATCH))]
                    self.send(unsent)
                    unsent = []
                if last_try:
                    self.finish(completed=self.run.finished)
                    return
                pause = 1.0
            except Exception as error:
                self._mistake = error if isinstance(error, UserError) and not connected else None
                self._tried.set()
                if self._abandoned or self._mistake:
                    return
                reason = f"{type(error).__name__}: {error}"
                if last_try:
                    self.warn(f"lacks {len(unsent) + len(self._rows)} of this run's rows ({reason}).")
                    return
                if not self._warned:
                    self.warn(f"failed ({reason}). Training goes on, and the rows are kept for another try.")
                self._warned, pause = True, min(2 * pause, _LONGEST_PAUSE)
            self._closing.wait(pause)
