import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml

from commands.support import PARTS, TINY_PPO, command
from rltrain.report.groups import grouped
from rltrain.report.runs import read_runs
from rltrain.support.intervals import bootstrap_interval, interquartile_mean, probability_of_improvement

pytestmark = pytest.mark.usefixtures("scratch")

pytest.importorskip("matplotlib")


def write_run(folder, returns, overrides=(), *, finished=True, steps="env_steps", lr=0.1, seed=0, env="Maze"):
    folder = Path(folder)
    folder.mkdir(parents=True)
    config = {"algorithm": {"name": "ppo", "lr": lr}, "env": {"name": "gymnasium", "id": env}, "seed": seed}
    config |= {"connector": {}, "callback": {}, "objective": "eval_return_mean", "compile": str(seed)}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "run.json").write_text(
        json.dumps({"format_version": 2, "id": "", "overrides": list(overrides), "sweep": None})
    )
    times = {"train_seconds": 10, "sample_seconds": 3, "eval_seconds": 2, "checkpoint_seconds": 0.5}
    rows = [{"env_steps": 0, steps: 100 * t, "episode_return_mean": y} | times for t, y in enumerate(returns, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"env_st' * (not finished))
    if finished:
        (folder / "result.json").write_text(json.dumps(rows[-1] | {"eval_return_mean": returns[-1]}))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.cell, self.text = [], {}, None, Path(path).read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.table = self.tables.setdefault(dict(attributes)["class"], [])
        elif tag == "tr":
            self.row = []
        elif tag == "td":
            self.cell = ""

    def handle_data(self, data):
        self.cell = None if self.cell is None else self.cell + data

    def handle_endtag(self, tag):
        if tag == "td":
            self.row.append(self.cell.strip())
        elif tag == "tr" and self.row:
            self.table.append(self.row)


def test_the_statistics_against_scipy():
    stats = pytest.importorskip("scipy.stats")
    rng = np.random.default_rng(0)
    for count in range(1, 14):
        values = rng.exponential(size=(3, count))
        np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25, axis=1))
    values = rng.normal(size=(2, 40))
    theirs = stats.bootstrap(
        (values,), lambda x, axis: stats.trim_mean(x, 0.25, axis), axis=1, method="percentile", rng=rng
    )
    np.testing.assert_allclose(bootstrap_interval(values, interquartile_mean), theirs.confidence_interval, atol=0.03)


def test_groups_scores_and_times():
    for seed, (slow, fast) in enumerate([(1, 10), (2, 20), (4, 40), (1000, 41)]):
        write_run(f"sweep/a{seed}", [0, slow], [f"seed={seed}", "algorithm.lr=0.1", "compile=false"], seed=seed)
        write_run(f"sweep/b{seed}", [0, fast], [f"seed={seed}", "algorithm.lr=5e-1"], seed=seed, lr=0.5)
    write_run("sweep/killed", [0], finished=False, seed=7)
    assert command("report", "sweep") == 0
    page = Page("sweep/report.html")
    assert [row[:4] for row in page.tables["ranking"]] == [
        ["1", "algorithm.lr=0.5", "4", "30"],
        ["2", "algorithm.lr=0.1", "5 (1 unfinished)", "3"],
    ]
    assert page.tables["time"][0][2:] == ["3.00", "7.00", "2.00", "0.50", "20"]
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    assert command("report", "sweep", "--objective=-episode_return_mean") == 0
    assert Page("sweep/report.html").tables["ranking"][0][1] == "algorithm.lr=0.1"


def test_a_curve_rests_on_the_runs_that_got_that_far():
    write_run("runs/long", [0, 10, 20, 30])
    write_run("runs/short", [2, 20], seed=1)
    (group,) = grouped(read_runs([Path("runs")]))
    curve = group.curve("episode_return_mean", 100)
    assert np.interp([100, 200, 400], curve.x, curve.middle) == pytest.approx([1, 15, 30])
    assert (curve.low[0], curve.high[0], curve.runs[0], curve.runs[-1]) == (0, 2, 2, 1) and np.isnan(curve.low[-1])


def test_a_long_curve_keeps_its_ends_and_its_shape():
    write_run("run", list(range(5000)))
    x, y = read_runs([Path("run")])[0].curves["episode_return_mean"]
    assert len(x) <= 200 and (x[0], x[-1]) == (100, 500_000) and y == pytest.approx(x / 100 - 1)


def test_a_difference_that_no_override_explains_is_named():
    write_run("runs/old", [1], ["experiment=mine"])
    write_run("runs/new", [1], ["experiment=mine"], lr=0.3)
    assert {group.label for group in grouped(read_runs([Path("runs")]))} == {"algorithm.lr=0.1", "algorithm.lr=0.3"}


def test_envs_and_offline_runs_get_sections_and_names_stay_text():
    markup = "<script>alert(1)<$\\frac$ {{ 1 + 1 }}"
    write_run(f"runs/{markup}", [1, 2], [f"algorithm.lr={markup}"], lr=markup, env=markup)
    write_run("runs/other", [1, 2], env=markup)
    write_run("runs/offline", [1, 2], steps="updates")
    assert command("report", "runs/offline", "runs", "--output", "page.html") == 0
    page = Page("page.html")
    assert "script" not in dict(page.tags) and len(re.findall("<h2>", page.text)) == 2
    assert f"algorithm.lr={markup}" in [row[1] for row in page.tables["ranking"]]
    assert sorted(row[0] for row in page.tables["runs"]) == sorted([markup, "offline", "other"])
    assert "updates a second" in page.text


def test_a_real_sweep():
    env = [f"env.id={PARTS}:Pays", "env.kwargs.pay=1,2", "stop.env_steps=64", "hydra.sweep.dir=sweep"]
    assert command("-m", *TINY_PPO, *env, "objective=-eval_return_mean") == 0
    assert command("report", "sweep") == 0
    ranking = Page("sweep/report.html").tables["ranking"]
    assert [row[1:4] for row in ranking] == [["env.kwargs.pay=1", "1", "1"], ["env.kwargs.pay=2", "1", "2"]]


def test_bad_input(warnings):
    assert "no run in" in command("report", "nowhere")
    write_run("runs/whole", [1])
    write_run("runs/damaged", [1])
    Path("runs/damaged/config.yaml").write_text("{")
    assert "Did you mean 'eval_return_mean'" in command("report", "runs", "--objective", "eval_return")
    assert "damaged is left out" in warnings[0]
    assert "must be a .html file" in command("report", "runs", "--output", "runs/whole/config.yaml")


def test_the_probability_of_improvement_and_how_often_its_interval_holds():
    stats, rng = pytest.importorskip("scipy.stats"), np.random.default_rng(0)
    first, second = rng.integers(5, size=7), rng.integers(5, size=4)
    assert probability_of_improvement(first, second)[0] == pytest.approx(stats.mannwhitneyu(first, second)[0] / 28)
    for runs, lead in (3, 0), (5, 1), (10, 2):
        found = np.array([probability_of_improvement(*rng.normal([[lead], [0]], size=(2, runs))) for _ in range(500)])
        true = stats.norm.cdf(lead / 2**0.5)
        assert ((found[:, 1] <= true) & (true <= found[:, 2])).mean() > 0.88
    assert probability_of_improvement(np.array([5, 6]), np.array([1, 2]))[1] < 0.5


def test_tables_are_written_as_json_and_as_inert_csv():
    for seed, (slow, fast) in enumerate([(1, 3), (2, 20), (4, 40), (1000, 41)]):
        write_run(f"runs/a{seed}", [-slow], seed=seed, env="=1+1")
        write_run(f"runs/b{seed}", [-fast], seed=seed, env="=1+1", lr=0.5)
    assert command("report", "runs") == 0 == command("report", "runs")
    tables = json.loads(Path("runs/report.json").read_text())
    assert [(row["task"], row["settings"], row["iqm"]) for row in tables["ranking"]] == [
        ("=1+1", "algorithm.lr=0.1", -3),
        ("=1+1", "algorithm.lr=0.5", -30),
    ]
    assert tables["comparisons"][0]["probability"] == 11 / 16 and len(tables["runs"]) == 8
    assert Page("runs/report.html").tables["comparisons"][0][:3] == ["algorithm.lr=0.1", "algorithm.lr=0.5", "69%"]
    first = next(csv.DictReader(Path("runs/report-ranking.csv").read_text().splitlines()))
    assert (first["task"], first["iqm"]) == ("'=1+1", "-3.0")
    Path("runs/report-runs.csv").write_text("mine")
    assert "did not write it" in command("report", "runs")


@pytest.mark.slow
def test_a_rule_is_a_baseline_and_a_sweeps_table_agrees_with_its_report(capsys):
    Path("rule.py").write_text("def act(obs): return int(obs[2] + obs[3] > 0)")
    sweep = ["seed=range(4)", "algorithm.lr=0,1e-3", "stop.env_steps=32", "eval.horizon=70", "hydra.sweep.dir=sweep"]
    assert command("-m", *TINY_PPO, *sweep) == 0
    printed = [float(line.split()[2]) for line in capsys.readouterr().out.split("IQM")[-1].splitlines()[1:3]]
    assert command("report", "sweep", "--baseline", "rule.py:act") == 0
    rule, *groups = json.loads(Path("sweep/report.json").read_text())["ranking"]
    assert (rule["settings"], rule["iqm"]) == ("rule.py:act", 70)
    assert [group["iqm"] for group in groups] == pytest.approx(printed)
    assert "takes a rule" in command("report", "sweep", "--baseline", "sweep/0")
