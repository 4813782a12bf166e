"""A checkpoint holds what has changed in an env, and a resumed env has the rest from its own constructor."""

from pathlib import Path

import pytest

import rltrain
from commands.support import command, rows, train, weights
from persistence.envs import Levels
from probes import Keep
from random_games import TurnBased
from rltrain import Callback, UserError
from rltrain.errors import NonFiniteError

pytestmark = pytest.mark.usefixtures("scratch")

ENVS = Path(__file__).with_name("envs.py")
STEADY = ["algorithm.lr_schedule=constant", "algorithm.gamma=0.9"]
LONGER = "stop.env_steps=160"


class Look(Keep):
    dispensable = True


def test_a_scratch_folder_is_the_new_process_s_own():
    train("run", f"env.id={ENVS}:Scratch")
    assert rltrain.resume("run", [LONGER]).env_steps == 160


def test_a_corrected_constant_counts_everywhere():
    source = "from persistence.envs import Levels\nclass Env(Levels):\n    def __init__(self):\n        self.level = {}"
    Path("plant.py").write_text(source.format(1))
    train("run", "env.id=plant.py:Env", "metrics.window=1")
    Path("plant.py").write_text(source.format(100))
    metrics = rltrain.resume("run", [LONGER]).metrics
    assert min(metrics["episode_return_mean"], metrics["eval_return_mean"]) >= 700


@pytest.mark.slow
def test_sixteen_envs_with_large_tables_make_a_small_checkpoint(warnings):
    train("run", f"env.id={ENVS}:Tabled", "runner.num_envs=16", "runner.fragment_length=4")
    assert max(path.stat().st_size for path in Path("run/checkpoints").glob("*.zip")) < 100_000
    rltrain.resume("run", [LONGER])
    assert warnings == []


@pytest.mark.parametrize("count", [1, 3])
def test_what_a_constructor_drew_at_random_is_kept(count):
    train("run", f"env.id={ENVS}:Drawn", f"runner.num_envs={count}", callbacks=[first := Look()])
    levels = [obs[1] for obs in first.run.call_envs("observe")]
    rltrain.resume("run", [LONGER], callbacks=[second := Look()])
    assert [obs[1] for obs in second.run.call_envs("observe")] == levels


@pytest.mark.parametrize(
    "overrides",
    [
        [f"env.id={ENVS}:Engine"],
        [f"env.id={ENVS}:Levels", f"plugins=[{ENVS}]", "callback=[curriculum]"],
        [
            f"env.id={ENVS}:Levels",
            f"plugins=[{ENVS}]",
            "callback=[curriculum]",
            "runner=subprocess",
            "runner.workers=1",
        ],
    ],
    ids=["own state", "curriculum", "curriculum in a worker"],
)
@pytest.mark.one_in(3)
def test_resuming_is_exact(warnings, overrides):
    train("whole", *overrides, *STEADY, LONGER)
    train("run", *overrides, *STEADY, "stop.env_steps=96")
    rltrain.resume("run", [LONGER])
    assert weights("run").equal(weights("whole")) and warnings == []
    assert rows("run")[-1]["eval_return_mean"] == rows("whole")[-1]["eval_return_mean"]


def test_a_curriculum_on_evaluation_envs_is_not_dropped_for_their_number():
    train("run", f"env.id={ENVS}:Levels", f"plugins=[{ENVS}]", "callback=[curriculum]")
    assert "2 evaluation envs" in command("resume", "run", LONGER, "eval.episodes=3")


class Game(TurnBased):
    level = 1
    set_level = Levels.set_level

    def get_level(self):
        return self.level


def test_a_game_keeps_its_curriculum():
    class Raise(Look):
        def on_iteration_end(self, run):
            run.call_envs("set_level", 5)
            run.call_eval_envs("set_level", 6)

    train("run", "env=pettingzoo", env=lambda: Game(4), callbacks=[Raise()])
    rltrain.resume("run", [LONGER], env=lambda: Game(4), callbacks=[look := Look()])
    assert (look.run.call_envs("get_level"), look.run.call_eval_envs("get_level")) == ([5, 5], [6, 6])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "error", "runner"),
    [("raise", ConnectionError, "local"), ("nan", NonFiniteError, "local"), ("raise", ConnectionError, "subprocess")],
)
def test_a_failing_env_leaves_the_last_whole_iteration_saved(warnings, how, error, runner):
    class Break(Callback):
        dispensable = True

        def on_iteration_end(self, run):
            run.call_envs("set_level", 4)
            if run.iterations == 3:
                Path("broken").write_text(how)

    overrides = [f"env.id={ENVS}:Fails", f"runner={runner}", "metrics.window=1", *STEADY]
    train("three", *overrides, "stop.env_steps=96", "eval.episodes=0", callbacks=[Break()])
    Path("broken").unlink()
    with pytest.raises(error):
        train("my run", *overrides, LONGER, callbacks=[Break()])
    assert weights("my run").equal(weights("three"))
    assert warnings[-1].endswith(f"rltrain resume '{Path('my run').resolve()}'")
    Path("broken").unlink()
    result = rltrain.resume("my run")
    assert (result.env_steps, result.metrics["episode_length_mean"]) == (160, 7)
    assert rows("my run")[-1]["episode_return_mean"] >= 4 * 7


def test_too_many_single_envs_are_refused():
    with pytest.raises(UserError, match="the limit is 65,536"):
        train("run", f"env.id={ENVS}:Levels", "runner.num_envs=1e6", "runner.fragment_length=1")
