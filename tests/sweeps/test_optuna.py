import json
import sqlite3
import statistics
from contextlib import closing
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from commands.support import PARTS, TINY_PPO, command, result, train, weights
from rltrain.sweeps.folder import SweepFolder

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.usefixtures("scratch")

SEARCH = ["-m", *TINY_PPO, "stop.env_steps=32", "hydra.sweep.dir=sweep", "hydra/sweeper=optuna"]
PAYS = f"env.id={PARTS}:Pays"
ANY_PAY = [PAYS, "env.kwargs.pay=interval(0.0,9.0)", "hydra.sweeper.n_jobs=1"]


def jobs(folder="sweep"):
    return SweepFolder(Path(folder)).jobs()


def best(folder="sweep"):
    return OmegaConf.load(f"{folder}/optimization_results.yaml")


@pytest.mark.slow
def test_each_trial_is_the_mean_of_its_seeds_and_resumes_within_a_trial(capsys):
    assert command(*SEARCH, "seed=0,1,2", "algorithm.lr=interval(1e-4,1e-2)", "hydra.sweeper.n_trials=2") == 0
    returns = [[result(f"sweep/{job}/seed-{seed}")["eval_return_mean"] for seed in range(3)] for job in range(2)]
    highest, found = max(returns, key=statistics.mean), best()
    assert len(set(highest)) > 1
    assert found.best_value == pytest.approx(statistics.mean(highest)) and list(found.best_params) == ["algorithm.lr"]
    output = capsys.readouterr().out
    header, first = (line.split() for line in output[output.index("rank  job") :].splitlines()[:2])
    assert header[2:7] == ["IQM", "eval_return_mean", "seed=0", "seed=1", "seed=2"]
    assert list(map(float, first[2:6])) == pytest.approx([statistics.mean(highest), *highest], rel=1e-5)

    lr = OmegaConf.load("sweep/1/seed-2/config.yaml").algorithm.lr
    train("lone", "seed=2", "threads=1", "stop.env_steps=32", f"algorithm.lr={lr}")
    finished = result("sweep/1/seed-1")
    Path("sweep/1/seed-2").rename("lost")
    assert command("resume", "sweep") == 0
    assert weights("sweep/1/seed-2").equal(weights("lone")) and result("sweep/1/seed-1") == finished
    assert best() == found


@pytest.mark.slow
def test_a_resumed_search_asks_for_the_trials_of_one_that_never_stopped(capsys):
    search = [*SEARCH, *ANY_PAY, "hydra.sweeper.sampler.n_startup_trials=2"]
    assert command(*search, "hydra.sweeper.n_trials=4", "hydra.sweep.dir=whole") == 0
    returns = [result(f"whole/{job}")["eval_return_mean"] for job in range(4)]
    assert best("whole").best_value == max(returns) > min(returns)
    assert capsys.readouterr().out.splitlines()[2].split()[:2] == ["1", str(returns.index(max(returns)))]

    assert command(*search, "hydra.sweeper.n_trials=3") == 0
    Path("sweep/2/result.json").unlink()
    assert "would no longer compare" in command("resume", "sweep", "stop.env_steps=99")
    assert command("resume", "sweep", "hydra.sweeper.n_trials=4") == 0
    assert jobs() == jobs("whole") and result("sweep/2")["eval_return_mean"] == returns[2]


def test_a_grid_is_tried_once_with_its_failed_trials_and_in_the_objective_s_direction(capsys):
    grid = [PAYS, "env.kwargs.pay=range(1,14,6)", "hydra/sweeper/sampler=grid", "objective=-eval_return_mean"]
    assert "1 of 3 jobs failed" in command(*SEARCH, *grid)
    assert sorted(job.overrides[0] for job in jobs()) == [f"env.kwargs.pay={pay}" for pay in (1, 13, 7)]
    assert best() == {"name": "optuna", "best_params": {"env.kwargs.pay": 1}, "best_value": 1}
    assert capsys.readouterr().out.splitlines()[2].endswith("env.kwargs.pay=1")
    before = jobs()
    assert "1 of 3 jobs failed" in command("resume", "sweep") and jobs() == before


def test_a_search_does_not_go_on_without_its_objective():
    assert "stopped early, and 1 of 1 jobs" in command(*SEARCH, *ANY_PAY, "hydra.sweeper.n_trials=3", "objective=score")


def test_a_search_of_the_first_release_keeps_its_space_and_its_trials():
    """Its Optuna drew other trials than today's would, with the seed as a setting and with a range's end."""
    arguments = [*SEARCH, PAYS, "env.kwargs.pay=range(1,90)", "seed=0,1", "hydra.sweeper.n_trials=1"]
    overrides = ["env.kwargs.pay=90", "seed=1", "compile=False", *TINY_PPO[1:], "stop.env_steps=32", PAYS]
    train("sweep/0", *overrides)
    plan = {"name": "old", "arguments": arguments, "cwd": str(Path.cwd()), "objective": "eval_return_mean"}
    Path("sweep/sweep.json").write_text(json.dumps(plan | {"format_version": 1, "search": True, "changes": []}))
    Path("sweep/.jobs").mkdir()
    job = {"format_version": 1, "number": 0, "folder": "0", "overrides": overrides, "error": None}
    Path("sweep/.jobs/0.json").write_text(json.dumps(job))
    assert command("resume", "sweep", "hydra.sweeper.n_trials=2", "--trust") == 0
    assert jobs()[0].overrides == overrides and result("sweep/1")["eval_return_mean"] < 90
    assert best().best_params == {"env.kwargs.pay": 90, "seed": 1}


def test_a_study_of_optuna_2_is_copied_upgraded_and_added_to():
    with closing(sqlite3.connect("study.db")) as database:
        database.executescript(Path(__file__).with_name("optuna-2.10.sql").read_text())
    old = Path("study.db").read_bytes()
    study = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=lr", "hydra.sweeper.n_trials=1"]
    space = ["algorithm.lr=tag(log,interval(1e-4,1e-2))", "algorithm.normalize_advantages=true,false"]
    assert command(*SEARCH, PAYS, *study, *space, "algorithm.epochs=range(1,3)") == 0
    assert [trial.value for trial in optuna.load_study(study_name="lr", storage="sqlite:///study.db").trials] == [
        32,
        9,
        1,
    ]
    assert best().best_value == 32 and Path("study.db.v2.6.0.a").read_bytes() == old
    assert "adds trials to the same study" in command("resume", "sweep")


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["random", "cmaes", "nsgaii", "motpe"])
def test_the_other_samplers(sampler):
    more = ["env.kwargs.spread=interval(0,1)", f"hydra/sweeper/sampler={sampler}", "hydra.sweeper.n_trials=3"]
    assert command(*SEARCH, *ANY_PAY, *more) == 0
    assert len({job.overrides[0] for job in jobs()}) == 3
