"""A forked copy of this process that serves calls. Only a platform with `os.fork` may make one."""

import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from rltrain import UserError, global_generators

_SPIN_SECONDS = 5e-4  # outlasts the policy's turn, and leaves the core to the update
_LONGEST_REST = 127  # messages
_CLOSE_SECONDS = 5.0


class Fork:
    """`serve(*message)` runs in the copy for each `send`, and `finish` when it is closed."""

    def __init__(self, serve: Callable[..., Any], finish: Callable[[], None], seed: int) -> None:
        self._socket, theirs = socket.socketpair()
        parent = os.getpid()
        _flush()
        with theirs:
            pid = os.fork()
            if not pid:
                try:
                    _detach(parent, theirs.fileno())
                    with global_generators(seed):  # or every copy would draw the same numbers
                        _serve(_Channel(theirs), serve)
                        finish()
                except BaseException:
                    traceback.print_exc()
                finally:
                    with contextlib.suppress(Exception):
                        _flush()
                    os._exit(0)
        self._process, self._channel = psutil.Process(pid), _Channel(self._socket)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a death
            self._channel.connection.send_bytes(message)

    def receive(self) -> Any:
        """The result, or the exception, which is left to the caller to raise once every copy has answered."""
        try:
            return pickle.loads(self._channel.receive())
        except EOFError, OSError:
            code = self._process.wait()
            how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
            return UserError(
                f"A process that stepped some of the envs has died ({how}). Resume the run from its last checkpoint, "
                "with env.processes=1 if that happens again."
            )

    def close(self) -> None:
        with self._socket, self._channel.connection, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(_CLOSE_SECONDS)
        except psutil.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _Channel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self.connection, self._poll = Connection(os.dup(end.fileno())), select.poll()
        self._poll.register(self.connection, select.POLLIN)
        self._rest = self._backoff = 0

    def receive(self) -> bytes:
        """Waking a process can take as long as its step, so it spins first. Ever more rarely if that is in vain, as
        when the sender is waiting for this very core."""
        self._rest -= 1
        if self._rest < 0 and not self._poll.poll(0):
            until = time.perf_counter() + _SPIN_SECONDS
            while not (ready := self._poll.poll(0)) and time.perf_counter() < until:
                pass
            self._rest, self._backoff = (0, 0) if ready else (self._backoff, min(2 * self._backoff + 1, _LONGEST_REST))
        return self.connection.recv_bytes()


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _detach(parent: int, own: int) -> None:
    gc.freeze()  # the parent's garbage has finalisers, such as those that remove scratch folders
    for number in (signal.SIGINT, signal.SIGTERM):  # they reach a whole job, and the trainer needs its envs to save
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads are not copied
    # No lock or pipe may be held open from here. A folder in its place fails every use, and keeps the number taken.
    files = {file.fd for file in psutil.Process().open_files() if not file.path.endswith(".lock")}
    folder = os.open("/", os.O_RDONLY)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, own, folder, *files}:
        os.dup2(folder, descriptor, inheritable=False)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    """A copy that is stuck in an env would never see its socket close."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(channel: _Channel, serve: Callable[..., Any]) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = channel.receive()
            try:
                reply = dumps(serve(*pickle.loads(message)))
            except Exception as error:
                reply = _report(error)
            channel.connection.send_bytes(reply)


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"What goes to or comes from the envs cannot be sent ({error}). Pass env.processes=1."
        ) from None


def _report(error: Exception) -> bytes:
    """Pickling drops a traceback, and cannot rebuild every exception."""
    note = f"In a process that steps envs:\n{traceback.format_exc().rstrip()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return pickle.dumps(error)
