"""Asks every worker the same thing, and replaces those that die or hang."""

import contextlib
import logging
import pickle
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rltrain import UserError, pickling
from rltrain_plugins.runners.worker import Recipe, Reply
from rltrain_plugins.runners.worker_weights import Weights

_WARM_UP_SECONDS = 300.0  # on top of the timeout, for starting, restoring and compiling
_CLOSE_SECONDS = 3.0
_POLL_SECONDS = 0.25
_MOST_CALLS = 256  # kept for replacements, before a saved state takes their place

log = logging.getLogger("rltrain")


class Link(Protocol):
    """The way to one `Worker`."""

    def request(self, request: bytes, weights: Any) -> futures.Future[bytes]:
        """Call `Worker.handle`, after any earlier requests. The future fails only if the worker is lost."""

    def kill(self) -> None: ...


class Transport(Protocol):
    """All that differs between the runners."""

    def launch(self, *, replacement: bool) -> Link: ...
    def share(self, weights: bytes) -> Any:
        """What to give `Link.request` so that these bytes reach the worker."""

    def close(self) -> None: ...


class Errand(NamedTuple):
    method: str
    arguments: tuple[Any, ...] = ()
    warms_up: bool = False
    """Whether a worker may take long over its first such job."""


def sampling(ticks: int, compile: bool) -> Errand:
    return Errand("sample", (ticks, compile), warms_up=compile)


@dataclass
class Post:
    """A share of the envs, and the worker that has it now."""

    index: int
    link: Link
    life: int = 0
    failures: int = 0
    """In a row."""
    version: int = 0
    warm: set[str] = field(default_factory=set)
    saved_envs: bytes | None = None
    calls: list[bytes] = field(default_factory=list)
    """Those that its envs have had since they were saved."""
    jobs: list[Errand] = field(default_factory=list)
    reply: futures.Future[bytes] = field(default_factory=futures.Future)
    patience: float = 0.0
    result: Any = None


class Pool:
    def __init__(
        self, transport: Transport, recipe: Recipe, weights: Weights, *, timeout: float, max_restarts: int
    ) -> None:
        self._transport, self._recipe, self._weights = transport, recipe, weights
        self._timeout, self._max_restarts = timeout, max_restarts
        self._posts: list[Post] = []
        self._noticed: set[str] = set()
        self._closing = False
        self.received_bytes = 0

    @property
    def restarts(self) -> int:
        return sum(post.life for post in self._posts)

    def start(self) -> None:
        for index in range(len(self._recipe.shares)):
            self._posts.append(Post(index, self._transport.launch(replacement=False)))
        self._ask([self._start_job(post) for post in self._posts])

    def begin_sampling(self, ticks: int, *, compile: bool) -> None:
        for post in self._posts:
            self._begin(post, sampling(ticks, compile))

    def call_envs(self, call: bytes) -> list[Any]:
        results = self._ask([Errand("call_envs", (call,))] * len(self._posts))
        if len(self._posts[0].calls) >= _MOST_CALLS:
            self.state_dict()
        return [result for of_worker in results for result in of_worker]

    def state_dict(self) -> dict[str, Any]:
        self._drain()
        return {"workers": self._ask([Errand("state_dict")] * len(self._posts))}

    def _drain(self) -> None:
        """After one worker's error, the others' answers are still to come."""
        for _ in self._posts:
            with contextlib.suppress(Exception):
                self.finish()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ask([Errand("load_state_dict", (saved,), warms_up=True) for saved in state["workers"]])

    def _start_job(self, post: Post) -> Errand:
        return Errand("start", (self._recipe, post.index, post.life, post.saved_envs, post.calls), warms_up=True)

    def _ask(self, jobs: Sequence[Errand]) -> list[Any]:
        for post, job in zip(self._posts, jobs, strict=True):
            self._begin(post, job)
        return self.finish()

    def _begin(self, post: Post, job: Errand) -> None:
        post.jobs.append(job)
        self._send(post)

    def _send(self, post: Post) -> None:
        job, weights = post.jobs[0], None
        if job.method == "sample":
            with self._weights.lock:
                weights, post.version = self._weights.since(post.version), self._weights.version
        post.patience = self._timeout
        if job.warms_up and job.method not in post.warm:
            post.warm.add(job.method)
            post.patience += _WARM_UP_SECONDS
        post.reply = post.link.request(pickling.dumps((job.method, job.arguments)), weights)

    def finish(self) -> list[Any]:
        """Wait for every worker's answer. They come in the workers' order, whoever was the fastest."""
        return self._wait_for(self._posts)

    def _wait_for(self, posts: Sequence[Post]) -> list[Any]:
        errors = []
        while busy := [post for post in posts if post.jobs]:
            if self._closing:
                raise futures.CancelledError
            began = time.monotonic()
            futures.wait([post.reply for post in busy], _POLL_SECONDS, futures.FIRST_COMPLETED)
            # A longer gap means that the whole job was suspended, which is no fault of a worker's.
            waited = min(time.monotonic() - began, 2 * _POLL_SECONDS)
            for post in busy:
                post.patience -= waited
                if not post.reply.done():
                    if post.patience <= 0:
                        self._replace(post, f"gave no answer within runner.timeout={self._timeout:g} seconds")
                elif lost := post.reply.exception():
                    self._replace(post, f"died ({str(lost).strip().splitlines()[0]})")
                elif error := self._receive(post):
                    errors.append(error)
            # A callback may catch the error of its call and go on, so no answer to that may be left unread.
            if errors and not any(post.jobs and post.jobs[-1].method == "call_envs" for post in posts):
                raise errors[0]
        return [post.result for post in posts]

    def _receive(self, post: Post) -> Exception | None:
        message, job = post.reply.result(), post.jobs.pop(0)
        self.received_bytes += len(message) if job.method == "sample" else 0
        reply: Reply = pickle.loads(message)
        for level, notice in reply.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                log.log(level, "%s", notice)
        if reply.failed:
            post.jobs.clear()
            return reply.value
        if job.method == "call_envs":
            post.calls.append(job.arguments[0])
        elif job.method in ("state_dict", "load_state_dict"):
            state = reply.value or job.arguments[0]
            post.life, post.saved_envs, post.calls = state["life"], pickling.dumps(state["sampler"]["envs"]), []
        if post.jobs:
            self._send(post)
        else:
            post.result, post.failures = reply.value, 0
        return None

    def _replace(self, post: Post, what_happened: str) -> None:
        """The replacement does the whole job again, so nothing half done is ever returned."""
        post.link.kill()
        post.failures += 1
        if post.failures > self._max_restarts:
            raise UserError(
                f"Worker {post.index} {what_happened}, and runner.max_restarts={self._max_restarts} allows no more "
                "replacements in a row. To see what the env does, run it with runner=local."
            )
        log.warning("Worker %d %s. A new one takes over, with new episodes.", post.index, what_happened)
        post.link, post.version, post.warm = self._transport.launch(replacement=True), 0, set()
        post.life += 1
        post.jobs = [self._start_job(post), *(job for job in post.jobs if job.method != "start")]
        self._send(post)

    def close(self) -> None:
        """Envs get a moment to close themselves."""
        try:
            futures.wait(
                [post.link.request(pickling.dumps(("close", ())), None) for post in self._posts], _CLOSE_SECONDS
            )
        finally:
            for post in self._posts:
                post.link.kill()
            self._posts = []
