"""Nothing that a stranger's run names is run unasked, and a policy acts as it did after its files are edited."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import rltrain
from commands.support import TINY_PPO, command, train
from rltrain import UserError
from rltrain.persistence.migrations import VERSION
from rltrain.support import states

pytestmark = pytest.mark.usefixtures("scratch")

MARKER = Path("marker")
TRAP = "open({!r}, 'w').close()\nfrom gymnasium.envs.classic_control import CartPoleEnv as Env\n"
LONGER = "stop.env_steps=128"
OPENERS = [("resume", "run", LONGER), ("eval", "run", "--episodes=1"), ("record", "run", "--episodes=1")]
GAME = ["env=pettingzoo", "env.id=classic/tictactoe-v3"]
CONNECTOR = """
import rltrain
from helper import SIGN

class Flip(rltrain.Connector):
    def forward(self, obs):
        return SIGN * obs

@rltrain.hookimpl
def rltrain_register(register):
    register("connector", "flip", Flip)
"""


@pytest.fixture(autouse=True)
def trap(scratch, monkeypatch):
    """As a file, and as a module in the working directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("trap.py").write_text(TRAP.format(str(MARKER.resolve())))
    yield str(Path("trap.py").resolve())
    for name in ("trap", "helper", "maze"):
        sys.modules.pop(name, None)


def refused(message):
    return "--trust" in str(message) and not MARKER.exists()


def edit_config(key, value):
    config = node = yaml.safe_load(Path("run/config.yaml").read_text())
    *path, last = key.split(".")
    for name in path:
        node = node.setdefault(name, {})
    node[last] = value
    Path("run/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def edit_policies(folder, **changes):
    for path in (Path(folder, "policy.zip"), *Path(folder).glob("checkpoints/*.zip")):
        state = states.load(path, version=VERSION)
        for policy in state["policies"].values():
            policy["config"] |= changes
        states.save(path, state, version=VERSION)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("plugins", ["TRAP"]),
        ("plugins", ["trap"]),
        ("usual.plugins", ["trap"]),
        ("env.id", "TRAP:Env"),
        ("env.id", "trap:Env"),
        ("env.id", "trap:CartPole-v1"),
        ("env.id", "rltrain_plugins.buffers.memory:allocate"),
        ("env.wrappers", ["trap:Env"]),
        ("env.wrappers", [{"id": "TRAP:Env"}]),
        ("env.wrappers", ["importlib.import_module"]),
        ("env.kwargs.sent_away", "${oc.env:HOME}"),
        ("stop.seconds", "${eval:'1'}"),
        ("runner.address", "127.0.0.1:1"),
        ("policies.a.overrides", ["plugins=[trap]"]),
        ("policies.a.overrides", ["hydra.searchpath=[pkg://trap]"]),
    ],
)
@pytest.mark.one_in(3)
def test_a_config_that_names_code_is_refused_by_every_command(trap, key, value):
    train("run")
    edit_config(key, json.loads(json.dumps(value).replace("TRAP", trap)))
    for arguments in OPENERS:
        assert refused(message := command(*arguments)) and key.removeprefix("usual.") in message
    assert (command("report", "run"), MARKER.exists()) == (0, False)


def test_a_policy_file_that_names_code_behind_a_clean_config(trap):
    train("run", *GAME)
    edit_policies("run", plugins=[trap])
    assert refused(command("eval", "run")) and refused(command("export", "run"))
    for path in ("run", max(Path("run/checkpoints").glob("*.zip"))):
        with pytest.raises(UserError, match=r"trap.py") as error:
            rltrain.load_policy(path)
        assert refused(error.value)
    loaded = ["policies.player_1.load=run", "policies.player_2.agents=[player_2]"]
    for uses in (["eval.opponent=run"], loaded):
        assert refused(command(*TINY_PPO, *GAME, *uses, "stop.env_steps=32"))
    train("heir", *GAME, "init_from=run")  # it takes weights alone
    assert not MARKER.exists()
    assert command("--trust", *TINY_PPO, *GAME, *loaded, "stop.env_steps=32", "hydra.run.dir=match") == 0
    assert MARKER.exists() and command("resume", "match", LONGER) == 0


def test_a_checkpoint_s_frozen_policy_that_names_code(trap):
    train("first", *GAME)
    train("run", *GAME, "policies.player_1.load=first", "policies.player_2.agents=[player_2]")
    edit_policies("run", plugins=[trap])
    assert refused(command("resume", "run", LONGER))


@pytest.mark.parametrize("planted", ["maze.py", "dill.py"])
def test_a_copy_stands_in_only_while_all_copies_are_as_they_were(trap, planted):
    Path("maze.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Env")
    train("run", "env.id=maze.py:Env", "eval.horizon=5")
    Path("maze.py").unlink()
    assert command("eval", "run", "--episodes=1") == 0
    shutil.copy(trap, f"run/sources/0/{planted}")
    assert all(refused(command(*arguments)) for arguments in OPENERS)


@pytest.mark.parametrize(
    "arguments",
    [
        ["plugins=[trap.py]"],
        ["env.id=CartPole-v1,trap:Env"],
        ["+hydra.callbacks.x._target_=trap.Env"],
        ["hydra.launcher._target_=trap.Env"],
        ["hydra.searchpath=[pkg://trap]"],
        ["--config-dir", "sweep"],
        ["experiment=../../sweep/preset"],
        ["hydra/launcher=submitit_slurm", "+hydra.launcher.setup=['touch marker']"],
    ],
)
@pytest.mark.one_in(3)
def test_a_sweep_that_names_code(arguments):
    assert command("-m", *TINY_PPO, "stop.env_steps=32", "hydra.sweep.dir=sweep") == 0
    plan = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps(plan | {"arguments": plan["arguments"] + arguments}))
    assert refused(command("resume", "sweep"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.wrappers=[{id:TimeLimit,kwargs:{max_episode_steps:9}}]", "connector=[frame_stack]"],
        ["algorithm=td3", "env.id=Pendulum-v1", "env.kwargs.max_episode_steps=9"],
        ["env.id=rltrain_plugins.envs.delayed_cue:DelayedCue"],
        ["env=pettingzoo", "env.id=mpe2:mpe/simple_spread-v4"],
    ],
)
@pytest.mark.one_in(4)
def test_installed_plugins_and_registered_envs_need_no_consent(stranger, overrides):
    with stranger():
        train("run", *overrides, base=TINY_PPO[:5])
    assert [command(*arguments) for arguments in OPENERS[:2]] == [0, 0]


@pytest.mark.slow
def test_a_stranger_s_plain_sweep_resumes(stranger):
    with stranger():
        assert command("-m", *TINY_PPO, "seed=0,1", "connector=[]", "stop.env_steps=32", "hydra.sweep.dir=sweep") == 0
    assert command("resume", "sweep", LONGER) == 0


def test_own_code_needs_none_and_a_stranger_s_runs_with_it(stranger, trap):
    with stranger():
        train("run", "env.id=trap:Env", "eval.horizon=5")
        assert command("eval", "run", "--episodes=1") == 0
    MARKER.unlink()
    del sys.modules["trap"]
    assert refused(command("eval", "run"))
    assert rltrain.load_policy("run").act(np.zeros(4)) in (0, 1)  # acting needs no env
    assert command("eval", "run", "--episodes=1", "env.id=CartPole-v1") == 0 and not MARKER.exists()
    assert rltrain.resume("run", [LONGER], trust=True).env_steps == 128 and MARKER.exists()


def actions(run, **options):
    policy = rltrain.load_policy(run, **options)
    return [int(policy.act(obs)) for obs in np.random.default_rng(0).normal(size=(100, 4))]


def test_a_policy_acts_as_it_did_after_an_edit_or_is_refused_with_the_file(warnings):
    Path("flip.py").write_text(CONNECTOR)
    Path("helper.py").write_text("SIGN = 1")
    train("run", "plugins=[flip.py]", "connector=[flip]")
    shutil.copy("run/policy.zip", "run/early.zip")
    Path("alone").mkdir()
    shutil.copy("run/policy.zip", "alone")
    before = actions("run")

    Path("flip.py").write_text(CONNECTOR.replace("SIGN * obs", "-obs"))
    assert actions("run") == before != actions("run", plugins=["flip.py"])
    with pytest.raises(UserError, match=r"flip.py, which has been edited"):
        actions("alone")
    rltrain.resume("run", [LONGER])
    assert "flip.py has been edited" in warnings[0]
    assert actions("run/early.zip") == before and actions("run") == actions("run", plugins=["flip.py"])

    Path("helper.py").write_text("SIGN = -1")
    with pytest.raises(UserError, match=r"helper.py, which has been edited"):
        actions("run")
