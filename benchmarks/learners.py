"""One learner against two, on one thread each, compiled: `python benchmarks/learners.py [--tiny] [CASE...]`.

ppo    Pendulum, two layers of 256, minibatches of 4,096 (the default case)
sac    the same networks, batches of 2,048
small  PPO's defaults on CartPole, whose updates are too short to share

It also prints the parts of the model of steps a second in docs/learners.md.
"""

import collections
import multiprocessing
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import rltrain
from rltrain.accelerate.peers import LOOPBACK, Peers

WIDE = "env.id=Pendulum-v1 model.hidden=[256,256] runner.num_envs=16"
CASES = {
    "ppo": f"{WIDE} runner.num_envs=64 runner.fragment_length=128 algorithm.batch_size=4096 algorithm.epochs=10",
    "sac": f"{WIDE} algorithm=sac runner.fragment_length=1 algorithm.batch_size=2048 algorithm.learning_starts=0",
    "small": "",
}
FIXED = "threads=1 compile=true device=cpu logger=[] eval.episodes=0 checkpoint.enabled=false stop.env_steps=1e9"
TINY = "model.hidden=[16] runner.num_envs=4 runner.fragment_length=16 algorithm.batch_size=32"
WARM_UP, TURNS, SECONDS = 2, 3, 5.0  # iterations; of each number of learners; of each turn


class Stopwatch(rltrain.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.marks, self.spent = seconds, [], collections.Counter()

    def on_start(self, run: rltrain.Run) -> None:
        (learner,) = run.learners.values()
        self.weight_bytes = sum(weight.nbytes for weight in learner.module.parameters() if weight.requires_grad)
        learner.update = self.timed("updates", learner.update)
        learner.observe = self.timed("statistics", learner.observe)
        learner._pipeline.process = self.timed("statistics", learner._pipeline.process)
        learner._statistics.before_learning = self.timed("statistics", learner._statistics.before_learning)

    def timed(self, name: str, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(argument: Any) -> Any:
            start, result = time.perf_counter(), method(argument)
            self.spent[name] += time.perf_counter() - start
            self.episodes = argument if name == "statistics" else self.episodes
            return result

        return call

    def on_iteration_end(self, run: rltrain.Run) -> None:
        spent = [self.spent[name] for name in ("updates", "statistics", "exchanges")]
        self.marks.append(
            [run.seconds, run.env_steps, run.updates, run.timers["sample_seconds"], *spent, time.process_time()]
        )
        if run.iterations >= WARM_UP + 3 and run.seconds - self.marks[WARM_UP - 1][0] > self.seconds:
            run.stop()


def measure(overrides: str, learners: int, seconds: float) -> dict[str, float]:
    watch, call = Stopwatch(seconds), Peers._call

    def counted(*arguments: Any) -> None:
        watch.spent["exchanges"] += 1
        call(*arguments)

    lines = {line.partition("=")[0]: line for line in f"{FIXED} {overrides} learners={learners}".split()}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Peers, "_call", counted):
        rltrain.train([*lines.values(), f"hydra.run.dir={folder}"], callbacks=[watch])
    marks = np.array(watch.marks)
    total, steps, updates, sampling, updating, shared, exchanges, cpu = marks[-1] - marks[WARM_UP - 1]
    iterations = len(marks) - WARM_UP
    return {
        "steps a second": steps / total,
        "the first learner's CPU us a step": 1e6 * cpu / steps,
        "S, steps in an iteration": steps / iterations,
        "U, updates in an iteration": updates / iterations,
        "u, ms for an update": 1e3 * updating / updates,
        "s, us of sampling for a step": 1e6 * sampling / steps,
        "c, us of connectors for a step": 1e6 * shared / steps,
        "r, us of all else for a step": 1e6 * (total - sampling - updating - shared) / steps,
        "b, bytes of a step": len(pickle.dumps(watch.episodes)) / watch.episodes.steps,
        "G, bytes of gradient": watch.weight_bytes,
        "k, exchanges in an iteration": exchanges / iterations,
    }


def exchanges(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    peers = Peers(rank, 2)
    peers.connect(dist.FileStore(store), LOOPBACK)
    for numbers in (1, 2**14, 2**17, 2**20):
        values, times = torch.ones(numbers), []
        for _ in range(200):
            start = time.perf_counter()
            peers.mean(values)
            times.append(time.perf_counter() - start)
        if not rank:
            seconds = statistics.median(times)
            print(f"all_reduce of {4 * numbers:,} B: {1e6 * seconds:,.0f} us, {4e-6 * numbers / seconds:,.1f} MB/s")
    peers.close()


def main(arguments: list[str]) -> None:
    tiny, names = "--tiny" in arguments, [name for name in arguments if name != "--tiny"] or ["ppo"]
    if unknown := set(names) - set(CASES):
        sys.exit(f"Unknown case {', '.join(unknown)}.\n{__doc__}")
    with tempfile.TemporaryDirectory() as folder:
        other = multiprocessing.get_context("spawn").Process(target=exchanges, args=(1, f"{folder}/store"))
        other.start()
        exchanges(0, f"{folder}/store")
        other.join()
    for name in names:
        overrides = f"{CASES[name]} {TINY * tiny}"
        turns = [[measure(overrides, n, 0 if tiny else SECONDS) for n in (1, 2)] for _ in range(1 if tiny else TURNS)]
        print(f"{name}: medians of {len(turns)} turns\n{'':36}{'one learner':>14}{'two':>14}")
        for key in turns[0][0]:
            print(f"  {key:34}", *(f"{statistics.median(turn[i][key] for turn in turns):13,.2f}" for i in (0, 1)))
        gains = sorted(two["steps a second"] / one["steps a second"] for one, two in turns)
        print(f"  two run at {statistics.median(gains):.2f}x one ({gains[0]:.2f} to {gains[-1]:.2f})", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
