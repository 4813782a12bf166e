"""The same problems as single Gymnasium envs and as tensor envs: `tensor_envs.py [speed] [returns]`."""

import statistics
import sys
import tempfile
from pathlib import Path

import rltrain

TENSOR = "rltrain_plugins.tensor_envs"
STOCK = f"{Path(__file__).with_name('problems.py')}:StockControl", f"{TENSOR}:StockControl"
WIDE = "runner.num_envs=1024 runner.fragment_length=16 algorithm.batch_size=4096 algorithm.epochs=2 compile=true"
LEARNED = {
    "algorithm=ppo stop.env_steps=1e5": [
        ("CartPole-v1", f"{TENSOR}:CartPole"),
        ("Pendulum-v1", f"{TENSOR}:Pendulum"),
        STOCK,
    ],
    "algorithm=dqn": [("CartPole-v1", f"{TENSOR}:CartPole")],
    "algorithm=sac": [("Pendulum-v1", f"{TENSOR}:Pendulum")],
}


class Clock(rltrain.Callback):
    def __init__(self) -> None:
        self.marks: list[tuple[int, float]] = []

    def on_iteration_end(self, run: rltrain.Run) -> None:
        self.marks.append((run.env_steps, run.seconds))


def train(overrides: str) -> tuple[float, float]:
    """Steps a second after the first quarter, and the return."""
    with tempfile.TemporaryDirectory() as folder:
        given = [*overrides.split(), "logger=[]", "eval.episodes=50", f"hydra.run.dir={folder}"]
        result = rltrain.train(given, callbacks=[clock := Clock()])
    (first, start), (last, end) = clock.marks[len(clock.marks) // 4], clock.marks[-1]
    return (last - first) / (end - start), result.eval_return_mean


def speed() -> None:
    turns = [[train(f"env.id={env} {WIDE} stop.env_steps=2e6 seed={seed}") for env in STOCK] for seed in range(3)]
    for env, runs in zip(STOCK, zip(*turns, strict=True), strict=True):
        rate, score = map(statistics.median, zip(*runs, strict=True))
        print(f"{Path(env).name}: {rate:,.0f} steps/s, return {score:,.0f}", flush=True)


def returns() -> None:
    for settings, pairs in LEARNED.items():
        for env in (env for pair in pairs for env in pair):
            scores = [round(train(f"env.id={env} {settings} threads=1 seed={seed}")[1]) for seed in range(3)]
            print(f"{settings} {Path(env).name}: {scores}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "returns"):
        {"speed": speed, "returns": returns}[name]()
