import json
import time
from pathlib import Path

import pytest

from commands.support import command

pytestmark = pytest.mark.usefixtures("scratch")

ENVS = Path(__file__).with_name("check_envs.py")
SOUND = f"env.id={ENVS}:Sound"


@pytest.fixture
def check(capsys):
    def run(*arguments):
        code = command("check", "--json", "--steps", 200, *arguments)
        report = json.loads(capsys.readouterr().out)
        assert code == (0 if report["ok"] else 1)
        return report

    return run


def test_a_sound_env_gets_its_known_answers_and_nothing_is_written(check):
    report = check(SOUND, "env.kwargs.fault=prints")
    (policy,) = report["policies"].values()
    assert (report["errors"], report["warnings"]) == ([], [])
    assert (report["seeding"], report["resume"], report["env_steps"]) == ("repeats", "exact", 200)
    assert (policy["observations"], policy["rewards"], policy["episodes"]) == ([0, 5], [1, 5], 40)
    assert policy["return"] == {"mean": 15, "std": 0, "min": 15, "max": 15} and policy["length"]["mean"] == 5
    assert list(Path().iterdir()) == []


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("overrides", "kind", "words"),
    [
        (["env.kwargs.fault=undefined"], "errors", "NaN"),
        (["env.kwargs.fault=shape"], "errors", "observation space"),
        (["env.kwargs.fault=raises"], "errors", "check_envs.py:"),
        (["env.kwargs.fualt=1"], "errors", "fault"),
        (["eval.env_kwargs.fault=undefined"], "errors", "NaN"),
        (["env.id=Pendulum-v1", "algorithm=dqn"], "errors", "takes Discrete"),
        ([f"env.id={ENVS}:OffByOne"], "errors", "observation"),
        (["env.kwargs.fault=bounds"], "warnings", "held 25, where its space allows -1 to 9"),
        (["env.kwargs.fault=unseeded"], "warnings", "no run can be repeated"),
        (["env.kwargs.fault=global"], "warnings", "global generator"),
        (["env.kwargs.fault=endless"], "warnings", "No episode ended"),
        (["env.kwargs.fault=clock"], "warnings", "truncated=True"),
        (["env.kwargs.fault=unpaid"], "warnings", "Every reward was 0"),
        (["env.kwargs.fault=blind"], "warnings", "never changed"),
        (["env.kwargs.fault=large", "normalize=false"], "warnings", "normalize=true"),
        ([f"env.id={ENVS}:Forgetful"], "warnings", "After a resume"),
    ],
)
def test_each_fault_is_named_and_no_other(check, overrides, kind, words):
    report = check(SOUND, *overrides)
    assert len(report["errors"] + report["warnings"]) == 1 and words in report[kind][0]


def test_slow_and_stuck_envs_take_bounded_time(check):
    start = time.monotonic()
    slow = check(SOUND, "env.kwargs.fault=slow", "--seconds", 0.5, "--timeout", 30)
    assert slow["env_steps"] < 40 and slow["steps_per_second"] <= 50 and slow["resume"] == "exact"
    assert any("runner=subprocess" in text for text in slow["warnings"])
    assert "not done after 1 s" in check(SOUND, "env.kwargs.fault=hangs", "--timeout", 1)["errors"][0]
    assert time.monotonic() - start < 30


def test_a_game_with_masks_and_turns(check):
    pytest.importorskip("pettingzoo")
    report = check("experiment=ppo_tictactoe")
    assert (report["errors"], report["seeding"], report["resume"]) == ([], "repeats", "exact")
    assert all(policy["length"]["max"] <= 5 for policy in report["policies"].values())


def test_settings_come_from_a_file_too(check):
    Path("mine.yaml").write_text("env: {id: Pendulum-v1, kwargs: {max_episode_steps: 7}}")
    (policy,) = check("mine.yaml")["policies"].values()
    assert (policy["length"]["max"], policy["terminations"]) == (7, 0)


def test_the_readable_report(capsys):
    assert command("check", "--steps", 400) == 0
    output = capsys.readouterr().out
    assert "CartPole-v1" in output and "random return" in output and output.endswith("No problem was found.\n")
    assert "above 0" in command("check", "--seconds", 0)
