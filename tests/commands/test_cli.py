import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from probes import config_of
from rltrain import UserError
from rltrain.config.registry import Registry

ROOT = Path(__file__).parents[2]
MAZE = """
    import gymnasium as gym
    import numpy as np
    from rules import REWARD


    class Maze(gym.Env):
        observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

        def __init__(self, size=1, fails=False):
            self.size, self.fails = size, fails

        def reset(self, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            if self.fails:
                raise ValueError("the wall fell")
            return np.zeros(1, np.float32), REWARD * self.size, False, False, {}


    class Add(gym.RewardWrapper):
        def reward(self, reward):
            return reward + 1


    def make(**kwargs):
        return Maze(**kwargs)


    gym.register("LocalMaze-v0", Maze, max_episode_steps=2)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "maze.py").write_text(textwrap.dedent(MAZE))
    (tmp_path / "rules.py").write_text("REWARD = 1.0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("maze", "rules"):
        sys.modules.pop(name, None)


def command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "rltrain", *arguments], capture_output=True, text=True, **options)


def test_a_run_leaves_its_files_and_shows_progress(folder):
    done = command("stop.env_steps=2e3", "eval.episodes=2")
    (run_dir,) = folder.glob("outputs/*/*")
    assert str(run_dir) in done.stdout
    assert all(word in done.stderr for word in ("steps/s", "return", "left"))
    result = json.loads((run_dir / "result.json").read_text())
    assert result["env_steps"] >= 2000
    assert min(result["updates"], result["eval_return_mean"], result["train_seconds"]) > 0
    assert OmegaConf.load(run_dir / "config.yaml").threads == 1
    assert {"metrics.jsonl", "policy.zip", "best.zip", "checkpoints", "run.json"} <= set(os.listdir(run_dir))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.lrr=1", "Unknown setting 'algorithm.lrr'. Did you mean 'algorithm.lr'?"),
        ("+algorithm.lrr=1", "Unknown setting 'algorithm.lrr'. Did you mean 'algorithm.lr'?"),
        ("sede=1", "Did you mean 'seed'?"),
        ("algoritm=ppo", "Did you mean 'algorithm'?"),
        ("stop.envsteps=1", "Did you mean 'stop.env_steps'?"),
        ("evals.episodes=1", "Did you mean 'eval'?"),
        ("algorithm=poo", "Unknown algorithm 'poo'. Did you mean 'ppo'?"),
        ("connector=[normalise_obs]", "Did you mean 'normalize_obs'?"),
        ("connector=[frame_stack,frame_stack]", "lists frame_stack twice"),
        ("connector.frame_stack.frames=2", "connector=[frame_stack]"),
        ("experiment=ppo_pendlum", "Did you mean 'ppo_pendulum'?"),
        ("env.id=cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("env.id=Pendulum-v0", "Did you mean 'Pendulum-v1'?"),
        ("env.id=mazes.py:Maze", "Did you mean 'maze.py'?"),
        ("env.id=maze.py:Mase", "Did you mean 'Maze'?"),
        ("env.id=maze.py", "maze.py:MyEnv"),
        ("env.id=nowhere:Thing-v0", "no module 'nowhere'"),
        ("env.kwargs.render_mod=human", "Did you mean 'render_mode'?"),
        ("env.wrappers=[TimeLimt]", "Did you mean 'TimeLimit'?"),
        ("env.wrappers=[TimeLimit]", "max_episode_steps"),
        ("algorithm.gamma=1.5", "algorithm.gamma=1.5 is out of range: it must be at least 0 and at most 1."),
        ("algorithm.lr=nan", "finite"),
        ("runner.num_envs=0", "at least 1"),
        ("runner.num_envs=many", "Bad value for runner.num_envs"),
        ("runner.num_envs=2.5", "Bad value for runner.num_envs"),
        ("model.hidden=[64,0]", "at least 1"),
        ("model.hidden=64", "model.hidden"),
        ("model.activation=rellu", "Did you mean 'relu'?"),
        ("model=cnn", "Use model=mlp"),
        ("runner.soft_horizon=true", "runner.horizon"),
        ("compile=maybe", "Choices: auto, false, true"),
        ("device=tpu", "Choices: cpu"),
        ("plugins=maze.py", "plugins=[my_plugin.py]"),
        ("seed=0,1", "multirun"),
        ("seed", "key=value"),
    ],
)
def test_a_mistake_is_named_with_its_fix(train, folder, override, message):
    with pytest.raises(UserError) as error:
        train(override)
    assert message in str(error.value)
    assert not list(folder.glob("run*"))


@pytest.mark.parametrize("override", ["algorithm.lrr=1", "algorithm=poo", "env.id=Cartpole-v1", "plugin"])
@pytest.mark.one_in(4)
def test_a_mistake_exits_with_one_line(folder, override):
    done = command(override)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "Did you mean" in line


def test_an_error_in_the_users_env_keeps_its_traceback(folder):
    done = command("env.id=maze.py:Maze", "env.kwargs.fails=true")
    assert done.returncode == 1
    assert all(text in done.stderr for text in ("Traceback", 'maze.py", line', "ValueError: the wall fell"))


def test_help_and_plugins_import_no_torch(folder):
    for arguments, expected in ((["--help"], "stop.env_steps"), (["plugins"], "ppo")):
        done = command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert expected in done.stdout
        assert "torch" not in done.stderr
    assert ["algorithm", "ppo", "rltrain"] in [line.split() for line in done.stdout.splitlines()]
    assert "algorithm.epsilon_steps=" in command("algorithm=dqn", "--help").stdout


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    "name", ["maze.py:Maze", "maze.py:make", "maze:Maze", "maze:LocalMaze-v0", "maze.py:LocalMaze-v0"]
)
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_the_users_env_takes_kwargs_and_ordered_wrappers(train, folder, name):
    scale = "{id:ClipReward,kwargs:{max_reward:2.5}}"
    overrides = [f"env.id={name}", "env.kwargs.size=2", "env.kwargs.max_episode_steps=3", "stop.env_steps=1"]
    first = train(*overrides, f"env.wrappers=[maze.py:Add,{scale}]")
    second = train(*overrides, f"env.wrappers=[{scale},maze.py:Add]", "eval.episodes=1", "eval.env_kwargs.size=1")
    assert (first.metrics["episode_return_mean"], second.metrics["episode_return_mean"]) == (7.5, 9)
    assert second.eval_return_mean == 6
    assert {path.name for path in first.run_dir.glob("sources/*/*")} == {"maze.py", "rules.py"}


def test_an_algorithm_brings_its_usual_parts_and_the_user_overrides_them():
    config = config_of("algorithm=dqn")
    assert (config.buffer.plugin.name, config.model.config.hidden, config.runner.config.num_envs) == (
        "uniform",
        [128] * 2,
        1,
    )
    config = config_of("algorithm=dqn", "buffer=prioritized", "model=mlp", "runner.num_envs=3")
    assert (config.buffer.plugin.name, config.model.config.hidden, config.runner.config.num_envs) == (
        "prioritized",
        [128] * 2,
        3,
    )


def test_a_connector_that_a_preset_tuned_does_not_come_back(folder):
    (folder / "experiment").mkdir()
    preset = "defaults: [{override /connector: [frame_stack, normalize_obs]}]\nconnector: {frame_stack: {frames: 2}}"
    (folder / "experiment/mine.yaml").write_text(f"# @package _global_\n{preset}\n")
    base = [f"hydra.searchpath=[file://{folder}]", "experiment=mine"]
    assert [part.plugin.name for part in config_of(*base, "connector=[clip_reward]").connector] == ["clip_reward"]
    first, second = config_of(*base, "connector=[normalize_obs,frame_stack]").connector
    assert (first.plugin.name, second.config.frames) == ("normalize_obs", 2)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("name", [plugin.name for plugin in Registry().options("experiment")])
def test_every_preset_composes(name):
    assert config_of(f"experiment={name}").stop.env_steps is None  # or it would cut a run that the user made longer


def install(folder, monkeypatch, package, source):
    (folder / f"{package}.py").write_text(source)
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[rltrain]\nmine = {package}\n")
    monkeypatch.syspath_prepend(folder)


def test_two_plugins_with_one_name_are_both_named(folder, monkeypatch):
    hook = (
        "import rltrain\n@rltrain.hookimpl\ndef rltrain_register(register):\n    register('callback', 'twin', dict)\n"
    )
    for package in ("first_twin", "second_twin"):
        install(folder, monkeypatch, package, hook)
    with pytest.raises(UserError, match=r"(?=.*first_twin)(?=.*second_twin).* both define callback=twin"):
        Registry()


def test_a_broken_plugin_is_named_and_other_runs_go_on(train, folder, monkeypatch, notices):
    install(folder, monkeypatch, "broken_plugin", "import missing_dependency\n")
    assert train("stop.env_steps=1").updates > 0
    assert any("broken_plugin" in notice for notice in notices)
    with pytest.raises(UserError, match=r"broken_plugin failed to import.*missing_dependency"):
        train("algorithm=from_broken")


def test_a_misspelt_hook_is_named(train, folder):
    (folder / "typo.py").write_text("import rltrain\n@rltrain.hookimpl\ndef rltrain_registre(register): pass\n")
    with pytest.raises(UserError, match="rltrain_registre"):
        train("plugins=[typo.py]")


def test_a_wheel_trains_in_another_directory(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    code = "import rltrain, rltrain_plugins, rltrain.config.registry as r; print(r.CONF, rltrain_plugins.__file__)"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, **options).count(str(tmp_path)) == 2
    assert "Saved in" in command("experiment=ppo_pendulum", "stop.env_steps=1", **options).stdout
