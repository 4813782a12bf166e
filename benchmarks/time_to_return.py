"""Seconds from a command to a fixed return: each preset beside SB3 with the Zoo's settings. Run nothing meanwhile."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from run import HERE, measure, peer_python
from workloads import TASKS


def with_rltrain(preset: str, seed: int, cache: str) -> tuple[float, int]:
    """The seconds, infinite where the budget ended first, and the env steps."""
    task = TASKS[preset]
    with tempfile.TemporaryDirectory() as folder:
        stops = [f"stop.env_steps={task.steps}", f"stop.episode_return={task.goal}", "eval.episodes=0"]
        command = [sys.executable, "-m", "rltrain", f"experiment={preset}", f"seed={seed}", *stops]
        seconds = measure([*command, f"hydra.run.dir={folder}"], RLTRAIN_CACHE=cache).seconds
        result = json.loads(Path(folder, "result.json").read_text())
    return seconds if result["stop_reason"] == "episode_return" else math.inf, result["env_steps"]


def with_sb3(preset: str, seed: int) -> tuple[float, int]:
    task = TASKS[preset]
    run = measure([peer_python("sb3"), HERE / "peers/sb3_zoo_peer.py", preset, seed, task.steps, task.goal])
    result = json.loads(run.output.splitlines()[-1])
    return run.seconds if result["reached"] else math.inf, result["env_steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| Preset | Return | rltrain s (first run) | SB3 s | Ratio | rltrain steps | SB3 steps |\n" + "|---" * 7 + "|"
    )
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as cache:
            first, _ = with_rltrain(preset, 0, cache)
            runs = [(*with_rltrain(preset, seed, cache), *with_sb3(preset, seed)) for seed in range(options.seeds)]
        print(preset, runs, file=sys.stderr)
        ours, our_steps, theirs, their_steps = map(statistics.median, zip(*runs, strict=True))
        times = f"{ours:.1f} ({first:.1f}) | {theirs:.1f} | **{theirs / ours:.1f}x**"
        print(f"| `{preset}` | {TASKS[preset].goal:,} | {times} | {our_steps:,.0f} | {their_steps:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
