"""A resume is the same experiment or is refused, and nothing of the user's is lost."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import rltrain
from commands.support import PARTS, TINY_PPO, command, result, rows, train, weights
from rltrain import Callback, UserError
from rltrain.persistence.migrations import VERSION
from rltrain.support import states

pytestmark = pytest.mark.usefixtures("scratch")

LONGER = "stop.env_steps=160"
REPLAY = ["algorithm=dqn", *TINY_PPO[:5], "algorithm.learning_starts=8", "algorithm.batch_size=8", "eval.episodes=0"]
GAME = ["env=pettingzoo", "env.id=classic/tictactoe-v3"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def untimed(folder):
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows(folder)]


def test_an_earlier_checkpoint_starts_a_branch_and_the_run_stays_whole():
    train("run", LONGER, "checkpoint.every_seconds=0", "metrics.every_steps=32", base=REPLAY)
    before, earlier = contents("run"), Path("run/checkpoints/iteration-0000000003.zip")
    assert rltrain.resume(earlier, ["stop.env_steps=128"]).env_steps == 128
    again = rltrain.resume(earlier)
    assert again.run_dir.name == "run-from-3-2" and contents("run") == before
    assert weights(again.run_dir).equal(weights("run")) and untimed(again.run_dir) == untimed("run")
    assert "cannot change" in command("resume", earlier, "seed=1")
    assert not Path("run-from-3-3").exists()


def test_a_best_policy_is_no_checkpoint_and_its_damage_stops_nothing(warnings):
    train("run")
    assert "init_from=run/best.zip" in command("resume", "run/best.zip", LONGER)
    os.truncate("run/best.zip", 100)
    Path("run/run.json").unlink()
    assert command("report", "run") == 0
    assert rltrain.resume("run", [LONGER]).env_steps == 160
    assert "best.zip" in warnings[0] and rltrain.load_policy("run/best.zip")


def test_callbacks_from_python_are_asked_for_by_name():
    class Cooling(Callback):
        pass

    train("run", callbacks=[Cooling(), Cooling()])
    assert "Cooling, Cooling" in command("resume", "run", LONGER)
    with pytest.raises(UserError, match=r"Python: Cooling\."):
        rltrain.resume("run", [LONGER], callbacks=[Cooling()])
    rltrain.resume("run", [LONGER], callbacks=[Cooling(), Cooling()])
    assert command("resume", "run", "stop.env_steps=192", "--drop-callbacks") == 0
    assert command("resume", "run", "stop.env_steps=224") == 0


def test_an_opponent_that_has_changed_is_named():
    train("rival", *GAME)
    train("run", *GAME, "eval.opponent=rival")
    rltrain.resume("rival", [LONGER])
    assert "eval.opponent names has changed" in command("resume", "run", LONGER)
    assert command("resume", "run", LONGER, "eval.opponent=rival") == 0


@pytest.mark.slow
def test_from_another_folder_the_env_its_files_and_the_database_are_the_same(tmp_path):
    def rltrain_in(folder, *arguments):
        Path(folder).mkdir(exist_ok=True)
        subprocess.run([Path(sys.executable).with_name("rltrain"), *arguments], cwd=folder, check=True)

    Path("project").mkdir()
    Path("project/length").write_text("5")
    Path("project/maze.py").write_text(
        "import os, gymnasium\ndef Maze():\n"
        "    limit = int(open('length').read()) if os.path.exists('length') else 3\n"
        "    return gymnasium.make('CartPole-v1', max_episode_steps=limit)"
    )
    rltrain_in("project", *TINY_PPO, "env.id=maze:Maze", "logger=[mlflow]", "stop.env_steps=32", "hydra.run.dir=../run")
    rltrain_in("elsewhere", "resume", "../run", LONGER)
    assert (result("run")["episode_length_mean"], list(Path("elsewhere").iterdir())) == (5, [])
    shutil.rmtree("project")
    rltrain_in("elsewhere", "eval", "../run", "--episodes=1")


@pytest.mark.parametrize("name", ["policy.zip", "config.yaml", "metrics.jsonl", "run.json", "checkpoints/notes"])
def test_a_folder_with_a_file_that_a_run_would_write_is_refused(name):
    Path("models", name).parent.mkdir(parents=True)
    Path("models", name).write_text("mine")
    with pytest.raises(UserError, match=f"already holds {name.partition('/')[0]}"):
        train("models")
    assert contents("models") == {Path("models", name): b"mine"}


def test_no_command_writes_over_a_file_of_the_user_s():
    train("run", f"env.id={PARTS}:Pays", "checkpoint.keep=1")
    mine = ["policy.onnx", "report.html", "video.mp4", "checkpoints/iteration-1 kept.zip", "checkpoints/segments/notes"]
    for path in (*(Path("run", name) for name in mine), Path("precious")):
        path.write_text("mine")
    Path("run/.config.yaml.partial").symlink_to(Path("precious").resolve())
    writers = [("export", "run"), ("report", "run"), ("eval", "run", "--episodes=1", "--video")]
    assert all("rltrain did not write it" in command(*arguments) for arguments in writers)
    rltrain.resume("run", [LONGER])
    assert {path.read_text() for path in (*(Path("run", name) for name in mine), Path("precious"))} == {"mine"}
    for name in mine[:3]:
        Path("run", name).unlink()
    assert [command(*arguments) for arguments in 2 * writers] == [0] * 6
    Path("sweep").mkdir()
    Path("sweep/multirun.yaml").write_text("mine")
    assert "already holds multirun.yaml" in command("-m", *TINY_PPO, "hydra.sweep.dir=sweep")


@pytest.mark.slow
def test_a_recording_that_is_ended_or_runs_out_of_room_leaves_nothing():
    train("run")
    before, line = set(Path("run").rglob("*")), [sys.executable, "-m", "rltrain", "record", "run", "--episodes=100000"]
    process = subprocess.Popen(line)
    while not list(Path("run").glob("datasets/.partial*/dataset/data/*.hdf5")):
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    full = subprocess.run(
        line, capture_output=True, text=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**19,) * 2)
    )
    assert (full.returncode, set(Path("run").rglob("*"))) == (1, before)
    assert full.stderr.startswith("rltrain: Cannot write in")


@pytest.mark.parametrize(
    "overrides",
    [
        ["runner.fragment_length=1e9"],
        ["runner.fragment_length=1e6", "runner.num_envs=1e6"],
        ["connector=[frame_stack]", "connector.frame_stack.frames=1e9"],
        ["algorithm.batch_size=1e9"],
        ["algorithm=dqn", "buffer.n_step=1e9"],
        ["model.hidden=[100000,100000]"],
        ["model.hidden=[32000,32000,32000]", "model.init=uniform"],
        ["model=gtrxl", "model.memory_len=1e9"],
        ["threads=1e6"],
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(overrides):
    start = time.process_time()
    with pytest.raises(UserError, match=r"(at most|limit (of|is)) [\w' ]*\d"):
        train("run", *overrides, base=[])
    assert time.process_time() - start < 2


def test_a_file_that_unpacks_to_far_more_than_its_size_is_refused_and_a_zipped_again_one_opens():
    train("run")
    with zipfile.ZipFile("run/policy.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for name, extra in (("plain.zip", {}), ("bomb.zip", {"arrays": bytes(2**25)})):
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, data in (members | extra).items():
                archive.writestr(member, data)
    assert rltrain.load_policy("plain.zip")
    with pytest.raises(UserError, match="limit is 32 times its size"):
        rltrain.load_policy("bomb.zip")
    states.save(Path("other.zip"), {}, version=VERSION)
    with pytest.raises(UserError, match="holds no policy"):
        rltrain.load_policy("other.zip")
    with open("run/config.yaml", "a") as file:
        file.write("a: &a [1, 1]\nb: [*a, *a]\n")
    assert "damaged" in command("resume", "run")


WITHOUT_POSIX = """
import mmap, os, signal, sys
# These choose their calls by the platform's name, as they are imported.
import psutil, filelock, matplotlib.figure, numba, platformdirs, torch, torch._dynamo, rltrain.cli

for module, names in (
    (mmap, [name for name in dir(mmap) if name.startswith(("MAP_", "MADV_", "PROT_"))]),
    (os, "fork register_at_fork killpg setsid getpgid getuid geteuid sched_getaffinity statvfs O_DIRECTORY".split()),
    (os, "pread pwrite posix_fallocate posix_fadvise sysconf uname wait4 mkfifo chown nice".split()),
    (signal, "SIGKILL SIGUSR1 SIGUSR2 SIGHUP SIGALRM SIGPIPE SIGCHLD alarm pthread_sigmask setitimer".split()),
):
    for name in names:
        vars(module).pop(name, None)
sys.modules |= dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"])
for arguments in {commands!r}:
    sys.argv[1:] = arguments
    rltrain.cli.main()
"""


@pytest.mark.slow
def test_the_default_path_uses_no_name_that_only_posix_has():
    launch = [*REPLAY, "stop.env_steps=32"]
    commands = [[*launch, "hydra.run.dir=run"], ["resume", "run", LONGER], ["eval", "run", "--episodes=1"]]
    commands += [["-m", *launch, "buffer=prioritized", "hydra.sweep.dir=sweep"], ["report", "run", "sweep"]]
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX.format(commands=commands)], check=True)
    assert result("run")["env_steps"] == 160 and "2 runs" in Path("report.html").read_text()
