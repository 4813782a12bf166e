"""Measures whether more processes would step the envs faster, and whether there are cores for them."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_SHORTEST_TICK = 2.5e-4  # seconds
_EXCHANGE = 4e-5  # seconds that each further process adds to a tick
_FEWEST_TICKS, _MOST_PROCESSES = 8, 16
_LEAST_GAIN = 1.2


class Offer(NamedTuple):
    processes: int
    share: float
    """Of the wall time, which stepping the envs takes now."""
    gain: float
    """The factor by which the whole run would speed up."""


class Meter:
    """Judges one window of `seconds` after another."""

    def __init__(self, envs: int, seconds: float) -> None:
        self._envs, self._seconds, self._slow = envs, seconds, True
        self._open()

    def _open(self) -> None:
        self._start, self._spare = time.perf_counter(), spare_seconds()
        self._ticks, self._stepping, self._crowded = 0, 0.0, 0.0

    def begin(self) -> float:
        """Before a tick of all the envs. Returns what `add` takes after it."""
        self._crowded -= other_threads_seconds() if self._slow else 0  # a short tick would notice these calls
        return time.perf_counter()

    def add(self, start: float) -> Offer | None:
        end = time.perf_counter()
        self._crowded += other_threads_seconds() if self._slow else 0
        self._ticks, self._stepping, wall = self._ticks + 1, self._stepping + end - start, end - self._start
        self._slow = end - start >= _SHORTEST_TICK
        if wall < self._seconds or self._ticks < _FEWEST_TICKS:
            return None
        spare, tick, share = self._spare, self._stepping / self._ticks, self._stepping / wall
        crowd = self._crowded / self._stepping
        self._open()
        if tick < _SHORTEST_TICK:
            return None
        return offer(self._envs, tick, share, min((self._spare - spare) / wall, quota()) - crowd)


def offer(envs: int, tick: float, share: float, cores: float) -> Offer | None:
    """A core counts if three quarters of it are spare."""
    counts = range(1, max(1, min(envs, _MOST_PROCESSES, int(cores + 0.25))) + 1)
    shorter, processes = min((tick * math.ceil(envs / n) / envs + _EXCHANGE * (n - 1), n) for n in counts)
    gain = 1 / (1 - share + share * shorter / tick)
    return Offer(processes, share, gain) if gain >= _LEAST_GAIN else None


def spare_seconds() -> float:
    """A count of the time in which the cores that this process may use were idle, or its own."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    return time.process_time() + sum(core.idle for number, core in enumerate(times) if number in allowed)


def other_threads_seconds() -> float:
    """A policy that acts on several threads keeps them spinning while the envs step, so their cores are taken."""
    return time.process_time() - time.thread_time()


def quota(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that Linux's control groups allow, in either version."""
    least = math.inf
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no limit is no file, "max" or -1
                text = " ".join((root / controllers / group / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                least = min(least, allowed / period) if allowed > 0 else least
    return least
