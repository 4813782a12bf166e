"""The trainer's side of the compiling process, which is started when needed and ends when it has been idle."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

_IDLE_SECONDS = 10.0
# Collecting garbage would take a third of the imports' time. This rltrain may be one that Python would not find.
_MAIN = "import gc, sys; gc.disable(); sys.path += sys.argv[2:]; import rltrain.accelerate.cpu_compiler as c; c.main()"
_lock = threading.Lock()
_services: dict[Path, _Service] = {}


def build(library: Path, job: dict) -> str | None:
    """Wait for a job's library. Returns what went wrong, if anything did."""
    with _lock:
        if library.parent not in _services:
            _services[library.parent] = _Service(library.parent)
        done = _services[library.parent].submit(library, job)
    return done.result()


class _Service:
    def __init__(self, cache: Path) -> None:
        self._cache, self._errors = cache, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._waiting: dict[str, Future[str | None]] = {}
        self._submitted = 0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(cache), str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")},
            start_new_session=True,  # so that Ctrl-C reaches the trainer alone
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def submit(self, library: Path, job: dict) -> Future[str | None]:
        self._submitted += 1
        done = self._waiting[str(library)] = Future()
        with contextlib.suppress(OSError):  # it has died, which `_listen` reports
            print(json.dumps([str(library), job]), file=self._process.stdin, flush=True)
        return done

    def _listen(self) -> None:
        for library, failure in map(json.loads, self._process.stdout or ()):
            self._waiting.pop(library).set_result(failure)
            timer = threading.Timer(_IDLE_SECONDS, self._close_if_idle, [self._submitted])
            timer.daemon = True
            timer.start()
        with _lock, self._errors:
            self._close()
            self._process.wait()
            self._errors.seek(0)
            failure = f"{self._errors.read()}\nThe compiling process ended with status {self._process.returncode}."
            for done in self._waiting.values():
                done.set_result(failure)

    def _close_if_idle(self, submitted: int) -> None:
        with _lock:
            if submitted == self._submitted and not self._waiting:
                self._close()

    def _close(self) -> None:
        if _services.get(self._cache) is self:
            del _services[self._cache]
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
