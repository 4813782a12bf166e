"""Follows docs/tutorial.md at full size, and rewrites its printed output and its pictures.

Run it as `python tests/manual/refresh_tutorial.py`, and then see that the page's words still fit them.
"""

import contextlib
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure
from pages import FENCE, PAGES, Block

from rltrain.report import charts, ranking
from rltrain.report.runs import read_runs

PAGE = PAGES["tutorial"]
MOST_LINES = 14


def printed(words):
    """What stays on a terminal, without the progress bars and this folder's place."""
    done = subprocess.run([sys.executable, "-m", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    text = re.sub(r"^.*\r| *\d+%\|.*\n", "", done.stdout.decode(), flags=re.M).replace(f"{Path.cwd()}/", "")
    print(text)
    done.check_returncode()
    return text.strip()


def follow(names):
    """The page's new text. A `text` block shows what the commands before it printed."""
    outputs = []

    def refreshed(match):
        block = Block(*match.groups())
        if block.file:
            Path(block.file).write_text(block.text)
        elif block.language == "python":
            exec(block.text, names)
        elif block.commands:
            outputs[:] = map(printed, block.commands)
        else:
            shown = "\n".join(outputs)
            if shown.count("\n") > MOST_LINES:
                shown = "...\n" + shown[shown.rindex("rank ") :]  # a sweep's last table
            return f"```text\n{shown}\n```"
        return match[0]

    return FENCE.sub(refreshed, PAGE.read_text())


@contextlib.contextmanager
def picture(name, width, height, columns=1):
    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure.subplots(1, columns)
    figure.savefig(PAGE.with_name(f"tutorial-{name}.png"), dpi=100, metadata={"Software": None})


def label(axes, metric):
    axes.set(title=metric, xlabel="env steps", xlim=(0, None))
    axes.locator_params(nbins=5)
    axes.grid(color="#e8eaec")
    axes.spines[["top", "right"]].set_visible(False)


def draw_training():
    (run,) = read_runs([Path("first")])
    with picture("training", 8, 2.6, columns=2) as panels:
        for axes, metric in zip(panels, ["episode_return_mean", "episode_escaped_mean"], strict=True):
            axes.plot(*run.curves[metric], color=charts.colour(0))
            label(axes, metric)


def draw_sweep():
    (section,) = ranking.sections(read_runs([Path("rates")]), None)
    with picture("sweep", 6.5, 3.2) as axes:
        for rank, group in enumerate(section.groups):
            curve = group.curve("episode_return_mean", 60)
            axes.plot(curve.x, curve.middle, color=charts.colour(rank), label=group.name)
            axes.fill_between(curve.x, curve.low, curve.high, color=charts.colour(rank), alpha=0.15, linewidth=0)
        axes.legend(frameon=False)
        label(axes, "episode_return_mean")


def draw_policy(moves):
    maze = runpy.run_path("maze.py")
    with picture("policy", 4.4, 2.8) as axes:
        axes.imshow([[cell == "#" for cell in line] for line in maze["MAP"]], cmap="Greys", vmax=1.5)
        for (row, column), move in zip(maze["FLOOR"], moves, strict=True):
            axes.text(column, row, "↑→↓←"[move], ha="center", va="center", size=17, color=charts.colour(0))
        row, column = divmod("".join(maze["MAP"]).index("E"), len(maze["MAP"][0]))
        axes.text(column, row, "E", ha="center", va="center", size=15, weight="bold", color=charts.colour(1))
        axes.set_axis_off()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        sys.path.insert(0, folder)
        text = follow(names := {})
        draw_training()
        draw_sweep()
        draw_policy(names["moves"])
    PAGE.write_text(text)
