"""Seconds from a command to a fixed return: each preset beside SB3 with the Zoo's settings. Run nothing meanwhile."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from run import HERE, measure, peer_python
from workloads import RACES


def with_rltrain(preset: str, seed: int, *overrides: str, **environment: str) -> tuple[float, int]:
    """The seconds, infinite where the budget ended first, and the env steps."""
    task = RACES[preset]
    with tempfile.TemporaryDirectory() as folder:
        stops = [f"stop.env_steps={task.steps}", f"stop.episode_return={task.goal}", "eval.episodes=0"]
        command = [sys.executable, "-m", "rltrain", f"experiment={preset}", f"seed={seed}", *stops, *overrides]
        seconds = measure([*command, f"hydra.run.dir={folder}"], **environment).seconds
        result = json.loads(Path(folder, "result.json").read_text())
    return seconds if result["stop_reason"] == "episode_return" else math.inf, result["env_steps"]


def with_sb3(preset: str, seed: int) -> tuple[float, int]:
    task = RACES[preset]
    run = measure([peer_python("sb3"), HERE / "peers/sb3_zoo_peer.py", preset, seed, task.steps, task.goal])
    result = json.loads(run.output.splitlines()[-1])
    return run.seconds if result["reached"] else math.inf, result["env_steps"]


def race(preset: str, seed: int) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as cache:
        first, steps = with_rltrain(preset, seed, RLTRAIN_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    return first, with_rltrain(preset, seed, "compile=true")[0], steps, *with_sb3(preset, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(RACES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| Preset | Return | First run | Compiled | SB3 | Steps | SB3's steps |\n|---|---|---|---|---|---|---|")
    for preset in options.presets:
        with_rltrain(preset, 0, "compile=true", "stop.updates=500")  # fills the cache
        races = [race(preset, seed) for seed in range(options.seeds)]
        print(preset, races, file=sys.stderr)
        first, compiled, steps, theirs, their_steps = map(statistics.median, zip(*races, strict=True))
        times = [f"{seconds:.1f} s (**{theirs / seconds:.1f}x**)" for seconds in (first, compiled)]
        cells = [f"`{preset}`", f"{RACES[preset].goal:,}", *times, f"{theirs:.1f} s", f"{steps:,}", f"{their_steps:,}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
