"""Seconds from the command to the end of the first compiled update, with empty caches. Run nothing else meanwhile."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS = {
    "ppo_small": ["experiment=bench/ppo_small"],
    "ppo_lstm": ["experiment=bench/ppo_lstm"],
    "lstm_128": ["experiment=bench/ppo_lstm", "model.max_seq_len=128"],
    "dqn": ["experiment=bench/dqn"],
    "sac": ["experiment=bench/sac"],
}


def seconds(tree: Path, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
        caches = dict.fromkeys(("RLTRAIN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        environment = os.environ | caches | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "plugins")])}
        command = [sys.executable, "-m", "rltrain", *overrides, "stop.updates=1", "eval.episodes=0", "device=cpu"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        taken = time.perf_counter() - start
        time.sleep(5)  # for the compiler to finish what the run had no more use for
        return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--beside", type=Path, help="another checkout, which is run in turns with this one")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    trees = [Path(__file__).resolve().parents[1], *([options.beside.resolve()] if options.beside else [])]
    for name in options.names:
        rounds = [[seconds(tree, ROWS[name]) for tree in trees] for _ in range(options.repeats)]
        print(name, *(f"{statistics.median(times):.1f}" for times in zip(*rounds, strict=True)), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
