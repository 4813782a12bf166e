"""Starts the followers: on this machine, unless the runner has `hosts()` of its own."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from rltrain.accelerate.peers import JOINING, LOOPBACK, Peers
from rltrain.errors import UserError
from rltrain.protocols import Runner
from rltrain.training.crew.follower import serve

_CLOSE_SECONDS = 5.0
# Its input closes however the first learner ends. It then removes the store, and kills its own process group.
_GUARD = """trap '' HUP INT TERM; read _; rm -f "$0/store"; rmdir "$0"; kill -s KILL 0"""
# Frequent collections would scan torch's objects again and again while it is imported.
_MAIN = "import gc, pickle, sys; gc.set_threshold(50_000); pickle.load(sys.stdin.buffer)(); gc.freeze()"


class Hosts(Protocol):
    address: str
    """Of this machine, as the others reach it."""

    def start(self, work: Callable[[int, int, str], None], learners: int) -> None:
        """Call `work(rank, place, address)` in a new process for each rank from 1. `place` counts on its machine."""

    def ended(self) -> str | None:
        """Which of them has ended, and how."""

    def close(self, seconds: float) -> None:
        """Kill those that have not ended within this time."""


def start_followers(peers: Peers, runner: Runner, device: str, stack: contextlib.ExitStack) -> None:
    open_store: Callable[[], Any]
    if hasattr(runner, "hosts"):
        hosts: Hosts = runner.hosts()
        store = host_store(hosts.address, 0)
        open_store = functools.partial(dist.TCPStore, hosts.address, store.port)
    else:
        if os.name != "posix":
            raise UserError("Several learners need Linux or macOS. Pass learners=1, or run under WSL.")
        if device != "cpu" and (gpus := torch.cuda.device_count()) < peers.size:
            raise UserError(f"Each learner needs a GPU, and there are {gpus}. Pass learners={gpus}, or device=cpu.")
        hosts = _Followers(folder := tempfile.mkdtemp(prefix="rltrain-"))
        open_store = functools.partial(_file_store, os.path.join(folder, "store"))
        store = open_store()

    def close() -> None:
        """Followers that miss this learner close their envs and end. One that it is waiting for may be stuck."""
        if not peers.waiting:
            peers.close()
        hosts.close(0 if peers.waiting else _CLOSE_SECONDS)
        peers.close()

    stack.callback(close)
    hosts.start(functools.partial(serve, open_store, peers.size), peers.size)
    peers.ended = hosts.ended
    peers.connect(store, hosts.address)


def host_store(address: str, port: int, *, everywhere: bool = False) -> Any:
    """Left to itself, a TCPStore listens on every interface."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = socket.create_server(("" if everywhere else address, port), family=family)
    port = server.getsockname()[1]
    return dist.TCPStore(address, port, None, True, JOINING, wait_for_workers=False, master_listen_fd=server.detach())


def _file_store(path: str) -> Any:
    return dist.FileStore(path)


class _Followers:
    """They have a process group of their own, so Ctrl-C passes them by, and whatever their envs start ends with it."""

    address = LOOPBACK

    def __init__(self, folder: str) -> None:
        self._guard = subprocess.Popen(["sh", "-c", _GUARD, folder], stdin=subprocess.PIPE, process_group=0)
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, work: Callable[[int, int, str], None], learners: int) -> None:
        for rank in range(1, learners):
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN],
                stdin=subprocess.PIPE,
                process_group=self._guard.pid,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
            self._processes.append(process)
            assert process.stdin is not None
            with process.stdin:
                pickle.dump(functools.partial(work, rank, rank, LOOPBACK), process.stdin)

    def ended(self) -> str | None:
        """One that has missed another ends with 0, and comes last."""
        codes = {rank: code for rank, each in enumerate(self._processes, 1) if (code := each.poll()) is not None}
        for rank, code in sorted(codes.items(), key=lambda item: not item[1]):
            return f"Learner {rank} has ended ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
        return None

    def close(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        self._guard.communicate(b"\n")  # a fork of this process may hold its input open
        for process in self._processes:
            process.kill()
            process.wait()
