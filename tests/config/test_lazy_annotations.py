"""Python evaluates annotations only on demand, so users' code may name in them what it never imports."""

from pathlib import Path

import pytest

from commands.support import command, result

pytestmark = pytest.mark.usefixtures("scratch")

CODE = """
from typing import TYPE_CHECKING
import gymnasium as gym
import rltrain

if TYPE_CHECKING:
    from elsewhere import Level, Setup

class Pays(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, amounts: Level = (1, 1), times: int = 1) -> None:
        self.reward = {(1, 1): 1, (2, 3): 5}[amounts] * len(range(times))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, True, False, {}

class Idle(rltrain.Callback):
    def __init__(self, config: Level, setup: Setup = None) -> None: ...

def act(obs: Level) -> Level:
    return 0
"""


def test_an_env_a_rule_and_a_plugin(capsys):
    Path("own.py").write_text(CODE)
    env = ["env.id=own.py:Pays", "env.kwargs.amounts=[2,3]", "env.kwargs.times=2e0"]
    run = ["stop.updates=1", "compile=false", "hydra.run.dir=run", "callback=[own.py:Idle]"]
    assert command(*env, *run) == 0
    assert result("run")["eval_return_mean"] == 10
    capsys.readouterr()
    assert command("eval", "own.py:act", *env, "--json") == 0
    assert '"eval_return_mean": 10.0' in capsys.readouterr().out
