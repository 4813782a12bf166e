"""The learners of one run, as each of them reaches the others through torch.distributed.

The group is the run's own, so a program's default process group is left alone.
"""

import contextlib
import itertools
import json
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rltrain.errors import UserError
from rltrain.support.pickling import dumps

LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(days=7)  # the others wait through the first learner's evaluations, however long
_POLL = timedelta(seconds=0.5)
JOINING = timedelta(minutes=10)
_POLLS_BEFORE_ASKING = 10
_FEW = 2**14  # numbers, which are quicker sent straight to everyone than round a ring


class LearnerLost(UserError):
    pass


class Peers:
    """All learners must make the same calls in the same order. `place` counts among those of one machine."""

    def __init__(self, rank: int, size: int, place: int = 0) -> None:
        self.rank, self.size, self.place = rank, size, place
        self.others = [other for other in range(size) if other != rank]
        self.ended: Callable[[], str | None] = lambda: None
        """Says which learner's process has ended, and how, where that can be seen from here."""
        self.waiting = False
        """Whether a call has been left unfinished. The group cannot close until the others' ends do."""
        self._store: Any = None
        self._host: Any = None
        self._gpu: Any = None
        self._failure: Exception | None = None
        self._calls = 0

    def connect(self, store: Any, address: str | None) -> None:
        """It listens at `address`. Without one, gloo goes by GLOO_SOCKET_IFNAME or the host's name."""
        self._store, deadline = dist.PrefixStore("rltrain", store), time.monotonic() + JOINING.seconds
        self._store.set(f"here {self.rank}", "")
        # gloo's own wait would see neither Ctrl-C nor a process that has died.
        while not self._store.check([f"here {rank}" for rank in self.others]):
            if self.ended():
                raise self._lost()
            if time.monotonic() > deadline:
                raise LearnerLost(f"Not all {self.size} learners came within {JOINING.seconds} s. See their output.")
            time.sleep(0.02)
        self._on_loopback = address == LOOPBACK
        with _gentle_threads():
            gloo: Any = dist.ProcessGroupGloo
            options: Any = JOINING
            if address:
                options = gloo._Options()
                options._devices, options._timeout, options._threads = [gloo.create_device(address)], JOINING, 1
            self._host = gloo(self._store, self.rank, self.size, options)
        self._host._set_default_timeout(_PATIENCE)

    def mean(self, values: Tensor) -> Tensor:
        """Of a vector, which it may overwrite. Every learner gets the very same bits."""
        if values.is_cuda:
            if self._gpu is None:
                if self._on_loopback:
                    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                nccl = dist.ProcessGroupNCCL
                self._gpu = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size, nccl.Options())
            self._gpu.allreduce([values]).wait()
        elif len(values) * self.size <= _FEW:
            values = self.stack(values).sum(0)
        else:
            self._call("allreduce", [values])
        return values.div_(self.size)

    def stack(self, values: Tensor) -> Tensor:
        """Each learner's vector: [learners, n]."""
        return self._swap(values.repeat(self.size, 1))

    def counts(self, count: int) -> list[int]:
        return self._swap(torch.full((self.size,), count)).tolist()

    def post(self, letters: Mapping[int, Any]) -> dict[int, Any]:
        """Send any values, by their receiver's rank. Returns those that came, by their sender's."""
        pickled = {key: dumps(value) for key, value in {id(value): value for value in letters.values()}.items()}
        parts = [pickled[id(letters[rank])] if rank in letters else b"" for rank in range(self.size)]
        sent = list(map(len, parts))
        sizes = self._swap(torch.tensor(sent)).tolist()
        given, received = np.frombuffer(bytearray().join(parts), np.uint8), torch.empty(sum(sizes), dtype=torch.uint8)
        self._call("alltoall_base", received, torch.from_numpy(given), sizes, sent)
        return {rank: pickle.loads(part.numpy().data) for rank, part in enumerate(received.split(sizes)) if len(part)}

    def gather(self, value: Any) -> list[Any]:
        """Each learner's value."""
        values = self.post(dict.fromkeys(self.others, value)) | {self.rank: value}
        return [values[rank] for rank in range(self.size)]

    def fail(self, error: Exception) -> None:
        """Leave this error for the others, who raise it when they miss this learner."""
        if self._store is not None and error is not self._failure:
            is_users = isinstance(error, UserError)
            text = (
                str(error) if is_users else f"Learner {self.rank} failed:\n{''.join(traceback.format_exception(error))}"
            )
            with contextlib.suppress(RuntimeError):
                self._store.compare_set("error", "", json.dumps([is_users, text]))

    def close(self) -> None:
        self._host = self._gpu = self._store = None

    def _swap(self, rows: Tensor) -> Tensor:
        received = torch.empty_like(rows)
        self._call("alltoall_base", received, rows, [], [])
        return received

    def _call(self, name: str, *arguments: Any) -> None:
        if self._failure:
            raise self._failure
        work, self.waiting = getattr(self._host, name)(*arguments), True
        self._calls += 1
        for polls in itertools.count(1):
            was_done = work.is_completed()
            with contextlib.suppress(RuntimeError):  # the wait has run out, or the connection has broken
                work.wait(_POLL)
                self.waiting = False
                return
            if was_done or (self.ended() and not work.is_completed()):
                self.waiting = not was_done
                raise self._lost()
            if polls % _POLLS_BEFORE_ASKING == 0:
                if self._has_error():  # one that fails in mid-call cannot close its connections
                    raise self._lost()
                self._check_in_step(name)

    def _has_error(self) -> bool:
        with contextlib.suppress(RuntimeError):  # the store may have gone with its host
            return self._store.check(["error"])
        return False

    def _check_in_step(self, name: str) -> None:
        """Learners that wait in unlike calls would wait for ever."""
        with contextlib.suppress(RuntimeError):  # the store may have gone with its host
            if self._store.compare_set(f"call {self._calls}", "", name).decode() != name:
                raise UserError(
                    "The learners are out of step. A loss, `update` or `batches` must take the same path in each of "
                    "them, whatever its own rows hold. Use torch.where in place of that branch, or pass learners=1."
                )

    def _lost(self) -> Exception:
        with contextlib.suppress(RuntimeError):  # the store may have gone with its host
            if self._store.check(["error"]):
                is_users, text = json.loads(self._store.get("error"))
                self._failure = UserError(text) if is_users else RuntimeError(text)
        if self._failure is None:
            time.sleep(0.2)  # a process closes its sockets a moment before it has ended
            self._failure = LearnerLost(f"{self.ended() or 'Another learner has ended'}, so the run ends too.")
        return self._failure


@contextlib.contextmanager
def _gentle_threads() -> Iterator[None]:
    """Threads that start in this block do not take the core from the thread that wakes them.

    gloo's spin on a lock that their waker holds. Where all cores are busy, each exchange then takes whole time slices.
    """
    with contextlib.ExitStack() as stack:
        if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
