"""Halving and PBT."""

import json
import shlex
import shutil
import statistics
from pathlib import Path
from unittest import mock

import pytest
from omegaconf import OmegaConf

from commands.support import PARTS, TINY_PPO, command, result, rows, train, weights
from rltrain.sweeps import job
from rltrain.sweeps.folder import SweepFolder

pytestmark = pytest.mark.usefixtures("scratch")

LAUNCH = ["-m", *TINY_PPO, "hydra.sweep.dir=sweep"]
HALVING, PBT = [*LAUNCH, "hydra/sweeper=halving"], [*LAUNCH, "hydra/sweeper=pbt"]
LR = "algorithm.lr=tag(log,interval(1e-3,1e-1))"


def searched(folder="sweep"):
    return SweepFolder(Path(folder)).read_search()


def untimed(folder):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows(folder)]


def killed_at(owner, name, call):
    """Nothing of the sweep's catches this, as nothing would a kill."""
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def function(*arguments, **options):
        if next(calls) == call:
            raise SystemExit(137)
        return real(*arguments, **options)

    return mock.patch.object(owner, name, function)


def reported():
    pytest.importorskip("matplotlib")
    with mock.patch("rltrain.report.charts.chart", return_value=""):
        assert command("report", "sweep") == 0
    return json.loads(Path("sweep/report.json").read_text()), Path("sweep/report.html").read_text()


def test_halving_trains_the_best_on_as_if_they_had_never_paused(capsys):
    search = ["hydra.sweeper.n_trials=3", "hydra.sweeper.factor=2", "stop.env_steps=128", LR, "eval.episodes=5"]
    with killed_at(job, "_check_objective", 4):  # after a trial has paused, and before its score is on disk
        assert command(*HALVING, *search) == 137
    assert "rounds cannot change" in command("resume", "sweep", "hydra.sweeper.rounds=2")
    capsys.readouterr()
    assert command("resume", "sweep") == 0
    record = searched()
    last, second, winner = sorted(record.trials, key=lambda trial: len(trial.scores))
    assert record.shares == [0.25, 0.5, 1] and record.winner == winner.job
    assert last.scores[0] <= min(second.scores[0], winner.scores[0]) and second.scores[1] <= winner.scores[1]
    for trial, steps in ((last, 32), (second, 64), (winner, 128)):
        row = rows(f"sweep/{trial.job}")[-1]
        assert (row["env_steps"], row["eval_return_mean"]) == (steps, trial.scores[-1])
        assert Path(f"sweep/{trial.job}/result.json").exists() == (trial is winner)
    table = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
    assert [(int(row[1]), row[3]) for row in table] == [(winner.job, "100%"), (second.job, "50%"), (last.job, "25%")]

    train("lone", *winner.settings, "stop.env_steps=128", "eval.episodes=5", "threads=1")
    assert weights(f"sweep/{winner.job}").equal(weights("lone")) and untimed(f"sweep/{winner.job}") == untimed("lone")

    with Path(f"sweep/{last.job}/metrics.jsonl").open("a") as file:  # however lucky, it stays behind
        print(json.dumps({"env_steps": 32, "eval_return_mean": 999}), file=file)
    tables, page = reported()
    assert [row["settings"] for row in tables["ranking"]] == [trial.settings[0] for trial in (winner, second, last)]
    assert [row["value"] for row in tables["rounds"] if row["won"]] == winner.scores and not tables["comparisons"]
    assert "for the steps of 1.75 whole ones" in page and page.count("(stopped early)") == 2


@pytest.mark.slow
def test_a_winner_s_schedule_is_what_it_trained_by_and_can_be_replayed(capsys):
    changing = [LR, "algorithm.clip=interval(0.1,0.3)", "algorithm.gamma=interval(0.8,0.99)", "model.hidden=[4],[8]"]
    search = [*PBT, "hydra.sweeper.n_trials=2", "hydra.sweeper.rounds=3", "stop.env_steps=192", *changing]
    with killed_at(shutil, "copytree", 1):  # with a member's folder half replaced
        assert command(*search, "objective=clip") == 137  # so that a change which raises it wins
    assert command("resume", "sweep") == 0
    record, schedule = searched(), json.loads(Path("sweep/schedule.json").read_text())
    winner = f"sweep/{record.winner}"
    for stage in (1, 2):
        worse, better = sorted(record.trials, key=lambda trial: trial.scores[stage - 1])
        assert (worse.donors[stage], better.donors[stage]) == (better.job, None)
    assert schedule["changes"] and all(len(change["settings"]) == 3 for change in schedule["changes"])

    def scheduled(key, share):
        lines = schedule["start"] + [line for c in schedule["changes"] if c["at"] <= share for line in c["settings"]]
        return float(dict(line.split("=") for line in lines)[key])

    assert [row["env_steps"] for row in rows(winner)] == list(range(32, 193, 32))
    for row in rows(winner):
        share = row["env_steps"] / 192
        assert row["clip"] == scheduled("algorithm.clip", share)
        assert row["lr"] == pytest.approx(scheduled("algorithm.lr", share) * (1 - share))
    assert OmegaConf.load(f"{winner}/config.yaml").algorithm.gamma == scheduled("algorithm.gamma", 1)

    _, *replay = shlex.split(capsys.readouterr().out.split("schedule with: ")[1])
    assert command(*replay, "hydra.sweep.dir=again") == 0
    assert weights("again/0").equal(weights(winner)) and untimed("again/0") == untimed(winner)

    tables, page = reported()
    path = sorted((row["share"], row["value"]) for row in tables["rounds"] if row["won"])
    assert [value for _, value in path] == [scheduled("algorithm.clip", share) for share in (0, 0.5, 0.9)]
    assert page.count("<small>from ") == 2


def test_a_member_is_the_mean_of_its_seeds_and_one_that_failed_is_replaced():
    search = ["hydra.sweeper.n_trials=2", "hydra.sweeper.rounds=2", "stop.env_steps=64", "seed=0,1"]
    env = [f"env.id={PARTS}:Pays", "env.kwargs.spread=5", "algorithm.epochs=1,2", "env.kwargs.pay=1,13"]
    assert command(*PBT, *search, *env) == 0
    failed, sound = searched().trials
    assert failed.scores[0] is None and failed.donors == [None, 1] and "env.kwargs.pay=1" in failed.settings
    returns = [result(f"sweep/0/seed-{seed}")["eval_return_mean"] for seed in (0, 1)]
    assert returns[0] != returns[1] and failed.scores[1] == sound.scores[0] == pytest.approx(statistics.mean(returns))
    assert [OmegaConf.load(f"sweep/0/seed-{seed}/config.yaml").seed for seed in (0, 1)] == [0, 1]


def test_what_cannot_work_is_refused_and_leaves_nothing():
    assert "checkpoint.enabled" in command(*HALVING, LR, "checkpoint.enabled=false")
    assert "shares of their budget" in command(*PBT, LR, "stop.episode_return=5")
    assert "hydra.sweeper.factor=1.0 is out of range" in command(*HALVING, LR, "hydra.sweeper.factor=1")
    assert "Did you mean 'algorithm.lr'" in command(*HALVING, "algorithm.lrr=interval(0,1)")
    assert "this search has none" in command(*PBT, "algorithm.share_encoder=true,false", "runner.num_envs=2,4")
    schedule = {"format_version": 1, "start": ["env.id=trap.py:Env"], "changes": []}
    for change, cause in (({}, "--trust"), ({"changes": [{"at": 0.5, "settings": ["plugins=[x.py]"]}]}, "no schedule")):
        Path("schedule.json").write_text(json.dumps(schedule | change))
        assert cause in command(*PBT, "hydra.sweeper.replay=schedule.json")
    assert not Path("sweep").exists()
