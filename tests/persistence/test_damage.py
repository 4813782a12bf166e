"""Kills, full disks, damaged files and second processes."""

import errno
import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import rltrain
from commands.support import weights
from probes import Counter
from rltrain import Callback, UserError
from rltrain.persistence.migrations import VERSION
from rltrain.support import states

DQN = ["algorithm=dqn", "buffer=prioritized", "model.hidden=[8]", "algorithm.learning_starts=20", "buffer.capacity=100"]
DQN += [
    "algorithm.replay_ratio=0.1",
    "runner.fragment_length=20",
    "metrics.every_steps=10",
    "checkpoint.every_seconds=0",
]
# Tests here compare runs that began with unlike budgets, so nothing may follow from the budget.
DQN += ["buffer.beta_schedule=constant", "algorithm.epsilon_steps=1000", "algorithm.noise_hold_steps=1000"]
ENVS = Path(__file__).with_name("envs.py")
KILLS = int(os.environ.get("RLTRAIN_TEST_KILLS", 3))


def launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "rltrain", *map(str, arguments)], stderr=subprocess.PIPE, text=True)


def wait_for_progress(process, run_dir):
    def newest():
        return max((run_dir / "checkpoints").glob("iteration-*"), default=None)

    before = newest()
    while newest() == before or not (run_dir / "config.yaml").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_kills_at_random_moments_lose_and_repeat_nothing(train, rows, tmp_path):
    run_dir, rng = tmp_path / "killed", random.Random(0)
    overrides = [
        *DQN,
        "algorithm.lr_schedule=constant",
        "logger=[jsonl]",
        "eval.episodes=2",
        "eval.every_steps=60",
        f"env.id={ENVS}:Levels",
        f"plugins=[{ENVS}]",
        "callback=[curriculum]",
        "compile=false",
        "device=cpu",
    ]
    for kill in range(KILLS):
        process = launch("resume", run_dir) if kill else launch(*overrides, f"hydra.run.dir={run_dir}")
        wait_for_progress(process, run_dir)
        if kill == 0:
            with pytest.raises(UserError, match="Another process"):
                rltrain.resume(run_dir)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()

    process = launch("resume", run_dir)
    wait_for_progress(process, run_dir)
    process.terminate()
    assert "rltrain resume" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    budget = f"stop.env_steps={rows(run_dir)[-1]['env_steps'] + 100}"
    rltrain.resume(run_dir, [budget])
    whole = train(*overrides, budget, "checkpoint.enabled=false").run_dir
    assert rows(run_dir) == rows(whole) and weights(run_dir).equal(weights(whole))


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, rows, tmp_path, notices):
    class Fill(Callback):
        """From here on no file can grow past the metrics' size plus half a row, so that a row is torn."""

        dispensable = True

        def on_iteration_end(self, run):
            if run.iterations == 3:
                resource.setrlimit(
                    resource.RLIMIT_FSIZE, ((run.directory / "metrics.jsonl").stat().st_size * 7 // 4, hard)
                )

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            train(*DQN, "stop.env_steps=200", f"hydra.run.dir={tmp_path}/full", callbacks=[Fill()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert any("No checkpoint was written" in notice for notice in notices)
    assert not (tmp_path / "full/metrics.jsonl").read_text().endswith("\n")
    rltrain.resume(tmp_path / "full")
    assert rows(tmp_path / "full") == rows(train(*DQN, "stop.env_steps=200").run_dir)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "damage", [flip_a_byte, lambda path: os.truncate(path, 100), lambda path: path.write_bytes(b"")]
)
def test_a_damaged_checkpoint_is_passed_over_and_named(train, rows, notices, damage):
    overrides = [*DQN, "algorithm.lr_schedule=constant"]
    run_dir = train(*overrides, "stop.env_steps=100").run_dir
    newest = max(run_dir.glob("checkpoints/*.zip"))
    damage(newest)
    rltrain.resume(run_dir, ["stop.env_steps=160"])
    assert any(newest.name in notice and "damaged" in notice for notice in notices)
    assert rows(run_dir) == rows(train(*overrides, "stop.env_steps=160").run_dir)
    for path in run_dir.glob("checkpoints/segments/*.zip"):
        damage(path)
    with pytest.raises(UserError, match="No other checkpoint is whole"):
        rltrain.resume(run_dir, ["stop.env_steps=200"])


def test_a_run_whose_checkpoints_are_gone_is_not_started_over(train):
    run_dir = train(*DQN, "stop.env_steps=40").run_dir
    shutil.rmtree(run_dir / "checkpoints")
    policy = (run_dir / "policy.zip").read_bytes()
    with pytest.raises(UserError, match=r"no checkpoint.*init_from"):
        rltrain.resume(run_dir, ["stop.env_steps=80"])
    assert (run_dir / "policy.zip").read_bytes() == policy


def test_a_newer_format_is_refused(train):
    run_dir = train(*DQN, "stop.env_steps=20").run_dir
    for path in (max(run_dir.glob("checkpoints/*.zip")), run_dir / "policy.zip"):
        states.save(path, {}, version=99)
    for call in (lambda: rltrain.resume(run_dir, ["stop.env_steps=40"]), lambda: rltrain.load_policy(run_dir)):
        with pytest.raises(UserError, match=r"format version 99.*Upgrade rltrain"):
            call()


def test_loading_runs_no_pickled_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    for write in (torch.save, lambda state, path: path.write_bytes(pickle.dumps(state))):
        write({"format_version": 1, "policies": Trap()}, tmp_path / "policy.zip")
        with pytest.raises(UserError, match="rltrain did not write it"):
            rltrain.load_policy(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_checkpoints_share_their_rows_and_few_are_kept(train):
    class Count(Callback):
        written = {}

        def on_iteration_end(self, run):
            for path in set(run.directory.glob("checkpoints/segments/*")) - set(self.written):
                self.written[path] = len(states.load(path, version=VERSION)["slots"])

    run_dir = train(*DQN, "stop.env_steps=400", env=Counter, callbacks=[Count()]).run_dir
    assert list(Count.written.values()) == [30] * 19  # 20 steps, and the first observation of each of 10 episodes
    assert len(list(run_dir.glob("checkpoints/*.zip"))) == 3
    assert len(list(run_dir.glob("checkpoints/segments/*"))) <= 100 / 20 + 3

    shutil.rmtree(run_dir / "checkpoints/segments")  # a policy needs no buffer
    for path in (run_dir, max(run_dir.glob("checkpoints/*.zip"))):
        assert rltrain.load_policy(path).act([0, 0]) in range(3)


@pytest.mark.slow
def test_the_best_policy_is_kept(train, rows):
    run_dir = train(
        "stop.env_steps=3000", "eval.episodes=2", "eval.every_steps=500", "runner.num_envs=8", "algorithm.lr=0.1"
    ).run_dir
    best = max((row for row in rows(run_dir) if "eval_return_mean" in row), key=lambda row: row["eval_return_mean"])
    saved = states.load(run_dir / "best.zip", version=VERSION)
    assert (saved["env_steps"], saved["eval_return_mean"]) == (best["env_steps"], best["eval_return_mean"])


def test_a_run_records_what_made_it_and_outlives_its_source_files(train, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    (project / "game.py").write_text("from probes import Counter as Game\n")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm first"):
        subprocess.run(["git", *command.split()], check=True)
    (project / "game.py").write_text("from probes import Counter as Game  # edited\n")
    run_dir = train(*DQN, "env.id=game.py:Game", "stop.env_steps=20").run_dir
    record = json.loads((run_dir / "run.json").read_text())
    assert record["packages"]["torch"] == torch.__version__.partition("+")[0]
    assert record["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert record["git"]["changed"] == ["game.py"]
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    for steps in (40, 60):
        run_dir = shutil.move(run_dir, tmp_path / f"moved{steps}")
        assert rltrain.resume(run_dir, [f"stop.env_steps={steps}"]).env_steps == steps
