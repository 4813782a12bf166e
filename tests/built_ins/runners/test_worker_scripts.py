"""Users' own programs, each in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import psutil
import pytest

import rltrain
from built_ins.runners.support import ENVS, QUIET, SMALL, Watcher, survivors, train

# It has no __main__ guard, and its env is a lambda that makes an id that is registered to a class of __main__.
SCRIPT = """
import sys
import gymnasium as gym
import rltrain

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, REWARD, True, False, {}

class Announce(rltrain.Callback):
    def on_episode_end(self, run, episode):
        if run.iterations == 2 and episode.env == 0:
            print("return", episode.episode_return, flush=True)

REWARD = 4.0
gym.register("Mine-v0", "__main__:Mine")
rltrain.train(sys.argv[1:], env=lambda: gym.make("Mine-v0"), callbacks=[Announce()])
"""


@contextlib.contextmanager
def script_in_mid_run(folder, runner):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", *QUIET, *SMALL, f"runner={runner}", "hydra.run.dir=run"]
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(
            [*command, "stop.env_steps=1e9"], cwd=folder, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as trainer,
    ):
        try:
            line = next((line for line in trainer.stdout if line.startswith(b"return")), None)
            assert line == b"return 4.0\n", (folder / "errors").read_text()
            yield trainer, psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.kill()


@pytest.mark.parametrize("runner", ["subprocess", "ray"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
@pytest.mark.one_in(4)
def test_no_process_outlives_the_trainer(runner, number, request, tmp_path):
    if runner == "ray":
        request.getfixturevalue("own_ray")
    with script_in_mid_run(tmp_path, runner) as (trainer, family):
        assert len(family) >= 2
        listening = [c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert not any("dashboard.py" in part for process in family for part in process.cmdline())
        (os.killpg if number == signal.SIGINT else os.kill)(trainer.pid, number)  # a terminal signals the whole group
        trainer.wait()
    assert not survivors([process.pid for process in family])
    if number == signal.SIGINT:
        errors = (tmp_path / "errors").read_text()
        assert "rltrain resume" in errors
        assert "takes over" not in errors


PLUGIN = """
import gymnasium as gym
import rltrain
from rltrain.support.imports import import_object

class Short(import_object("{envs}:Counter")):
    pass

class AlwaysOne(rltrain.Connector):
    def to_env(self, actions):
        return actions * 0 + 1

class PaysTheAction(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(action), *rest

gym.register("PluginShort-v0", __name__ + ":Short", max_episode_steps=3)

@rltrain.hookimpl
def rltrain_register(register):
    register("connector", "always_one", AlwaysOne)
"""


def test_a_local_plugin_reaches_the_workers(runner, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGIN.format(envs=ENVS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(gym.registry, "PluginShort-v0", raising=False)
    overrides = ["plugins=[mine.py]", "connector=[always_one]", "env.id=PluginShort-v0", "runner.workers=1"]
    overrides += ["env.wrappers=[mine.py:PaysTheAction]", "stop.env_steps=60"]
    train(tmp_path / "run", *runner, *SMALL, *overrides, callbacks=[watcher := Watcher()])
    assert [episode.episode_return for episode in watcher.episodes] == [3] * 20


def test_an_env_that_cannot_travel(tmp_path):
    lock = threading.Lock()
    with pytest.raises(rltrain.UserError, match=r"cannot be sent to workers.*lock"):
        train(tmp_path, "runner=subprocess", env=lambda: lock and gym.make("CartPole-v1"))


@pytest.mark.slow
def test_a_sweep_under_joblib_equals_a_lone_run(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")

    overrides = [*SMALL, "runner=subprocess", "stop.env_steps=200"]
    command = [sys.executable, "-m", "rltrain", "-m", *QUIET, *overrides, "seed=1,2", "hydra/launcher=joblib"]
    subprocess.run([*command, "hydra.sweep.dir=sweep"], cwd=tmp_path, check=True)
    first, second = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("sweep/*/result.json")))
    alone = train(tmp_path / "alone", *overrides, "seed=2").metrics
    assert first["total_loss"] != second["total_loss"] == alone["total_loss"]
