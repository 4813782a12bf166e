"""`runner=subprocess`: workers are processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

from rltrain_plugins.runners.worker import Worker
from rltrain_plugins.runners.worker_pool import Link, Transport
from rltrain_plugins.runners.worker_runner import WorkerRunner, WorkersConfig

# Kills its process group once its input closes, which the system does however the trainer ends. A thread of the
# worker's could not do that while an env is stuck in native code.
_GUARD = "trap '' HUP INT TERM; read _; kill -s KILL 0"
# Frequent collections would scan torch's objects again and again while it is imported.
_MAIN = f"import gc, sys; gc.set_threshold(50_000); import {__name__} as m; m._serve(int(sys.argv[1]))"


@dataclass(kw_only=True)
class SubprocessConfig(WorkersConfig):
    pass


class SubprocessRunner(WorkerRunner):
    def connect(self) -> Transport:
        return _Processes()


class _Processes:
    def launch(self, *, replacement: bool) -> Link:
        return _Process()

    def share(self, weights: bytes) -> bytes:
        return weights

    def close(self) -> None:
        pass


class _Process:
    """A new interpreter, not a fork (unsafe after threads or CUDA) nor multiprocessing's spawn (which reruns scripts).

    It has its own process group, so Ctrl-C passes it by, and whatever its envs start ends with it.
    """

    def __init__(self) -> None:
        self._guard = subprocess.Popen(["sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._connection = Connection(ours.detach())
        self._courier = ThreadPoolExecutor(1)  # so that a stuck worker blocks a thread, never the trainer

    def request(self, request: bytes, weights: bytes | None) -> Future[bytes]:
        if self._connection.closed:
            lost: Future[bytes] = Future()
            lost.set_exception(ConnectionError("killed"))
            return lost
        return self._courier.submit(self._exchange, request, weights)

    def _exchange(self, request: bytes, weights: bytes | None) -> bytes:
        try:
            self._connection.send_bytes(request)
            self._connection.send_bytes(weights or b"")
            return self._connection.recv_bytes()
        except EOFError, OSError:
            code = self._process.wait()
            raise ConnectionError(signal.strsignal(-code) if code < 0 else f"exit code {code}") from None

    def kill(self) -> None:
        if self._guard.returncode is None:
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self._process.wait()
        self._courier.shutdown()
        self._connection.close()


def _serve(descriptor: int) -> None:
    # A scheduler signals every process of a job, and the trainer needs its workers to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    connection, worker = Connection(descriptor), Worker()
    # The trainer learns of this process's death when the socket closes, so no child of an env's may hold it.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    try:
        while True:
            connection.send_bytes(worker.handle(connection.recv_bytes(), connection.recv_bytes()))
    except EOFError, ConnectionError:
        pass
