import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rltrain
from commands.support import command

pytestmark = pytest.mark.usefixtures("scratch")

RULES = """
def lean(obs): return int(obs[2] + obs[3] > 0)
def brake(obs): return -obs[2]
def three(obs): return 3
def half(obs): return 0.5
def nothing(obs): pass
def lost(obs): return float("nan")
def first_free(obs): return int(obs["action_mask"].argmax())
number = 1
"""


@pytest.fixture(autouse=True)
def rules(scratch):
    Path("rules.py").write_text(RULES)


def test_a_rule_is_recorded_and_scored_as_a_plain_loop_plays_it(capsys):
    assert command("record", "rules.py:brake", "env.id=Pendulum-v1", "--episodes", 2, "--output", "log.csv") == 0
    env = gym.make("Pendulum-v1").unwrapped
    for episode in (episodes := list(rltrain.read_dataset("log.csv"))):
        obs, actions = episode.get_observations(), episode.get_actions()
        np.testing.assert_allclose(actions, np.clip(-obs[:-1, 2], -2, 2), atol=1e-6)
        env.state = np.array([np.arctan2(obs[0, 1], obs[0, 0]), obs[0, 2]])
        assert sum(env.step([action])[1] for action in actions[:20]) == pytest.approx(
            sum(episode.get_rewards()[:20]), 1e-3
        )
    assert [(len(episode), episode.is_truncated) for episode in episodes] == [(200, True)] * 2
    assert command("eval", "rules.py:lean", "env.id=CartPole-v1", "eval.horizon=60", "--episodes", 4, "--json") == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["eval_return_mean"] == 60


def test_a_recording_in_batches_has_every_episode_and_takes_no_more_room_than_it_tried(monkeypatch):
    pytest.importorskip("minari")
    tried = []
    monkeypatch.setattr("rltrain.serving.recording._BATCH_BYTES", 2**19)
    monkeypatch.setattr("rltrain.serving.recording._check_room", lambda folder, size: tried.append(size))
    for output in ("log", "log.csv"):
        assert command("record", "rules.py:lean", "env.id=CartPole-v1", "eval.horizon=30", "--output", output) == 0
    batched, plain = ([each.get_observations() for each in rltrain.read_dataset(name)] for name in ("log", "log.csv"))
    np.testing.assert_array_equal(batched, np.float32(plain))
    assert 2 < len(tried) < len(plain) / 5 and Path("log/data/main_data.hdf5").stat().st_size < sum(tried)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rules.py:three env.id=CartPole-v1", "returned 3, which is no action of Discrete(2)"),
        ("rules.py:half env.id=CartPole-v1", "returned 0.5"),
        ("rules.py:nothing env.id=Pendulum-v1", "returned None"),
        ("rules.py:lost env.id=Pendulum-v1", "returned nan"),
        ("rules.py:number env.id=Pendulum-v1", "is no function"),
        ("rules.py:laen env.id=CartPole-v1", "laen"),
        ("rules.py env.id=CartPole-v1", "rules.py:act"),
        ("rules.py:lean", "needs an env"),
    ],
)
def test_a_bad_rule_is_named(arguments, message):
    assert message in command("eval", *arguments.split())


def test_a_rule_is_an_opponent_and_a_strangers_needs_consent(train, stranger, capsys):
    game = ["env=pettingzoo", "env.id=classic/tictactoe-v3", "stop.env_steps=1", "runner.num_envs=2"]
    with stranger():
        run = train(*game, "runner.fragment_length=8", "eval.opponent=rules.py:first_free", "eval.episodes=4")
    assert "rules.py" in command("eval", run.run_dir) and "--trust" in command("eval", run.run_dir)
    # Each takes the first free cell, so the first mover has 0, 2, 4 and 6, which hold a diagonal.
    assert command("eval", "rules.py:first_free", *game[:2], "eval.opponent=rules.py:first_free", "--json") == 0
    metrics = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (metrics["player_1/eval_win_rate"], metrics["player_2/eval_win_rate"]) == (1, 0)
