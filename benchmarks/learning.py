"""Trains the presets on five seeds, prints their returns beside the RL Baselines3 Zoo's, and draws the curves."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from workloads import TASKS

from rltrain.report.groups import Group
from rltrain.report.runs import read_runs

COLOURS = {"ppo": "#0072b2", "dqn": "#009e73", "sac": "#d55e00"}


def trained(preset: str, folder: Path) -> Group:
    """A sweep that is there already goes on from where it stopped."""
    seeds = ",".join(map(str, range(TASKS[preset].seeds)))
    launch = ["-m", f"experiment={preset}", f"seed={seeds}", "eval.episodes=100", f"hydra.sweep.dir={folder}"]
    arguments = ["resume", str(folder)] if folder.exists() else [*launch, "hydra/launcher=joblib"]
    subprocess.run([sys.executable, "-m", "rltrain", *arguments], stdout=sys.stderr, check=True)
    return Group(preset, read_runs([folder]))


def print_row(group: Group) -> None:
    returns, run = group.last_values("eval_return_mean"), group.runs[0]
    mean, worst, best, published = (
        f"{value:,.{int(abs(value) < 100)}f}"
        for value in (returns.mean(), returns.min(), returns.max(), TASKS[group.label].published)
    )
    cells = [f"`{group.label}`", run.settings["env.id"], f"{run.settings['stop.default_steps']:,}", str(len(returns))]
    print("|", " | ".join([*cells, f"**{mean}**", f"{worst} to {best}" if worst != best else "", published]), "|")


def draw(groups: list[Group], path: Path) -> None:
    figure = Figure(figsize=(10, 2.4 * (rows := -(-len(groups) // 4))), layout="constrained", facecolor="white")
    for number, group in enumerate(groups, 1):
        axes, run = figure.add_subplot(rows, 4, number), group.runs[0]
        algorithm, curves = run.settings["algorithm"], [run.curves["episode_return_mean"] for run in group.runs]
        steps = np.linspace(max(curve[0, 0] for curve in curves), min(curve[0, -1] for curve in curves), 50)
        returns = np.array([np.interp(steps, *curve) for curve in curves])
        axes.fill_between(steps, returns.min(0), returns.max(0), color=COLOURS[algorithm], alpha=0.2, linewidth=0)
        axes.plot(steps, returns.mean(0), color=COLOURS[algorithm])
        axes.axhline(TASKS[group.label].published, color="#555555", linestyle="--", linewidth=1)
        axes.set_title(f"{algorithm.upper()} on {run.settings['env.id']}", fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("env steps", fontsize=10)
    figure.supylabel("return in training", fontsize=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(TASKS), help=f"of {', '.join(TASKS)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("outputs/learning"), help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.presets) - set(TASKS):
        parser.error(f"unknown presets: {', '.join(sorted(unknown))}")
    groups = [trained(preset, options.folder.resolve() / preset) for preset in options.presets]
    print("| Preset | Env | Steps | Seeds | Mean return | Range | Zoo |\n|---|---|---|---|---|---|---|")
    for group in groups:
        print_row(group)
    draw(groups, options.folder / "learning.png")


if __name__ == "__main__":
    main()
