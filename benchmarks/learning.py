"""Trains with default settings, and scores the final policies. Stop it at any time: the same command goes on."""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import problems
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from suite import OFFLINE_UNITS, ONLINE_UNITS, PROBLEM_STEPS, RARE_FAILURES, SUITE, Task

from rltrain.report.runs import read_runs

COLOURS = {"ppo": "#0072b2", "dqn": "#009e73", "sac": "#d55e00"}
EPISODES, FIRST_LOGGED_SEED = 50, 10_000
CODE = Path(problems.__file__).resolve()


class Runs:
    """Runs side by side, one thread each. A finished one is only read, and a stopped one is resumed."""

    def __init__(self, folder: Path, seeds: range, jobs: int) -> None:
        self.folder, self.seeds, self.pool = folder, seeds, concurrent.futures.ThreadPoolExecutor(jobs)

    def start(self, name: str, overrides: list[str], seeds: range | None = None) -> list[concurrent.futures.Future]:
        return [self.pool.submit(self._train, name, overrides, seed) for seed in seeds or self.seeds]

    def _train(self, name: str, overrides: list[str], seed: int) -> dict:
        folder = self.folder / name / str(seed)
        quiet = [f"eval.episodes={EPISODES}", "threads=1", "logger=[jsonl]", f"hydra.run.dir='{folder}'"]
        arguments = (
            ["resume", str(folder)] if (folder / "config.yaml").exists() else [*quiet, *overrides, f"seed={seed}"]
        )
        if not (folder / "result.json").exists():
            command = [sys.executable, "-m", "rltrain", *arguments]
            subprocess.run(command, stdout=sys.stderr, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return json.loads((folder / "result.json").read_text())


def values(started: list[concurrent.futures.Future]) -> np.ndarray:
    return np.array([run.result()["eval_return_mean"] for run in started])


def number(value: float) -> str:
    return f"{value:,.{int(abs(value) < 100)}f}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def suite(runs: Runs) -> None:
    started = {task: runs.start(task.name, task.overrides) for task in SUITE}
    header("Algorithm", "Env", "Steps", "Return", "Range", "Mark", "Score")
    for task, each in started.items():
        returns = values(each)
        spread = f"{number(returns.min())} to {number(returns.max())}" if np.ptp(returns) else ""
        cells = number(returns.mean()), spread, number(task.mark), f"**{task.score(returns.mean()):.2f}**"
        row(f"`{task.algorithm}`", task.env, f"{task.steps:,}", *cells)
    print(f"\nThe mean score is {np.mean([task.score(values(each).mean()) for task, each in started.items()]):.2f}.")
    draw(runs.folder)


def draw(folder: Path) -> None:
    figure = Figure(figsize=(10, 2.0 * (rows := -(-len(SUITE) // 4))), layout="constrained", facecolor="white")
    for place, task in enumerate(SUITE, 1):
        axes, colour = figure.add_subplot(rows, 4, place), COLOURS[task.algorithm]
        curves = [run.curves["episode_return_mean"] for run in read_runs([folder / task.name])]
        steps = np.linspace(max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves), 50)
        returns = np.array([np.interp(steps, *curve) for curve in curves])
        axes.fill_between(steps, returns.min(0), returns.max(0), color=colour, alpha=0.2, linewidth=0)
        axes.plot(steps, returns.mean(0), color=colour)
        axes.axhline(task.mark, color="#555555", linestyle="--", linewidth=1)
        axes.set_title(f"{task.algorithm.upper()}, {task.env.partition('-')[0]}", fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("env steps", fontsize=10)
    figure.supylabel("return in training", fontsize=10)
    figure.savefig(folder / "learning.png", dpi=100)


def units(runs: Runs) -> None:
    def start(task: Task, reward: float) -> list[concurrent.futures.Future]:
        name, overrides = f"units/{task.name}-{reward}", [f"algorithm={task.algorithm}", f"env.id={task.env}"]
        env = gym.make(task.env)
        if reward != 1:
            env = problems.OtherUnits(env, reward)
            overrides.append(f"env.wrappers=[{{id:{CODE}:OtherUnits,kwargs:{{reward:{reward}}}}}]")
        if task in ONLINE_UNITS:
            return runs.start(name, [*overrides, f"stop.env_steps={task.steps}"])
        # BC can only copy, so it gets the rule's episodes alone. The others must find them among random ones.
        rule = problems.swing_up if reward == 1 else lambda obs: problems.swing_up(env.original(obs))
        players = [rule] * 100 if task.algorithm == "bc" else [rule] * 10 + [lambda _: env.action_space.sample()] * 90
        return runs.start(name, [*overrides, logged(env, players, runs.folder / f"{name}.npz")])

    started = {
        task: {reward: start(task, reward) for reward in (1, 5e-4, 2e3)} for task in ONLINE_UNITS + OFFLINE_UNITS
    }
    header("Algorithm", "Env", "Score in its own units", "Other, rewards x 5e-4", "Other, rewards x 2e3")
    for task, by_unit in started.items():
        scores = [f"{task.score(values(each).mean() / reward):.2f}" for reward, each in by_unit.items()]
        row(f"`{task.algorithm}`", task.env, *scores)


def own_problems(runs: Runs) -> None:
    started, rules = {}, {}
    for name in ("StockControl", "Scheduling"):
        env = getattr(problems, name)()
        # Many episodes, so that nearly all the noise in a comparison is that of the policy's own evaluation.
        rules[name] = np.mean([sum(step[2] for step in play(env, env.rule, seed)) for seed in range(2000)])
        for algorithm, steps in PROBLEM_STEPS.items():
            overrides = [f"algorithm={algorithm}", f"env.id={CODE}:{name}", "eval.episodes=500"]
            overrides += ["env.kwargs.pallets=true"] * (algorithm == "dqn" and name == "StockControl")
            folder = f"problems/{algorithm}-{name}"
            budget = (
                f"stop.env_steps={steps}" if steps else logged(env, [env.rule] * 100, runs.folder / f"{folder}.npz")
            )
            started[name, algorithm] = runs.start(folder, [*overrides, budget])
    header("Problem", "Algorithm", "Steps", "Return", "Worst seed", "Rule", "Against the rule")
    for (name, algorithm), each in started.items():
        returns, rule, steps = values(each), rules[name], PROBLEM_STEPS[algorithm]
        cells = (
            number(returns.mean()),
            number(returns.min()),
            number(rule),
            f"{(returns.mean() - rule) / abs(rule):+.1%}",
        )
        row(name, f"`{algorithm}`", f"{steps:,}" if steps else "offline", *cells)


def failures(runs: Runs) -> None:
    seeds = range(runs.seeds.start, runs.seeds.start + 50)
    started = {task: runs.start(f"failures/{task.name}", task.overrides, seeds) for task in RARE_FAILURES}
    header("Algorithm", "Env", "Seeds", "Mean return", "Worst", "Scores under 0.9", "Runs with a diagnosis")
    for task, each in started.items():
        returns, said = values(each), sum(bool(run.result()["diagnosis"]) for run in each)
        cells = number(returns.mean()), number(returns.min()), (task.score(returns) < 0.9).sum(), said
        row(f"`{task.algorithm}`", task.env, len(seeds), *cells)


def play(env: gym.Env, player, seed: int) -> list[tuple]:
    (obs, _), steps = env.reset(seed=seed), []
    while not (steps and any(steps[-1][4:])):
        after, reward, terminated, truncated, _ = env.step(action := player(obs))
        steps.append((obs, action, reward, after, terminated, truncated))
        obs = after
    return steps


def logged(env: gym.Env, players: list, path: Path) -> str:
    """Writes an episode of each player, and returns the override that reads them."""
    env.action_space.seed(0)
    steps = [step for seed, player in enumerate(players) for step in play(env, player, FIRST_LOGGED_SEED + seed)]
    columns = {}
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    for name, column in zip(names, zip(*steps, strict=True), strict=True):
        is_dict = isinstance(column[0], dict)
        columns |= {f"{name}/{key}": [x[key] for x in column] for key in column[0]} if is_dict else {name: column}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **columns)
    return f"dataset.path='{path}'"


TABLES = {"suite": suite, "units": units, "problems": own_problems, "failures": failures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"of {', '.join(TABLES)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("outputs/learning"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="from 0 up; the defaults were tuned on seeds from 100")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"unknown tables: {', '.join(sorted(unknown))}")
    runs = Runs(options.folder.resolve(), range(options.seeds), options.jobs)
    try:
        for table in options.tables:
            TABLES[table](runs)
    finally:
        runs.pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
