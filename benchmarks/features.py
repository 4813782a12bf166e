"""Each feature on a small input and on ten times that, from the command line and from Python.

Run nothing else meanwhile. Python's times leave out the imports. A command that Python does not offer has none.
"""

import argparse
import logging
import shlex
import sys
import tempfile
import time
from pathlib import Path

from learning import header, row
from run import HERE, measure

import rltrain

STOCK, CAR = f"env.id={HERE}/problems.py:StockControl", "env.id=MountainCarContinuous-v0"
PENDULUM, RULE = "env.id=Pendulum-v1", f"{HERE}/problems.py:swing_up"
SPREAD = "env=pettingzoo env.id=mpe2:mpe/simple_spread-v4"
REPLAY = "algorithm.learning_starts=100 stop.updates={n}"
SEARCH = f"hydra.sweeper.n_trials=4 {CAR} eval.episodes=1 'algorithm.lr=interval(1e-4,1e-3)' stop.env_steps={{n}}"

# Each has its small size `n`. `out` is a new path, and `log` holds `n` episodes of the rule.
TRAINING = {
    "xqc": (50, f"algorithm=xqc {CAR} {REPLAY}"),
    "rainbow": (100, f"algorithm=rainbow {STOCK} env.kwargs.pallets=true {REPLAY}"),
    "pqn": (5_000, "algorithm=pqn env.id=Taxi-v4 stop.env_steps={n}"),
    "qmix": (50, f"algorithm=qmix {SPREAD} {REPLAY}"),
    "hindsight": (100, f"algorithm=dqn buffer=hindsight env.id=rltrain_plugins.envs.bit_flip:BitFlip {REPLAY}"),
    "rnd": (3_000, f"connector=[rnd] {CAR} stop.env_steps={{n}}"),
    "appo": (3_000, f"algorithm=appo {CAR} stop.env_steps={{n}}"),
    "two learners": (3_000, f"learners=2 {CAR} stop.env_steps={{n}}"),
    "tensor env": (3_000, "env.id=rltrain_plugins.tensor_envs:Pendulum stop.env_steps={n}"),
    "stock callbacks": (
        3_000,
        f"callback=[stop_on_plateau,keep_policy] {CAR} eval.episodes=1 eval.every_steps=3000 stop.env_steps={{n}}",
    ),
    "init_from a rule": (3_000, f"init_from={RULE} {PENDULUM} stop.env_steps={{n}}"),
    "online with a log": (100, f"algorithm=sac {PENDULUM} dataset.path={{log}} stop.updates=100"),
}
COMMANDS = {
    "check": (5_000, f"check {STOCK} --steps {{n}} --seconds 60"),
    "eval of a rule": (20, f"eval {RULE} {PENDULUM} --episodes {{n}}"),
    "record to CSV": (20, f"record {RULE} {PENDULUM} --episodes {{n}} --output {{out}}.csv"),
    "record short episodes": (500, f"record {RULE} {PENDULUM} eval.horizon=10 --episodes {{n}} --output {{out}}"),
    "estimate": (100, f"eval {RULE} dataset.path={{log}} dataset.action_bounds=[-2,2] dataset.time_limit=200"),
    "halving": (4_000, f"-m hydra/sweeper=halving {SEARCH} hydra.sweep.dir={{out}}"),
    "pbt": (4_000, f"-m hydra/sweeper=pbt hydra.sweeper.rounds=2 {SEARCH} hydra.sweep.dir={{out}}"),
}
FEATURES = {
    name: (size, f"logger=[jsonl] eval.episodes=0 hydra.run.dir={{out}} {line}")
    for name, (size, line) in TRAINING.items()
} | COMMANDS


def arguments(line: str, size: int, folder: Path) -> list[str]:
    log = folder / f"{size}.csv"
    if "{log}" in line and not log.exists():
        measure([sys.executable, "-m", "rltrain", "record", RULE, PENDULUM, "--episodes", size, "--output", log])
    return shlex.split(line.format(n=size, log=log, out=Path(tempfile.mkdtemp(dir=folder), "out")))


def from_python(overrides: list[str]) -> str:
    start = time.perf_counter()
    rltrain.train(overrides)
    return f"{time.perf_counter() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    names = parser.parse_args().features
    logging.disable(logging.WARNING)
    header("Feature", "Small size", "Command s", "Peak MB", "Python s")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rltrain.train(f"algorithm=dqn logger=[] stop.updates=1 hydra.run.dir={folder}/imports")
        for name in names:
            size, line = FEATURES[name]
            sizes = size, 10 * size
            runs = [measure([sys.executable, "-m", "rltrain", *arguments(line, n, folder)]) for n in sizes]
            calls = [from_python(arguments(line, n, folder)) for n in sizes if name in TRAINING]
            cells = [f"{run.seconds:.1f}" for run in runs], [f"{run.megabytes:,.0f}" for run in runs], calls
            row(name, f"{size:,}", *map(" and ".join, cells))


if __name__ == "__main__":
    main()
