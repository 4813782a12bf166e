"""`runner=ray`: workers are Ray actors, on a Ray of the run's own or on a cluster."""

import contextlib
import ipaddress
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil

from rltrain import UserError, global_generators, setting
from rltrain.errors import require
from rltrain_plugins.runners import worker_reaper
from rltrain_plugins.runners.ray_learners import RayHosts, in_a_learner
from rltrain_plugins.runners.worker import Worker
from rltrain_plugins.runners.worker_pool import Link, Transport
from rltrain_plugins.runners.worker_runner import WorkerRunner, WorkersConfig

_CONNECT_SECONDS = 10
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HINT = "Give the HOST:PORT that `ray start --head` printed, or leave runner.address out to start a local Ray."


@dataclass(kw_only=True)
class RayConfig(WorkersConfig):
    address: str | None = setting(None, "HOST:PORT of a cluster's head; by default a local Ray is started")


class RayRunner(WorkerRunner):
    config: RayConfig

    def connect(self) -> Transport:
        return _Cluster(self.config.address, self.workers)

    def hosts(self) -> RayHosts:
        """Where the other learners run."""
        return RayHosts(require("ray", extra="ray"))


class _Cluster:
    """A program that has called `ray.init` itself keeps its connection."""

    def __init__(self, address: str | None, workers: int) -> None:
        self._ray = ray = require("ray", extra="ray")
        self._open = contextlib.ExitStack()
        if not ray.is_initialized():
            with _process_left_as_it_was():
                _join(ray, address) if address else _start(ray, workers, self._open)
            self._open.callback(ray.shutdown, wait_for_processes=True)
        elif address and not in_a_learner() and address != (current := ray.get_runtime_context().gcs_address):
            raise UserError(f"This program is already connected to the Ray at {current}. Leave runner.address out.")
        self._actor_class = ray.remote(Worker)
        # A learner that Ray has placed must not race the others for the free CPUs.
        self._free_cpus = 0 if in_a_learner() else int(ray.available_resources().get("CPU", 0))

    def launch(self, *, replacement: bool) -> Link:
        """A worker reserves a CPU while there are any, but never waits for one: its node may be gone for good."""
        self._free_cpus -= 1
        cpus = int(self._free_cpus >= 0 and not replacement)
        return _Actor(self._ray, self._actor_class.options(num_cpus=cpus, scheduling_strategy="SPREAD").remote())

    def share(self, weights: bytes) -> Any:
        """The object store sends it once to each node."""
        return self._ray.put(weights)

    def close(self) -> None:
        self._open.close()


class _Actor:
    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray, self._handle = ray, handle

    def request(self, request: bytes, weights: Any) -> Future[bytes]:
        self._reply = self._handle.handle.remote(request, weights)  # Ray may drop a result that has no reference
        return self._reply.future()

    def kill(self) -> None:
        self._ray.kill(self._handle)


def _start(ray: Any, cpus: int, stack: contextlib.ExitStack) -> None:
    others = psutil.Process().children()
    with on_loopback(ray):
        ray.init("local", num_cpus=cpus, num_gpus=0, include_dashboard=False, logging_level=logging.ERROR)
    pids = [str(child.pid) for child in psutil.Process().children() if child not in others]
    command = [sys.executable, "-P", worker_reaper.__file__, *pids]
    stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))


def _join(ray: Any, address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UserError(f"runner.address={address} is not a host and a port. {_HINT}")
    try:
        # Left to itself, Ray retries for many minutes.
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as probe:
            local = ipaddress.ip_address(probe.getpeername()[0]).is_loopback
            probe.sendall(_HTTP2_GREETING)
            if probe.recv(1) >= b" ":  # gRPC answers in binary; a dashboard's port, say, in text
                raise ConnectionError("another kind of server does")
        with (
            on_loopback(ray) if local else contextlib.nullcontext(),
            mock.patch.dict(os.environ, RAY_gcs_server_port_wait_time_s="2"),
        ):
            ray.init(address, logging_level=logging.ERROR)
    except OSError as error:
        raise UserError(f"No Ray cluster answers at runner.address={address} ({error}). {_HINT}") from None
    except ray.exceptions.AuthenticationError as error:
        raise UserError(f"The Ray cluster at runner.address={address} wants its token. {error}") from None


@contextlib.contextmanager
def on_loopback(ray: Any) -> Iterator[None]:
    """A Ray that starts in this block listens on 127.0.0.1 alone, and contacts nobody."""
    # Unless clusters are off, Ray swaps 127.0.0.1 for the address from which it would reach a public DNS server.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),  # this process has read it already
        # Even with the dashboard and usage statistics off, the API server asks cloud metadata services where it is.
        # No setting stops that, and nothing here needs the server.
        mock.patch.object(ray._private.node.Node, "start_api_server"),
    ):
        yield


@contextlib.contextmanager
def _process_left_as_it_was() -> Iterator[None]:
    """`ray.init` takes over SIGTERM, and draws ports from the global generator, which the run has seeded."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with global_generators(secrets.randbits(32)):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
