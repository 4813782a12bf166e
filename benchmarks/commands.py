"""Whole-process seconds of the commands other than training."""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from run import measure


def rltrain(*arguments: object) -> float:
    return measure([sys.executable, "-m", "rltrain", *arguments]).seconds


def copies(run: Path, folder: Path, count: int) -> Path:
    """Runs that differ in their learning rates, five seeds of each."""
    for number in range(count):
        copy = shutil.copytree(run, folder / str(number), ignore=shutil.ignore_patterns("checkpoints", "*.zip"))
        config = (run / "config.yaml").read_text().replace("seed: 0", f"seed: {number % 5}")
        (copy / "config.yaml").write_text(config.replace("lr: 0.002", f"lr: {1 + number // 5}.0e-05"))
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        rltrain(f"hydra.run.dir={run}")
        commands = {
            "--help": ["--help"],
            "plugins": ["plugins"],
            "eval, 100 episodes of 500 steps": ["eval", run],
            "record, the same": ["record", run],
            "export": ["export", run],
            **{f"report, {n} runs": ["report", copies(run, Path(scratch, str(n)), n)] for n in (10, 100, 1000)},
        }
        for name, arguments in commands.items():
            print(f"{name}: {statistics.median(rltrain(*arguments) for _ in range(3)):.2f} s", flush=True)


if __name__ == "__main__":
    main()
