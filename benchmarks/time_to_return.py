"""Seconds from a command to a score of 0.8: the defaults beside SB3 and SBX with the RL Baselines3 Zoo's settings.

Run nothing else meanwhile. It goes on where it was stopped.
"""

import argparse
import functools
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import yaml
from learning import header, row
from matplotlib import pyplot
from run import HERE, measure, peer_python
from suite import SUITE, Task

SCORE, EPISODES, EVALUATIONS = 0.8, 20, 20
PEERS = {"SBX": ("sbx", "sbx"), "SB3": ("sb3", "stable_baselines3")}
Runs = list[dict]


def goal(task: Task) -> float:
    return task.random + SCORE * (task.mark - task.random)


def with_rltrain(task: Task, seed: int, *overrides: str, cache: str | None = None) -> dict:
    """Without a `cache`, every cache is empty."""
    with tempfile.TemporaryDirectory() as folder:
        run = [*task.overrides, f"seed={seed}", f"stop.episode_return={goal(task)}"]
        run += ["metrics.window=100000"]  # never full, so that exploring episodes cannot end the run
        run += [f"eval.episodes={EPISODES}", f"eval.every_steps={task.steps // EVALUATIONS}"]
        caches = dict.fromkeys(["RLTRAIN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR"], cache or folder)
        command = [sys.executable, "-m", "rltrain", *run, *overrides, f"hydra.run.dir={folder}/run"]
        seconds = measure(command, **caches).seconds
        compilers = [
            one for one in psutil.process_iter(["cmdline"]) if (cache or folder) in (one.info["cmdline"] or ())
        ]
        psutil.wait_procs(compilers)  # one that outlives a short run would slow the next
        result = json.loads(Path(folder, "run/result.json").read_text())
    return {"seconds": seconds, "steps": result["env_steps"], "reached": result["eval_return_mean"] >= goal(task)}


def zoo_settings(task: Task) -> dict:
    """Those of the Zoo's own package, for its version of the env."""
    (file,) = peer_python("zoo").parents[1].glob(f"lib/*/site-packages/rl_zoo3/hyperparams/{task.algorithm}.yml")
    return {name.split("-v")[0]: zoo for name, zoo in yaml.safe_load(file.read_text()).items()}[task.env.split("-v")[0]]


def with_peer(peer: str, task: Task, seconds: float, earlier: Runs, seed: int) -> dict:
    if len(earlier) == 2 and all(run["reached"] for run in earlier):  # a longer run would not move the median
        seconds = max(run["seconds"] for run in earlier)
    race = {"algorithm": task.algorithm, "env": task.env, "steps": task.steps, "zoo": zoo_settings(task), "seed": seed}
    race |= {"goal": goal(task), "episodes": EPISODES, "every": task.steps // EVALUATIONS}
    python, library = peer_python(PEERS[peer][0]), PEERS[peer][1]
    race["deadline"] = time.time() + seconds
    run = measure([python, HERE / "peers/sb3_zoo_peer.py", library, json.dumps(race)])
    return json.loads(run.output.splitlines()[-1]) | {"seconds": run.seconds}


def median(runs: Runs) -> dict:
    """A run that did not get there counts as the slowest."""
    return sorted(runs, key=lambda run: (not run["reached"], run["seconds"]))[len(runs) // 2]


def race(task: Task, options: argparse.Namespace) -> dict[str, dict]:
    file = options.folder / f"{task.name}-{options.first_seed}.json"
    saved: dict[str, Runs] = json.loads(file.read_text()) if file.exists() else {}

    def three(name: str, run: Callable[[int], dict]) -> dict:
        runs = saved.setdefault(name, [])
        while len(runs) < 3 and sum(not one["reached"] for one in runs) < 2:
            runs.append(run(options.first_seed + len(runs)))
            file.write_text(json.dumps(saved))
        return median(runs)

    results = {"first": three("first", functools.partial(with_rltrain, task))}
    with tempfile.TemporaryDirectory() as cache:
        if len(saved.get("warm", ())) < 3:
            with_rltrain(task, 0, "compile=true", "stop.updates=1", cache=cache)
        results["warm"] = three("warm", lambda seed: with_rltrain(task, seed, "compile=true", cache=cache))
    limit = options.patience * results["first"]["seconds"]
    for peer in PEERS:  # only the faster one counts
        results[peer] = three(peer, functools.partial(with_peer, peer, task, limit, saved.setdefault(peer, [])))
        limit = min(limit, results[peer]["seconds"]) if results[peer]["reached"] else limit
    return results


def to_beat(results: dict[str, dict]) -> dict:
    """The faster peer. The time of one that was stopped is a lower bound."""
    return min((results[peer] for peer in PEERS), key=lambda run: run["seconds"])


def draw(races: dict[str, dict[str, dict]], path: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(7.5, 0.8 + 0.42 * len(races)), layout="constrained")
    for shift, label, color, runs in (
        (-0.19, "rltrain: defaults, empty caches", "#1f6fb2", [results["first"] for results in races.values()]),
        (0.19, "the faster of SB3 and SBX, tuned", "#b0b0b0", list(map(to_beat, races.values()))),
    ):
        places, seconds = [place + shift for place in range(len(runs))], [run["seconds"] for run in runs]
        axes.bar_label(axes.barh(places, seconds, 0.38, label=label, color=color), map(shown, runs), padding=3, size=8)
    axes.set_yticks(range(len(races)), [name.replace("-", " ", 1) for name in races])
    axes.set(xlabel="Seconds from the command to a good policy", xmargin=0.12, ylim=(len(races) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def shown(run: dict) -> str:
    return f"{'' if run['reached'] else 'over '}{run['seconds']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = {task.name: task for task in SUITE}
    parser.add_argument("tasks", nargs="*", default=list(tasks), help=", ".join(tasks))
    parser.add_argument("--first-seed", type=int, default=0, help="the defaults are tuned on seeds from 100")
    parser.add_argument("--patience", type=float, default=6, help="peers stop at this multiple of a first run's time")
    parser.add_argument("--folder", type=Path, default=Path("outputs/time_to_return"), help="default: %(default)s")
    parser.add_argument("--picture", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    header("Task", "Return", "First run", "Warm cache", *PEERS, "First", "Warm", "Steps", "The peer's")
    races, ratios = {}, []
    for name in options.tasks:
        races[name] = results = race(tasks[name], options)
        peer, ours = to_beat(results), (results["first"], results["warm"])
        ratios.append([peer["seconds"] / run["seconds"] if run["reached"] else math.nan for run in ours])
        cells = [f"**{'' if peer['reached'] else 'over '}{ratio:.1f}x**" for ratio in ratios[-1]]
        steps = (f"{run['steps']:,}" for run in (ours[0], peer))
        row(f"`{name}`", f"{goal(tasks[name]):,.0f}", *map(shown, results.values()), *cells, *steps)
    means = (f"**{statistics.geometric_mean(column):.1f}x**" for column in zip(*ratios, strict=True))
    row("Geometric mean", *[""] * 5, *means, "", "")
    if options.picture:
        draw(races, options.picture)


if __name__ == "__main__":
    main()
