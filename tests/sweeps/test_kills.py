import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from commands.support import TINY_PPO, command, result, weights
from rltrain.sweeps.folder import SweepFolder

pytestmark = pytest.mark.usefixtures("scratch")

LAUNCH = ["-m", *TINY_PPO, "stop.env_steps=64", "hydra.sweep.dir=sweep"]
MORTAL = f"env.id={Path(__file__).with_name('hazards.py')}:Mortal"
SLOW = pytest.mark.slow
LAUNCHERS = {
    "basic": [],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
    "submitit": ["hydra/launcher=submitit_local"],
}


@pytest.fixture(autouse=True)
def own_processes(monkeypatch):
    monkeypatch.delenv("RLTRAIN_JOBS_IN_PROCESS", raising=False)
    monkeypatch.setattr(pytest.importorskip("submitit").Job, "_results_timeout_s", 1)  # its wait for a slow disk


@pytest.mark.parametrize(
    "launcher", ["basic", pytest.param("joblib", marks=SLOW), pytest.param("submitit", marks=SLOW)]
)
def test_a_killed_job_fails_alone(launcher):
    assert command(*LAUNCH, MORTAL, *LAUNCHERS[launcher], "env.kwargs.pay=-9,2") == "rltrain: 1 of 2 jobs failed."
    dead, alive = SweepFolder(Path("sweep")).jobs()
    assert "killed" in dead.error and not alive.error and result("sweep/1")["eval_return_mean"] == 2


@SLOW
def test_a_sweep_under_joblib_owes_nothing_to_the_one_before(tmp_path, monkeypatch):
    for pay in (2, 3):
        (tmp_path / str(pay)).mkdir()
        monkeypatch.chdir(tmp_path / str(pay))
        assert command(*LAUNCH, MORTAL, *LAUNCHERS["joblib"], f"env.kwargs.pay={pay}") == 0
        assert result("sweep/0")["eval_return_mean"] == pay


@SLOW
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_halving_goes_on_after_a_segfault_in_a_later_round(launcher):
    search = ["hydra/sweeper=halving", "hydra.sweeper.n_trials=3", "hydra.sweeper.rounds=2", "hydra.sweeper.factor=2"]
    more = ["env.kwargs.pay=-11,2,3", "objective=-eval_return_mean", "seed=14"]  # which draws each once
    assert "1 of 3 jobs failed" in command(*LAUNCH, MORTAL, *LAUNCHERS[launcher], *search, *more)
    record = SweepFolder(Path("sweep")).read_search()
    assert sorted((trial.scores for trial in record.trials), key=lambda scores: scores[0]) == [[-11, None], [2, 2], [3]]


@SLOW
@pytest.mark.parametrize(
    ("launcher", "how"), [("basic", "launcher"), ("basic", "ctrl-c"), ("joblib", "all"), ("submitit", "all")]
)
def test_a_population_that_is_killed_resumes_to_the_same_end(launcher, how, monkeypatch):
    search = [*LAUNCH, "hydra/sweeper=pbt", "hydra.sweeper.n_trials=2", "hydra.sweeper.rounds=3"]
    search += ["algorithm.lr=interval(1e-3,1e-2)", "stop.env_steps=1920"]
    line = [sys.executable, "-m", "rltrain", *search, *LAUNCHERS[launcher]]
    with psutil.Popen(line, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        while "Round 2" not in (said := process.stderr.readline()):
            assert said
        while not any('"env_steps": 704,' in path.read_text() for path in Path("sweep").glob("*/metrics.jsonl")):
            time.sleep(0.02)
        children = process.children(recursive=True)
        send = os.kill if how == "launcher" else os.killpg
        send(process.pid, signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
        if how == "ctrl-c":
            assert "Traceback" not in process.stderr.read() and process.wait() == 130
    try:
        assert command("resume", "sweep") == 0
        psutil.wait_procs(children, timeout=10)
        assert not [child for child in children if child.is_running() and child.status() != "zombie"]
    finally:
        for child in filter(psutil.Process.is_running, children):
            child.kill()
    monkeypatch.setenv("RLTRAIN_JOBS_IN_PROCESS", "1")
    assert command(*search, "hydra.sweep.dir=whole") == 0
    assert SweepFolder(Path("sweep")).read_search() == SweepFolder(Path("whole")).read_search()
    assert all(weights(f"sweep/{job}").equal(weights(f"whole/{job}")) for job in range(2))
