"""Single envs that move to forked processes, in shares that step in lockstep."""

import contextlib
import functools
import itertools
import logging
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain import UserError, derive_seed
from rltrain.protocols import Arrivals
from rltrain.trees import Tree, assign, tree_map
from rltrain_plugins.envs import cores, forks
from rltrain_plugins.envs.looping import Ending, LoopingEnv

_SPREAD_SECONDS = 0.2
_NOTICE_SECONDS = 5.0  # long enough for the estimate to include updates
_STEP = forks.dumps(("_step_shared",))


class SpreadingEnv(LoopingEnv):
    """`processes` forces a number. Without it, the envs spread when that pays, unless there is an `obstacle`."""

    def __init__(self, envs: Sequence[gym.Env], *, processes: int | None, obstacle: str | None, **options: Any) -> None:
        if processes and not hasattr(os, "fork"):
            raise UserError(f"env.processes={processes} needs Linux or macOS. Pass env.processes=1, or run under WSL.")
        super().__init__(envs, **options)
        self._forced, self._obstacle = processes, obstacle
        if not _forks_safely():
            self._obstacle = "this system cannot fork safely"
        self._meter: cores.Meter | None = None
        self._forks: list[forks.Fork] = []
        self._settled, self._seed = False, 0

    def reset(self, seed: int) -> Sequence[Arrivals]:
        self._seed = seed
        return super().reset(seed)

    def step(self, actions: Sequence[Tree]) -> Sequence[Arrivals]:
        if self._forced and not self._settled:
            self._spread(min(self._forced, len(self.envs)), actions[0])
        if self._settled:
            return super().step(actions)
        self._meter = self._meter or cores.Meter(len(self.envs), _NOTICE_SECONDS if self._obstacle else _SPREAD_SECONDS)
        start = self._meter.begin()
        arrivals = super().step(actions)
        if offer := self._meter.add(start):
            self._take(offer, actions[0])
        return arrivals

    def _take(self, offer: cores.Offer, example: Tree) -> None:
        log, count, self._settled = logging.getLogger("rltrain"), offer.processes, True
        if not self._obstacle:
            with contextlib.suppress(OSError):  # the system has no process to spare
                self._spread(count, example)
                log.info("The envs now step in %d processes, which changes no number.", count)
            return
        override = f"runner=subprocess runner.workers={count}"
        log.warning(
            "Stepping the envs takes %.0f%% of the time while cores are idle, and they stay in one process since %s. "
            "With %s, training would be about %.1fx as fast. env.processes=1 ends this notice.",
            100 * offer.share,
            self._obstacle,
            f"env.processes={count} or {override}" if _forks_safely() else f"{override} (on Linux or macOS)",
            offer.gain,
        )

    def _spread(self, processes: int, example: Tree) -> None:
        self._settled, now, count = True, self._now, len(self.envs)
        obs, rewards, self._batch = tree_map(_shared, (now.obs, now.rewards, example))
        self._final_obs, self._lengths = tree_map(_shared, (self._final_obs, self._lengths))
        self._now = now._replace(obs=obs, rewards=rewards)
        # From the last, so that this process keeps whatever has not been handed over if a fork fails.
        for first in (count * i // processes for i in range(processes - 1, 0, -1)):
            rows = range(first, self._rows.stop)
            serve, finish = functools.partial(self._serve, rows), functools.partial(self._serve, rows, "_close_rows")
            self._forks.insert(0, forks.Fork(serve, finish, derive_seed(self._seed, self.env_steps, first)))
            self._rows = range(first)

    def _serve(self, rows: range, method: str, *args: Any) -> Any:
        """In a fork, which has a copy of this object."""
        self._rows = rows
        result = getattr(self, method)(*args)
        return result, rows.start, self._infos[rows.start : rows.stop] if self._now.infos is not None else ()

    def _step_shared(self) -> list[Ending]:
        return self._step_rows(tree_map(np.ndarray.copy, self._batch))  # an env may keep its action

    def _everywhere(self, method: str, *args: Any) -> list[Any]:
        if not self._forks:
            return super()._everywhere(method, *args)
        if method == "_step_rows":
            assign(self._batch, ..., args[0])
        message = _STEP if method == "_step_rows" else forks.dumps((method, *args))
        for fork in self._forks:
            fork.send(message)
        try:
            own = super()._everywhere(method, *args)
        except Exception:
            for fork in self._forks:  # a checkpoint may follow
                fork.receive()
            raise
        results = [own]
        for reply in [fork.receive() for fork in self._forks]:
            if isinstance(reply, Exception):
                raise reply
            result, first, infos = reply
            results.append(result)
            self._infos[first : first + len(infos)] = infos
        return list(itertools.chain.from_iterable(results))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._forks:
                stack.callback(self._forks.pop().close)
            super().close()


def _forks_safely() -> bool:
    return sys.platform == "linux" and hasattr(os, "fork")  # macOS's own libraries may not survive a fork


def _shared(array: np.ndarray) -> np.ndarray:
    copy = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, max(1, array.nbytes)))
    copy[...] = array
    return copy
