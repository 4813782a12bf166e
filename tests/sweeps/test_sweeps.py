import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from commands.support import PARTS, QUICK, TINY_PPO, command, result, rows, train, weights
from rltrain.config import compose
from rltrain.sweeps import backends
from rltrain.sweeps.folder import SweepFolder

pytestmark = pytest.mark.usefixtures("scratch")

SWEEP = Path("sweep")
LAUNCH = ["-m", *TINY_PPO, "stop.env_steps=64", f"hydra.sweep.dir={SWEEP}"]
PAYS = f"env.id={PARTS}:Pays"
SIGNAL = [f"plugins=[{PARTS}]", "callback=[signal_once]", "stop.env_steps=160"]


def table(output):
    """The job and the objective in each row of the first table."""
    lines = output[output.index("rank  job") :].split("\n\n")[0].splitlines()[1:]
    return [tuple(line[4:].split()[:2]) for line in lines]


def in_a_process(*arguments):
    """In a process group of its own, which is what a terminal sends Ctrl-C to."""
    line = [sys.executable, "-m", "rltrain", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, start_new_session=True, timeout=120)


@pytest.mark.slow
def test_no_job_is_affected_by_an_earlier_one():
    assert command(*LAUNCH, "seed=1,2,1", "model.hidden=[512,512]") == 0
    train("lone", "seed=1", "threads=1", "model.hidden=[512,512]")
    assert weights("sweep/0").equal(weights("lone")) and weights("sweep/2").equal(weights("lone"))
    assert not weights("sweep/1").equal(weights("lone"))
    assert [len(rows(f"sweep/{job}")) for job in range(3)] == [len(rows("lone"))] * 3
    assert OmegaConf.load("sweep/0/config.yaml").threads == 1
    origins = [json.loads(Path(f"sweep/{job}/run.json").read_text()) for job in range(3)]
    assert {origin["sweep"] for origin in origins} == {SweepFolder(SWEEP).read_plan().name}
    assert "already holds a sweep" in command(*LAUNCH, "seed=1,2")


@pytest.mark.slow
def test_failed_jobs_leave_the_others_whole_and_ranked(capsys, warnings):
    assert command(*LAUNCH, PAYS, "env.kwargs.pay=1,13,3", "seed=0,-1") == "rltrain: 4 of 6 jobs failed."
    assert table(capsys.readouterr().out) == [("4", "3"), ("0", "1"), *((job, "failed") for job in "1235")]
    assert warnings[0] == "Job 1 failed: seed=-1 is out of range: it must be at least 0."
    assert "Traceback" in warnings[1] and "ZeroDivisionError: unlucky" in warnings[1]


def test_settings_are_ranked_by_their_mean_over_seeds(capsys):
    assert command(*LAUNCH, PAYS, "env.kwargs.pay=2,5", "seed=0,1", "objective=-episode_return_mean") == 0
    by_setting = capsys.readouterr().out.split("\n\n")[1].splitlines()[1:]
    assert [line.split() for line in by_setting] == [
        ["1", "2", "2", "env.kwargs.pay=2"],
        ["2", "2", "5", "env.kwargs.pay=5"],
    ]


def test_an_unknown_objective_is_named_and_can_be_put_right_without_training_again(capsys, warnings):
    assert "2 of 2 jobs failed" in command(*LAUNCH, PAYS, "env.kwargs.pay=2,5", "objective=episode_retrun_mean")
    assert "Did you mean 'episode_return_mean'" in warnings[0]
    before = result("sweep/0")
    capsys.readouterr()
    assert command("resume", SWEEP, "objective=episode_return_mean") == 0
    assert table(capsys.readouterr().out) == [("1", "5"), ("0", "2")]
    assert result("sweep/0") == before


@pytest.mark.slow
def test_swept_algorithms_take_settings_that_the_default_one_lacks():
    settings = ["algorithm=dqn,sac", "algorithm.learning_starts=7", "eval.episodes=0", "stop.env_steps=1"]
    assert command("-m", *QUICK, *settings, f"hydra.sweep.dir={SWEEP}") == 0
    configs = [OmegaConf.load(f"sweep/{job}/config.yaml").algorithm for job in range(2)]
    assert [(config.name, config.learning_starts) for config in configs] == [("dqn", 7), ("sac", 7)]


def test_a_refused_sweep_leaves_nothing():
    assert "Did you mean 'dqn'" in command(*LAUNCH, "algorithm=ppo,dqm")
    assert "one objective" in command(*LAUNCH, "objective=a,b")
    assert not SWEEP.exists()


def test_jobs_cannot_share_a_folder(warnings):
    assert "1 of 2 jobs failed" in command(*LAUNCH, "seed=0,1", "hydra.sweep.subdir=same")
    assert "same folder" in warnings[0]


def test_an_interrupted_sweep_resumes_after_a_move_and_can_train_on(capsys):
    assert command(*LAUNCH, *SIGNAL, "seed=1,0,2") == 130
    assert table(capsys.readouterr().out)[1:] == [("1", "unfinished")]
    finished = result("sweep/0")
    moved = shutil.move(SWEEP, "it's moved")
    assert command("resume", moved) == 0
    assert result(f"{moved}/0") == finished
    train("lone", "stop.env_steps=160")
    assert weights(f"{moved}/1").equal(weights("lone"))
    assert "cannot change" in command("resume", moved, "algorithm.lr=1")
    assert "out of range" in command("resume", moved, "stop.env_steps=-1")
    assert command("resume", moved, "stop.env_steps=250") == 0
    assert all(result(f"{moved}/{job}")["env_steps"] >= 250 for job in range(3))


def test_a_live_damaged_or_newer_sweep_is_refused():
    assert command(*LAUNCH) == 0
    with filelock.FileLock(SWEEP / ".jobs/launcher.lock"):
        assert "Another process" in command("resume", SWEEP)
    (SWEEP / "sweep.json").write_text('{"format_version": 99}')
    assert "format version 99" in command("resume", SWEEP)
    (SWEEP / "sweep.json").write_text('{"form')
    assert "damaged" in command("resume", SWEEP)


def test_a_mistake_in_a_single_run_gets_one_line(capsys):
    assert command("algorithm.lr=-1") == "rltrain: algorithm.lr=-1.0 is out of range: it must be at least 0."
    assert capsys.readouterr().err == ""


def test_runs_that_start_in_the_same_second_get_different_folders():
    assert [command(*TINY_PPO, "stop.env_steps=1") for _ in range(3)] == [0] * 3
    assert len(list(Path("outputs").glob("*/*/result.json"))) == 3


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (["hydra/launcher=joblib"], "launcher.n_jobs", 8),
        (["hydra/launcher=joblib", "threads=3"], "launcher.n_jobs", 2),
        (["hydra/launcher=joblib", "threads=3", "hydra.launcher.n_jobs=5"], "launcher.n_jobs", 5),
        (["hydra/launcher=joblib", "threads=2", "learners=2"], "launcher.n_jobs", 2),
        (["hydra/launcher=joblib", "runner=subprocess"], "launcher.n_jobs", 4),
        (["hydra/launcher=submitit_local", "runner=subprocess", "runner.workers=9"], "sweeper.max_batch_size", 1),
        (["hydra/launcher=submitit_slurm", "threads=4"], "launcher.cpus_per_task", 4),
        (["hydra/launcher=submitit_slurm"], "launcher.max_num_timeout", 20),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.max_num_timeout=0"], "launcher.max_num_timeout", 0),
    ],
)
def test_jobs_share_eight_cores(overrides, key, value, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setattr(pytest.importorskip("joblib"), "cpu_count", lambda: 8)
    config = compose.compose(overrides)
    backends.set_up_launcher(config)
    assert OmegaConf.select(config.hydra, key) == value


def local_files():
    """A plugin, an env module and a run to start from, all named relative to the working directory."""
    shutil.copy(PARTS, "my_parts.py")
    train("start", PAYS)
    return ["plugins=[my_parts.py]", "env.id=my_parts:Pays", "init_from=start", "hydra.job.chdir=true", *SIGNAL[1:]]


@pytest.mark.slow
def test_ctrl_c_under_joblib_saves_the_running_jobs_and_starts_no_more():
    pytest.importorskip("joblib")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "callback.signal_once.to=group"]
    # Only the signal ends the first two jobs, whichever of them is ahead.
    stopped = in_a_process(*LAUNCH, *local_files(), *launcher, "seed=0,1,2", "stop.env_steps=1000000")
    assert stopped.returncode == 130 and "Traceback" not in stopped.stderr
    assert ("0", "unfinished") in table(stopped.stdout) and not Path("sweep/2/config.yaml").exists()
    assert f"rltrain resume {SWEEP.resolve()}\n" in stopped.stderr
    assert max(Path("sweep/0/checkpoints").glob("*.zip")).name == "iteration-0000000002.zip"
    assert rows("sweep/0")[0]["threads"] == 1
    assert command("resume", SWEEP, "stop.env_steps=160", "hydra.launcher.n_jobs=1") == 0
    assert all(result(f"sweep/{job}")["env_steps"] >= 160 for job in range(3))
    assert not HydraConfig.initialized()


@pytest.mark.slow
def test_a_relative_dataset_and_a_config_folder_of_one_s_own_under_chdir():
    Path("data").mkdir()
    steps = {"observations": np.zeros((9, 2), np.float32), "actions": np.arange(9) % 2, "rewards": np.ones(9)}
    np.savez("data/x.npz", **steps, terminals=np.arange(9) % 3 == 2)
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/clone.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /algorithm: bc\ndataset: {path: data/x.npz}\nstop: {updates: 2}"
    )
    own = ["--config-dir", "mine", "experiment=clone", "hydra.job.chdir=true", f"hydra.sweep.dir={SWEEP}"]
    assert (
        command(*own, "seed=0,1", "compile=false", "logger=[jsonl]", "eval.episodes=0", "objective=updates", "-m") == 0
    )
    assert OmegaConf.load("sweep/1/config.yaml").dataset.path == str(Path("data/x.npz").resolve())
    (SWEEP / "1/result.json").unlink()
    with contextlib.chdir("data"):
        assert command("resume", "../sweep") == 0
    assert result("sweep/1")["updates"] >= 2


@pytest.mark.parametrize("signals", [["name_of_signal=SIGUSR2"], ["name_of_signal=SIGTERM", "later=SIGUSR2"]])
@pytest.mark.slow
def test_a_requeued_job_saves_and_resumes_by_itself(signals):
    pytest.importorskip("submitit")
    launcher = ["hydra/launcher=submitit_local", *(f"callback.signal_once.{item}" for item in signals)]
    assert command(*LAUNCH, *local_files(), *launcher) == 0
    assert "Requeued" in "".join(path.read_text() for path in SWEEP.glob(".submitit/*/*.out"))
    assert result("sweep/0")["started_at"] >= 64
    train("lone", PAYS, "init_from=start", "stop.env_steps=160")
    assert weights("sweep/0").equal(weights("lone"))


def test_the_commands_import_no_torch_before_they_need_it():
    modules = "rltrain.commands.train, rltrain.commands.resume, rltrain.commands.help, rltrain.report.page"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
