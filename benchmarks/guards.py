"""The share of steady training that goes to the guards of compiled code. Run nothing else meanwhile."""

import sys
import tempfile
from time import perf_counter
from unittest import mock

from workloads import WORKLOADS

import rltrain
from rltrain.accelerate import guards

USUAL = ["ppo_wide", "sac", "ppo_lstm", "ppo_small", "ppo_mujoco", "one_env", "dqn", "lunar_dqn_batch_37"]


class Stopwatch(rltrain.Callback):
    """It leaves out the first quarter of a run."""

    start = end = seconds = calls = 0

    def timed(self, function):
        def call():
            start = perf_counter()
            result = function()
            self.seconds += perf_counter() - start
            self.calls += 1
            return result

        return call

    def on_iteration_end(self, run):
        self.end = perf_counter()
        if not self.start and run.progress > 0.25:
            self.start, self.seconds, self.calls = self.end, 0, 0


def share(name: str) -> float:
    workload, watch, idle, joined = WORKLOADS[name], Stopwatch(), Stopwatch(), guards._joined
    for call in [idle.timed(lambda: True)] * 100_000:
        call()
    overrides = workload.shape.overrides() if workload.shape else [f"experiment=bench/{name}"]
    overrides += [f"stop.env_steps={workload.steps}", "eval.episodes=0", "logger=[]"]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(guards, "_joined", lambda tests: watch.timed(joined(tests))),
    ):
        rltrain.train([*overrides, f"hydra.run.dir={folder}"], callbacks=[watch])
    return (watch.seconds - watch.calls * idle.seconds / idle.calls) / (watch.end - watch.start)


if __name__ == "__main__":
    for name in sys.argv[1:] or USUAL:
        print(f"| `{name}` | {share(name):.1%} |", flush=True)
