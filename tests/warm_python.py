"""Starts the tests' workers, learners and commands as forks of an interpreter that has imported torch, on Linux.

That import is most of what such a process costs. rltrain itself is imported anew in each, and whatever they start in
turn is a new interpreter.
"""

import ctypes
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading

_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


class Popen(subprocess.Popen):
    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        if preexec_fn or not _imports_torch(args):
            super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
            return
        pipes, new_session, group = rest[3:9], *rest[-2:]
        streams = dict(enumerate([pipes[0], pipes[3], pipes[5]]))
        files = {number: number if given < 0 else given for number, given in streams.items()} | {n: n for n in pass_fds}
        job = [*map(str, args[1:])], cwd or os.getcwd(), dict(env or os.environ), [*files], new_session, group
        with _lock:  # this process adopts the orphaned fork, and can then wait for it as for any child
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            socket.send_fds(self.template, [pickle.dumps(job)], [*files.values()])
            self.pid, self._child_created = int(self.template.recv(16)), True
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        self._close_pipe_fds(*pipes)


def _imports_torch(args):
    match args:
        case [sys.executable, "-m", "rltrain", *_] | [sys.executable, "-P", "-u", "-c", *_]:
            return True
    return False


def install():
    """The interpreter ends when this process does, which closes its input."""
    Popen.template, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        as_input = (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
        os.posix_spawn(sys.executable, [sys.executable, "-P", __file__], os.environ, file_actions=[as_input])
    subprocess.Popen = Popen


def _next_job():
    """Returns only in a fork, which has the job's files and process group."""
    requests = socket.socket(fileno=os.dup(0))
    while (request := socket.recv_fds(requests, 1 << 20, 8))[0]:
        (arguments, cwd, env, numbers, new_session, group), files = pickle.loads(request[0]), request[1]
        told, tell = os.pipe()
        if not (parent := os.fork()):
            if os.fork():
                os._exit(0)
            if new_session:
                os.setsid()
            elif group >= 0:
                os.setpgid(0, group)
            os.write(tell, b"%d" % os.getpid())
            spare = [fcntl.fcntl(file, fcntl.F_DUPFD, 1 + max(*numbers, *files, tell)) for file in files]
            for file in (*files, told, tell, requests.detach()):
                os.close(file)
            for file, number in zip(spare, numbers, strict=True):
                os.dup2(file, number)
                os.close(file)
            return arguments, cwd, env
        os.waitpid(parent, 0)
        requests.send(os.read(told, 16))
        for file in (*files, told, tell):
            os.close(file)
    sys.exit()


if __name__ == "__main__":
    import fcntl
    import gc

    import gymnasium  # noqa: F401
    import numpy as np
    import torch

    gc.freeze()
    arguments, cwd, env = _next_job()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    np.random.seed()
    if threads := env.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
    if arguments[0] == "-m":
        sys.argv, sys.path = arguments[1:], [os.getcwd(), *sys.path]
        runpy.run_module("rltrain", run_name="__main__", alter_sys=True)
    else:
        sys.argv = ["-c", *arguments[4:]]
        exec(arguments[3], {"__name__": "__main__"})
