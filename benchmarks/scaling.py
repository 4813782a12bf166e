"""How sampling scales with workers: `python benchmarks/scaling.py [CASE...]`. It needs the extras mujoco, ray, atari.

busy     an env that burns 1 ms of CPU a step: two workers of each runner against the local runner
asleep   an env that sleeps 10 ms a step: 16 workers against the local runner
cheetah  HalfCheetah: two workers, which also act, against Gymnasium's AsyncVectorEnv, which is only stepped
costs    bytes and seconds per iteration, and the number of workers at which the learner is the limit
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rltrain

HERE = Path(__file__).resolve()
WARM_UP = 2  # iterations


class Slow(gym.Wrapper):
    def __init__(self, busy: float = 0.0, asleep: float = 0.0) -> None:
        super().__init__(gym.make("CartPole-v1").unwrapped)
        self.busy, self.asleep = busy, asleep

    def step(self, action: Any) -> Any:
        until = time.thread_time() + self.busy
        while time.thread_time() < until:
            pass
        if self.asleep:
            time.sleep(self.asleep)
        return self.env.step(action)


class Stopwatch(rltrain.Callback):
    def __init__(self, iterations: int) -> None:
        super().__init__()
        self.iterations, self.marks = iterations, []

    def on_iteration_end(self, run: rltrain.Run) -> None:
        self.marks.append((run.env_steps, run.timers["sample_seconds"], run.seconds))
        if run.iterations == WARM_UP + self.iterations:
            run.stop()


def measure(*overrides: str, iterations: int = 5) -> dict[str, float]:
    """Medians over PPO's iterations. Sampling includes sending the weights and receiving the fragments."""
    watch = Stopwatch(iterations)
    fixed = ["logger=[]", "eval.episodes=0", "checkpoint.enabled=false", "metrics.every_steps=1", "stop.env_steps=1e9"]
    with tempfile.TemporaryDirectory() as folder:
        result = rltrain.train([*fixed, "threads=1", f"hydra.run.dir={folder}", *overrides], callbacks=[watch])
    steps, sampling, seconds = np.median(np.diff(watch.marks, axis=0)[WARM_UP - 1 :], axis=0)
    return result.metrics | {"rate": steps / sampling, "sampling": sampling, "learning": seconds - sampling}


def compare(baseline: str, rate: float, overrides: list[str], runners: tuple[str, ...], workers: int) -> None:
    print(f"  {baseline}: {rate:,.0f} steps/s", flush=True)
    for runner in runners:
        ours = measure(*overrides, f"runner={runner}", f"runner.workers={workers}")["rate"]
        print(f"  {runner}, {workers} workers: {ours:,.0f} steps/s, {ours / rate:.2f}x", flush=True)


def busy() -> None:
    overrides = [f"env.id={HERE}:Slow", "env.kwargs.busy=0.001", "compile=false"]
    compare("local", measure(*overrides)["rate"], overrides, ("subprocess", "ray"), 2)


def asleep() -> None:
    overrides = [f"env.id={HERE}:Slow", "env.kwargs.asleep=0.01", "compile=false"]
    local = measure(*overrides, "runner.fragment_length=4", iterations=3)["rate"]  # a sleep costs the same in any
    compare("local", local, overrides, ("subprocess",), 16)


def cheetah() -> None:
    envs, rates = gym.make_vec("HalfCheetah-v5", 8, vectorization_mode="async"), []
    envs.reset(seed=0)
    for _ in range(5):
        actions = [envs.action_space.sample() for _ in range(256)]
        start = time.perf_counter()
        for action in actions:
            envs.step(action)
        rates.append(8 * len(actions) / (time.perf_counter() - start))
    envs.close()
    compare("AsyncVectorEnv", statistics.median(rates), ["experiment=bench/ppo_mujoco"], ("subprocess", "ray"), 2)


def costs() -> None:
    """With overlap, more workers stop helping once they sample a fragment in the time that it takes to learn it."""
    workloads = {
        "CartPole": ["experiment=bench/ppo_small"],
        "HalfCheetah": ["experiment=bench/ppo_mujoco"],
        "1 ms a step": [f"env.id={HERE}:Slow", "env.kwargs.busy=0.001", "compile=false"],
        "Pong": ["experiment=bench/ppo_atari", "env.kwargs.num_threads=1", "compile=false"],
    }
    for name, overrides in workloads.items():
        cost = measure(*overrides, "runner=subprocess", "runner.workers=2", iterations=3)
        print(
            f"  {name}: weights {cost['weight_bytes']:,.0f} B, fragments {cost['fragment_bytes']:,.0f} B, "
            f"sampling {cost['sampling']:.4f} s, learning {cost['learning']:.4f} s, "
            f"the learner is the limit from {2 * cost['sampling'] / cost['learning']:.1f} workers",
            flush=True,
        )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (busy, asleep, cheetah, costs)}
    if unknown := set(sys.argv[1:]) - set(cases):
        sys.exit(f"Unknown case {', '.join(unknown)}.\n{__doc__}")
    for name in sys.argv[1:] or cases:
        print(name, flush=True)
        cases[name]()
