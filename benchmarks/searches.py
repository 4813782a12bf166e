"""Halving and PBT against random search, counted in env steps. The same command goes on where it was stopped."""

import argparse
import contextlib
import io
import json
import logging
import os
import statistics
import sys
from pathlib import Path

import rltrain.cli

TASK = [
    *("stop.env_steps=55296", "model.hidden=[32,32]"),
    *("algorithm.batch_size=256", "algorithm.epochs=4"),
    *("eval.episodes=64", "eval.num_envs=64", "compile=true", "logger=[jsonl]", "checkpoint.keep=1"),
]
STOCK = ["env.id=rltrain_plugins.tensor_envs:StockControl", "runner.num_envs=64", "runner.fragment_length=8"]
# Ranked by the return in training, and judged as it acts in training.
CARTPOLE = ["env.id=rltrain_plugins.tensor_envs:CartPole", "objective=episode_return_mean", "metrics.window=100"]
CARTPOLE += ["runner.num_envs=8", "runner.fragment_length=64", "eval.episodes=0", "eval.explore=true"]
CARTPOLE += ["eval.env_kwargs.max_episode_steps=2000"]  # or a good winner would only reach the limit of 500
WIDE = [
    *("algorithm.lr=tag(log,interval(1e-4,1e-1))", "algorithm.clip=tag(log,interval(0.02,0.8))"),
    *("algorithm.entropy_weight=tag(log,interval(1e-4,0.3))", "algorithm.gae_lambda=interval(0.5,1)"),
]
POOR = ["algorithm.lr=tag(log,interval(3e-5,3e-4))", "algorithm.clip=tag(log,interval(0.02,0.1))"]
RANDOM = ["hydra/sweeper=halving", "hydra.sweeper.rounds=1"]
HALVING = {
    "random-27": [*WIDE, *RANDOM, "hydra.sweeper.n_trials=27"],
    "halving": [*WIDE, "hydra/sweeper=halving", "hydra.sweeper.n_trials=33"],  # as many as a third of the steps allow
}
PBT = {"random-8": [*POOR, *RANDOM, "hydra.sweeper.n_trials=8"], "pbt": [*POOR, "hydra/sweeper=pbt"]}
PAIRS = {"halving-stock": (STOCK, HALVING), "pbt-cartpole": (CARTPOLE, PBT), "pbt-stock": (STOCK, PBT)}
FRESH = ["seed=12345", "eval.num_envs=1000", "--episodes=1000", "--json"]


def command(*arguments: object) -> str:
    sys.argv[1:] = map(str, arguments)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            rltrain.cli.main()
        except SystemExit as stop:
            if not str(stop.code).endswith("jobs failed.") or "stopped early" in str(stop.code):
                raise  # a trial that diverges is part of a search
    return output.getvalue()


def outcome(folder: Path, overrides: list[str]) -> tuple[float, int]:
    """The winner's return on episodes that no search has seen, and the env steps of all trials."""
    record = folder / "search.json"
    if not (folder / "sweep.json").exists():
        command("-m", *TASK, *overrides, f"hydra.sweep.dir='{folder}'")
    elif not (record.exists() and json.loads(record.read_text())["finished"]):
        command("resume", folder)
    fresh = json.loads(command("eval", folder / str(json.loads(record.read_text())["winner"]), *FRESH))
    # A member of PBT takes over from another at the same step, so its last row counts its own steps too.
    rows = (path.read_text().splitlines() for path in folder.glob("*/metrics.jsonl"))
    return fresh["eval_return_mean"], sum(json.loads(lines[-1])["env_steps"] for lines in rows if lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", choices=PAIRS, default=[])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--folder", type=Path, default=Path("outputs/searches"))
    options = parser.parse_args()
    os.environ["RLTRAIN_JOBS_IN_PROCESS"] = "1"
    logging.disable(logging.WARNING)
    for pair in options.pairs or PAIRS:
        env, searches = PAIRS[pair]
        random, other = searches
        print(f"\n{pair}\n| Seed | {random} | {other} | Difference | Steps of {random} | Steps of {other} |")
        print(f"{'|---' * 6}|")
        rows = []
        for seed in options.seeds:
            (theirs, their_steps), (ours, our_steps) = (
                outcome(options.folder / pair / f"{name}-{seed}", [*env, *overrides, f"seed={seed}"])
                for name, overrides in searches.items()
            )
            rows.append([theirs, ours, ours - theirs, their_steps, our_steps])
            print(row(seed, rows[-1]), flush=True)
        print(row("mean", [statistics.mean(column) for column in zip(*rows, strict=True)]))


def row(label: object, figures: list[float]) -> str:
    return f"| {label} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |"


if __name__ == "__main__":
    main()
