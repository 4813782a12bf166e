"""Workers that sample one fragment after another, each at its own pace."""

import threading
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from rltrain_plugins.runners.worker_backlog import Backlog, Fragment
from rltrain_plugins.runners.worker_pool import Errand, Pool, Post, sampling


class StreamingPool(Pool):
    """Each worker has a thread here, which alone touches its post.

    That thread asks for the next fragment, with the newest weights, as soon as one is in. Other requests slip in
    between two fragments, so only the one who asks waits for the slowest worker.
    """

    def __init__(self, *arguments: Any, max_lag: int, **limits: Any) -> None:
        super().__init__(*arguments, **limits)
        workers = len(self._recipe.shares)
        self.backlog = Backlog(workers, max_lag)
        self._threads = [futures.ThreadPoolExecutor(1) for _ in range(workers)]
        self._changed = threading.Condition()
        """Guards the backlog, and what follows."""
        self._idle = set(range(workers))
        self._errors: list[Exception] = []

    def take(self, ticks: int, *, compile: bool, pauses: bool) -> list[Fragment]:
        """Wait for an iteration's fragments. The first call sets the workers going.

        Until the next call, they go on whatever is waiting, unless it `pauses` them while a whole iteration is.
        """
        with self._changed:
            self._job, self._pauses = sampling(ticks, compile), pauses
            while not self._errors:
                taken = self.backlog.take(self._weights.version)
                for index in list(self._idle):
                    self._go_on(index)
                if taken:
                    return taken
                self._changed.wait()
            raise self._errors[0]

    def _go_on(self, index: int) -> None:
        if self._closing or (self._pauses and self.backlog.ready):
            self._idle.add(index)
        else:
            self._idle.discard(index)
            self._threads[index].submit(self._sample, self._posts[index])

    def _sample(self, post: Post) -> None:
        try:
            sample = self._do(post, self._job)
            with self._changed:
                self.backlog.add(Fragment(sample, post.index, post.version))
                self._go_on(post.index)
                if self.backlog.ready:
                    self._changed.notify()
        except Exception as error:
            with self._changed:
                self._errors.append(error)
                self._changed.notify()

    def _do(self, post: Post, job: Errand) -> Any:
        self._begin(post, job)
        return self._wait_for([post])[0]

    def _ask(self, jobs: Sequence[Errand]) -> list[Any]:
        asked = zip(self._threads, self._posts, jobs, strict=True)
        answers = [thread.submit(self._do, post, job) for thread, post, job in asked]
        futures.wait(answers)  # a callback may catch the error of its call, and then counts on the others being done
        return [answer.result() for answer in answers]

    def _drain(self) -> None:
        """Each thread reads its own answers."""

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"totals": dict(self.backlog.totals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.backlog.totals = state["totals"]

    def close(self) -> None:
        """The threads end first, so that none replaces a worker that is being closed."""
        with self._changed:
            self._closing = True
        try:
            for thread in self._threads:
                thread.shutdown(cancel_futures=True)
        finally:
            super().close()
