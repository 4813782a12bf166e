"""Makes a job whose process is killed fail alone.

The basic launcher would die with it, and joblib would kill its other workers. So each of their processes hands its
jobs to one child, which is replaced if it dies. submitit has a process for each job, but gives up at the first death.
"""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import cloudpickle  # type: ignore[import-untyped]
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus

from rltrain.persistence.trust import is_given, trusting
from rltrain.support.console import show_notices
from rltrain.support.signals import leave

IN_PROCESS = "RLTRAIN_JOBS_IN_PROCESS"
"""The environment variable that keeps jobs in the launcher's own processes, as a debugger needs."""
_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"import {__name__} as child; child.serve()"
)
_POLL_SECONDS, _EXIT_SECONDS = 0.02, 30

_child: subprocess.Popen[bytes] | None = None
_parent: int | None = None


def call(function: Callable[[], object]) -> str | None:
    """Call it in the child. If that dies meanwhile, returns how."""
    global _child
    if _child is None or _child.poll() is not None:
        _child = subprocess.Popen([sys.executable, "-P", "-c", _START, *sys.path], stdin=subprocess.PIPE)
    assert _child.stdin
    with tempfile.TemporaryDirectory(prefix="rltrain-job-") as folder:
        done = os.path.join(folder, "done")  # the child's output is the user's, and only POSIX can pass on a pipe
        work = cloudpickle.dumps((Singleton.get_state(), function))
        try:
            with contextlib.suppress(OSError):
                pickle.dump((sys.path, sys.argv, os.getcwd(), dict(os.environ), is_given(), work, done), _child.stdin)
                _child.stdin.flush()
            while _child.poll() is None and not os.path.exists(done):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    _child.wait(_POLL_SECONDS)
        except BaseException:
            release(seconds=1)  # after a first Ctrl-C, the job has saved by now
            raise
        if os.path.exists(done):
            return None
    code = _child.wait()
    release()
    if code >= 0:
        return f"Its process ended with exit code {code}."
    return f"Its process was killed by signal {-code} ({signal.strsignal(-code)})." + " Did memory run out?" * (
        code == -9
    )


def release(seconds: float = _EXIT_SECONDS) -> None:
    """End the child. It also ends by itself once this process has."""
    global _child
    child, _child = _child, None
    if child and child.stdin:
        try:
            with contextlib.suppress(OSError):
                child.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
        finally:
            child.kill()
            child.wait()


def is_orphan() -> bool:
    return _parent is not None and os.getppid() != _parent


def serve() -> None:
    global _parent
    _parent, requests = os.getppid(), os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a job that reads its input would take the requests
    signal.signal(signal.SIGTERM, lambda number, _: leave(number))
    gc.set_threshold(50_000)
    show_notices()
    while requests.peek(1):
        sys.path[:], sys.argv[:], cwd, environment, trust, work, done = pickle.load(requests)
        os.chdir(cwd)
        os.environ.update(environment)
        state, function = pickle.loads(work)
        Singleton.set_state(state)
        with trusting(trust):
            function()
        sys.stdout.flush()
        with contextlib.suppress(FileNotFoundError):
            open(done, "x").close()
    gc.freeze()


@contextlib.contextmanager
def lenient_submitit(on_death: Callable[[list[str], int, str], None]) -> Iterator[None]:
    """`on_death` gets a dead job's overrides, Hydra's number for it, and the cause. The launcher then waits on."""
    from submitit import Job
    from submitit.core.utils import UncompletedJobError

    results = Job.results

    def leniently(job: Job[Any]) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError:
            overrides, _, number, *_ = job.submission().args
            on_death(overrides, number, f"Its process was killed, or ended early. See {job.paths.stderr}")
            return [JobReturn(status=JobStatus.COMPLETED)]

    with mock.patch.object(Job, "results", leniently):
        yield
