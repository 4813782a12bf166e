import json

import numpy as np
import pytest

from commands.support import PARTS, command, result, train
from rltrain.commands.eval import _interval

pytestmark = pytest.mark.usefixtures("scratch")

PAYS = f"env.id={PARTS}:Pays"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert command("eval", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_it_repeats_the_final_evaluation_from_the_folder_the_best_policy_and_a_checkpoint(tmp_path, capsys):
    train(tmp_path)
    for path in (tmp_path, tmp_path / "best.zip", max((tmp_path / "checkpoints").glob("*.zip"))):
        assert evaluate(capsys, path, "--episodes", 2)["eval_return_mean"] == result(tmp_path)["eval_return_mean"]


def test_the_interval_of_uniform_returns_is_the_textbook_one(tmp_path, capsys):
    train(tmp_path, PAYS)
    metrics = evaluate(capsys, tmp_path, "env.kwargs.pay=5", "env.kwargs.spread=1", "eval.episodes=400")
    assert metrics["episodes"] == 400 and metrics["eval_length_mean"] == 3
    assert metrics["eval_return_low"] < 5.5 < metrics["eval_return_high"]
    width = metrics["eval_return_high"] - metrics["eval_return_low"]
    assert width == pytest.approx(2 * 1.96 * (1 / 12 / 400) ** 0.5, rel=0.1)
    assert "eval_return_low" not in evaluate(capsys, tmp_path, "--episodes", 1)
    command("eval", tmp_path)
    assert "Mean return 1 over 100 episodes (95% confidence interval 1 to 1)" in capsys.readouterr().out


def test_agents_that_share_a_return_do_not_narrow_the_interval():
    alone = {"id": np.arange(30), "return": np.random.default_rng(0).normal(size=30), "policy": np.full(30, "p")}
    team = {name: np.repeat(column, 4) for name, column in alone.items()}
    assert _interval(team, ["p"]) == pytest.approx(_interval(alone, ["p"]))


def test_the_video_holds_the_episodes_asked_for(tmp_path):
    imageio = pytest.importorskip("imageio.v2")
    train(tmp_path, PAYS)
    assert command("eval", tmp_path, "--video-episodes", 2, "--video") == 0
    frames = imageio.mimread(tmp_path / "video.mp4")
    assert [frame.mean() for frame in frames] == pytest.approx([0, 80, 160] * 2, abs=4)
    assert "draws no picture" in command("eval", tmp_path, "env.kwargs.pay=0", "--video", "blank.mp4")
    assert [path.name for path in tmp_path.glob("*.mp4")] == ["video.mp4"]


def test_a_game_against_an_opponent(tmp_path, capsys):
    pytest.importorskip("pettingzoo")
    imageio = pytest.importorskip("imageio.v2")
    train(tmp_path, "env=pettingzoo", "env.id=classic/tictactoe-v3", "env.kwargs.screen_height=100")
    metrics = evaluate(capsys, tmp_path, "eval.opponent=random", "--episodes", 20, "--video")
    assert metrics["eval_return_mean"] == pytest.approx(metrics["eval_win_rate"] - metrics["eval_loss_rate"])
    assert metrics["eval_return_low"] < metrics["eval_return_mean"] < metrics["eval_return_high"]
    assert 5 <= len(imageio.mimread(tmp_path / "video.mp4")) <= 9


def test_bad_input(tmp_path):
    assert "is not a run" in command("eval", tmp_path)
    train(tmp_path)
    assert "--episodes 1 or more" in command("eval", tmp_path, "--episodes", 0)
    assert "no effect" in command("eval", tmp_path, "algorithm.lr=1")
    assert "Did you mean 'eval.explore'" in command("eval", tmp_path, "eval.explor=true")
    assert "The policy is for" in command("eval", tmp_path, "env.id=Acrobot-v1")
    assert "Overrides go before it" in command("eval", tmp_path, "--video", "seed=1")
