"""Forks stand in for new interpreters, so that every learner has the patches of its test."""

import gc
import os
import signal
import traceback
import warnings

from rltrain.accelerate import cpu_service
from rltrain.training.crew.hosts import LOOPBACK


def fork(work):
    """Returns the pid of a process that calls `work`, and ends with 1 if that raises."""
    with warnings.catch_warnings(action="ignore"):
        if pid := os.fork():
            return pid
    try:
        gc.freeze()
        cpu_service._services.clear()  # their threads have stayed behind
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class Forks:
    address = LOOPBACK

    def __init__(self, folder=None):
        self.pids = []

    def start(self, work, learners):
        self.pids += [fork(lambda rank=rank: work(rank, rank, LOOPBACK)) for rank in range(1, learners)]

    def ended(self):
        gone = (pid for pid in self.pids if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        return next(gone, None) and "A fork has ended"

    def close(self, seconds):
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
