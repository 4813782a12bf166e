"""`rltrain algorithm=bc dataset.path=...` on the logs that need a question or a setting."""

import gzip
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import rltrain
from commands.support import command
from datasets.logs import write

pytestmark = pytest.mark.usefixtures("scratch")


def clone(*settings, updates=1):
    quick = ["compile=false", "threads=1", "logger=[]", "model.hidden=[16]", "eval.episodes=0", "hydra.run.dir=run"]
    return command("algorithm=bc", *quick, "algorithm.batch_size=32", f"stop.updates={updates}", *settings)


def test_a_clone_of_rllibs_pendulum_plays_what_the_env_got(tmp_path):
    steps = {"obs": [[1, 0, 0]] * 40, "actions": [[0.9]] * 40, "rewards": [0] * 40, "dones": [1] * 40}
    (tmp_path / "log.json").write_text(json.dumps({"type": "SampleBatch", **steps}))
    settings = ["dataset.path=log.json", "env.id=Pendulum-v1", "algorithm.lr=0.02"]
    assert "dataset.action_units=normalized" in clone(*settings)
    assert clone(*settings, "dataset.action_units=normalized", updates=200) == 0
    assert rltrain.load_policy("run").act(np.float32([1, 0, 0])).item() == pytest.approx(1.8, abs=0.1)


class Battery(gym.Env):
    observation_space, action_space = Dict(soc=Box(0, 1, (1,)), price=Box(0, 9, (1,)), hour=Discrete(24)), Discrete(2)

    def reset(self, **_):
        return {"soc": np.float32([0.5]), "price": np.float32([1]), "hour": 0}, {}


@pytest.mark.parametrize(
    ("header", "settings"),
    [("soc,price,hour", []), ("charge,cost,h", ["dataset.columns.obs={hour:h,soc:charge,price:cost}"])],
)
@pytest.mark.one_in(2)
def test_columns_fill_the_envs_dict(tmp_path, monkeypatch, header, settings):
    monkeypatch.setitem(gym.registry, "Battery-v0", gym.envs.registration.EnvSpec("Battery-v0", Battery))
    rows = "0.5,1,3,1,0,True\n0.5,8,3,0,0,True\n" * 20
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(f"{header},action,reward,done\n{rows}".encode()))
    assert clone("dataset.path=log.csv.gz", "env.id=Battery-v0", "algorithm.lr=0.02", *settings, updates=40) == 0
    policy = rltrain.load_policy("run")
    assert [policy.act({"soc": np.float32([0.5]), "price": np.float32([p]), "hour": 3}) for p in (1, 8)] == [1, 0]


@pytest.mark.parametrize(
    ("marks", "read"),
    [
        ({"terminals": [0, 0, 1, 1], "episode_terminals": [0, 0, 0, 1]}, "1 episodes, 4 steps, mean return 15 "),
        ({"env_id": [0, 1, 0, 1], "episode": [0] * 4, "done": [0, 0, 1, 1]}, "2 episodes, 4 steps, mean return 7.5 "),
        ({"episode_starts": [1, 0, 1, 0]}, "2 episodes, 3 steps, mean return 3.5 "),
    ],
)
@pytest.mark.one_in(2)
def test_a_run_says_which_episodes_it_found(tmp_path, capfd, marks, read):
    write(tmp_path / "log.h5", {"obs": [0.0, 1, 2, 3], "actions": [0, 1, 0, 1], "rewards": [1, 2, 4, 8], **marks})
    assert clone("dataset.path=log.h5", "runner.holdout=0") == 0
    assert f"Read {read}" in "".join(capfd.readouterr())
