"""Seconds from a command to a return of 2,500: XQC beside SAC, and beside SBX. Run nothing else meanwhile."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from learning import header, row
from run import HERE, measure, peer_python

GOAL, STEPS, EVERY, EPISODES = 2500, 100_000, 5000, 5


def with_rltrain(algorithm: str, env: str, seed: int, *overrides: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run = [f"algorithm={algorithm}", f"env.id={env}", f"seed={seed}", "compile=true", f"hydra.run.dir={folder}"]
        run += [f"stop.env_steps={STEPS}", f"stop.episode_return={GOAL}"]
        run += [f"eval.every_steps={EVERY}", f"eval.episodes={EPISODES}"]
        seconds = measure([sys.executable, "-m", "rltrain", *run, *overrides]).seconds
        result = json.loads(Path(folder, "result.json").read_text())
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    best = max(metrics.get("eval_return_mean", 0) for metrics in rows)
    return {"seconds": seconds, "steps": result["env_steps"], "best": best}


def with_sbx(algorithm: str, env: str, seed: int, patience: float) -> dict:
    arguments = algorithm, env, seed, GOAL, STEPS, EVERY, EPISODES, patience
    run = measure([peer_python("sbx"), HERE / "peers/sbx_race_peer.py", *arguments])
    return json.loads(run.output.splitlines()[-1]) | {"seconds": run.seconds}


def show(env: str, trainer: str, runs: list[dict]) -> None:
    seconds = [f"{'over ' * (run['best'] < GOAL)}{run['seconds']:.0f}" for run in runs]
    steps, best = [f"{run['steps'] / 1000:.0f}k" for run in runs], [f"{run['best']:,.0f}" for run in runs]
    row(env, trainer, *map(", ".join, (seconds, steps, best)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["Hopper-v5", "Walker2d-v5"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    parser.add_argument(
        "--patience", type=float, default=2.1, help="the others stop at this multiple of XQC's median time"
    )
    options = parser.parse_args()
    header("Env", "Trainer", "Seconds", "Steps", "Best evaluation")
    for env in options.envs:
        for algorithm in ("xqc", "sac"):
            with_rltrain(algorithm, env, 0, "stop.updates=20")  # fills the compile cache
        show(env, "`xqc`", runs := [with_rltrain("xqc", env, seed) for seed in range(options.seeds)])
        patience = options.patience * statistics.median(run["seconds"] for run in runs)
        show(
            env,
            "`sac`",
            [with_rltrain("sac", env, seed, f"stop.seconds={patience}") for seed in range(options.peer_seeds)],
        )
        for algorithm in ("SAC", "TQC", "CrossQ"):
            show(env, f"SBX {algorithm}", [with_sbx(algorithm, env, i, patience) for i in range(options.peer_seeds)])


if __name__ == "__main__":
    main()
