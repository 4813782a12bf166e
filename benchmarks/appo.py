"""APPO's benchmarks: `python benchmarks/appo.py [--tiny] [CASE...]`. Run nothing else meanwhile.

straggler  steps a second with one worker in four ten times slower than the rest, beside PPO. The envs sleep
race       whole-process seconds until 20 episodes of CartPole average 450, beside RLlib's APPO. That has
           ENV_RUNNERS (1) processes that sample, and is stopped after CAP_SECONDS (60)
returns    greedy returns with the defaults, on CartPole and LunarLander (it needs the extra box2d)
"""

import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from run import HERE, measure, peer_python
from scaling import Slow

import rltrain

TINY = "--tiny" in sys.argv
SEEDS = range(1 if TINY else 3)
GOAL, CAP_SECONDS = (30, 10) if TINY else (450, int(os.environ.get("CAP_SECONDS", 60)))
ENV_RUNNERS = int(os.environ.get("ENV_RUNNERS", 1))


class Uneven(Slow):
    def __init__(self) -> None:
        super().__init__(asleep=0.005)

    def pid(self) -> int:
        return os.getpid()

    def slow_down(self, pid: int) -> None:
        self.asleep *= 10 if pid == os.getpid() else 1


class Straggling(rltrain.Callback):
    """Slows the last worker, and counts each worker's steps as they reach the learner."""

    def on_start(self, run: rltrain.Run) -> None:
        run.call_envs("slow_down", run.call_envs("pid")[-1])
        (learner,) = run.learners.values()
        self.steps, self.marks, process = np.zeros(4), [], learner.process

        def counted(episodes: rltrain.Episodes) -> None:
            self.steps += np.bincount(episodes.ids >> 40, episodes.lengths, minlength=4)  # an id starts with its worker
            process(episodes)

        learner.process = counted

    def on_iteration_end(self, run: rltrain.Run) -> None:
        self.marks.append((time.perf_counter(), run.env_steps))


def straggler() -> None:
    fixed = [f"env.id={__file__}:Uneven", "runner=subprocess", "runner.workers=4", f"stop.seconds={4 if TINY else 20}"]
    fixed += ["runner.fragment_length=16", "threads=1", "compile=false", "logger=[]", "eval.episodes=0"]
    fixed += ["checkpoint.enabled=false"]
    print("| Setting | Steps/s | Ratio | From the slow worker | Stale steps | Surplus steps | Largest lag |")
    print("|---|---|---|---|---|---|---|")
    rates = []
    for setting in ("algorithm=ppo", "algorithm=ppo runner.overlap=true", "algorithm=appo"):
        with tempfile.TemporaryDirectory() as folder:
            watch = Straggling()
            metrics = rltrain.train([*setting.split(), *fixed, f"hydra.run.dir={folder}"], callbacks=[watch]).metrics
        seconds, steps = np.subtract(watch.marks[-1], watch.marks[0])
        rates.append(steps / seconds)
        counts = [metrics.get("stale_steps", 0), metrics.get("surplus_steps", 0)]
        counts.append(metrics.get("policy_lag_max", metrics["policy_lag"]))
        cells = [f"`{setting}`", f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.1f}x"]
        cells += [f"{watch.steps[-1]:,.0f} of {watch.steps.sum():,.0f}", *(f"{count:,.0f}" for count in counts)]
        print("|", " | ".join(cells), "|", flush=True)


def with_rltrain(*overrides: str) -> tuple[float, dict]:
    """A first run, with nothing compiled yet: its seconds, and its last row with the reason for its end."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "rltrain", "algorithm=appo", *overrides, f"hydra.run.dir={folder}"]
        seconds = measure(command, RLTRAIN_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache).seconds
        row = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
        return seconds, row | {"stop_reason": json.loads(Path(folder, "result.json").read_text())["stop_reason"]}


def summary(row: dict) -> str:
    dropped = f" and {row['surplus_steps'] + row['stale_steps']:,.0f} dropped" if "stale_steps" in row else ""
    return f"{row['train_seconds']:.1f} s of training, {row['env_steps']:,.0f} steps{dropped}"


def race() -> None:
    python, ours, theirs, capped = peer_python("rllib"), [], [], 0
    for seed in SEEDS:
        stops = [f"stop.episode_return={GOAL}", "stop.env_steps=300000", "eval.episodes=0"]
        seconds, row = with_rltrain(f"seed={seed}", *stops)
        ours.append(seconds if row["stop_reason"] == "episode_return" else math.inf)
        peer = measure([python, HERE / "peers/rllib_appo_peer.py", seed, GOAL, CAP_SECONDS, ENV_RUNNERS])
        result = json.loads(peer.output.splitlines()[-1])
        theirs.append(peer.seconds)
        capped += not result["reached"]
        print(f"  seed {seed}: rltrain {ours[-1]:.1f} s, {summary(row)}")
        print(
            f"  seed {seed}: RLlib {peer.seconds:.1f} s, {summary(result)}, return {result['return']:.0f}", flush=True
        )
    mine, other = map(statistics.median, (ours, theirs))
    note = f" or more, since it was stopped short of {GOAL} in {capped} of {len(SEEDS)} runs" * bool(capped)
    print(f"  medians: rltrain {mine:.1f} s, RLlib {other:.1f} s, which is {other / mine:.1f}x as long{note}")


def returns() -> None:
    for env, steps in (("CartPole-v1", 100_000), ("LunarLander-v3", 1_000_000)):
        overrides = [f"env.id={env}", f"stop.env_steps={2000 if TINY else steps}", "eval.episodes=20"]
        for seed in SEEDS:
            seconds, row = with_rltrain(*overrides, f"seed={seed}")
            print(f"  {env}, seed {seed}: {row['eval_return_mean']:.0f} in {seconds:.0f} s, {summary(row)}", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (straggler, race, returns)}
    names = [name for name in sys.argv[1:] if name != "--tiny"] or ["straggler", "race"]
    if unknown := set(names) - set(cases):
        sys.exit(f"Unknown case {', '.join(unknown)}.\n{__doc__}")
    for name in names:
        print(name, flush=True)
        cases[name]()
