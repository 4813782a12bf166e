"""A process that ends the given processes, and all that they start, once its input closes.

The system closes that however the trainer ends. Ray's own agents would outlive a killed trainer by a minute.
"""

import contextlib
import select
import signal
import sys

import psutil


def main(pids: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    roots = [psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))]
    family, closed = set(roots), False
    while not closed:
        # Once a parent has died, nothing says whose its children were. psutil tells a reused pid from the first.
        family = {process for process in family if process.is_running()}
        for root in roots:
            with contextlib.suppress(psutil.Error):
                family.update(root.children(recursive=True))
        closed = bool(select.select([sys.stdin], [], [], 1.0)[0])
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main(sys.argv[1:])
