"""Settings in a file or a dict of one's own, and parts named by their file."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from commands.support import TINY_PPO, command, result, weights
from probes import config_of
from rltrain import UserError
from rltrain.config import compose, typed

pytestmark = pytest.mark.usefixtures("scratch")
PARTS = Path(__file__).with_name("own_parts.py")
SHORT = [*TINY_PPO, "stop.env_steps=64"]
MAZE = """
import gymnasium as gym
from pathlib import Path

class Maze(gym.Wrapper):
    def __init__(self, layout):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=int(Path(layout).read_text())))
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return str(path)


def settings_of(*arguments):
    return typed.to_dict(typed.from_composed(compose.compose(arguments)))


def saved(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.one_in(9)
@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("algorithm: sac", "algorithm=sac"),
        ("algorithm: SAC", "algorithm=sac"),
        ("algorithm: {name: sac, gamma: 0.98}", "algorithm=sac algorithm.gamma=0.98"),
        ("algorithm:\n  sac:\n    gamma: 0.98", "algorithm=sac algorithm.gamma=0.98"),
        ("algorithm: sac\nalgorithm.gamma: 0.98", "algorithm=sac algorithm.gamma=0.98"),
        ("algorithm: {lr: 3e-4}\nstop: {env_steps: 1e5}", "algorithm.lr=0.0003 stop.env_steps=100000"),
        ("connector: [frame_stack]", "connector=[frame_stack]"),
        ("connector: frame_stack", "connector=[frame_stack]"),
        ("connector: [{frame_stack: {frames: 2}}]", "connector=[frame_stack] connector.frame_stack.frames=2"),
        ("connector: [{name: frame_stack, frames: 2}]", "connector=[frame_stack] connector.frame_stack.frames=2"),
        ("connector: {frame_stack: {frames: 2}}", "connector=[frame_stack] connector.frame_stack.frames=2"),
        ("logger: []", "logger=[]"),
        ("env: Acrobot-v1", "env.id=Acrobot-v1"),
        ("env: {id: Pendulum-v1, kwargs: {g: 9}}", "env.id=Pendulum-v1 env.kwargs.g=9"),
        ("experiment: ppo_tictactoe\nseed: 3", "experiment=ppo_tictactoe seed=3"),
        ("defaults: [{override /algorithm: dqn}, _self_]\nseed: 3", "algorithm=dqn seed=3"),
        ("\ufeff# mine\r\n---\r\nmodel:\r\n  hidden: [8, 4]\r\n", "model.hidden=[8,4]"),
    ],
)
def test_a_file_means_what_its_overrides_do(text, overrides):
    assert settings_of(write("my.yaml", text)) == settings_of(*overrides.split()) != settings_of()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algoritm: sac", "Did you mean 'algorithm'"),
        ("algorithm: sca", "Did you mean 'sac'"),
        ("algorithm: {name: sac, gama: 0.9}", "Did you mean 'algorithm.gamma'"),
        ("algorithm: [ppo, sac]", "rltrain -m"),
        ("algorithm:\n  name:\n  gamma: 0.9", "name of the algorithm is empty"),
        ("algorithm=sac", "holds no settings"),
        ("", "holds no settings"),
        ("seed: [1", "not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("connector: [{frame_stack: 4}]", "settings by name"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, message):
    assert message in command(write("my.yaml", text))


def test_a_missing_file_is_named_with_its_neighbour():
    write("cartpole.yaml", "seed: 1")
    assert "cartpole.yaml" in command("cartpol.yaml")


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.floats(allow_nan=False)
    | st.text("a1 ,:='\"\\[{.é", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab_", min_size=1, max_size=2), inner, min_size=1)
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None)
@given(VALUES)
def test_any_value_reaches_the_env_as_it_was_written(value):
    found = settings_of({"env": {"kwargs": {"x": value}}})["env"]["kwargs"]["x"]
    assert yaml.safe_dump(found) == yaml.safe_dump(value)


def test_overrides_and_later_files_win():
    write("base.yaml", "algorithm: {name: dqn, gamma: 0.5, lr: 0.1}\nconnector: {frame_stack: {frames: 2}}")
    child = write("sub/child.yaml", "defaults: [../base]\nalgorithm: {gamma: 0.6}")
    expected = settings_of("algorithm=dqn", "algorithm.gamma=0.6", "algorithm.lr=0.2")
    assert settings_of(child, "algorithm.lr=0.2", "connector=[]") == expected


def test_paths_count_from_the_file():
    write("project/maze.py", MAZE)
    write("project/maps/a.txt", "3")
    file = write("project/my.yaml", "env: {id: 'maze.py:Maze', kwargs: {layout: maps/a.txt}}\nhydra.run.dir: out")
    assert command(file, *SHORT) == 0
    assert result("project/out")["eval_return_mean"] == 3


def test_a_file_sweeps():
    file = write("my.yaml", "algorithm: {name: ppo, gamma: 0.5}\nseed: 9")
    assert command("-m", file, *SHORT, "seed=1,2", "hydra.sweep.dir=s", "hydra/launcher=basic") == 0
    assert [(saved(f"s/{job}")["seed"], saved(f"s/{job}")["algorithm"]["gamma"]) for job in (0, 1)] == [
        (1, 0.5),
        (2, 0.5),
    ]


def test_python_takes_a_path_or_a_dict():
    values = {"algorithm": {"name": "ppo", "gamma": 0.5}, "connector": ["frame_stack"]}
    file = Path(write("my file.yaml", yaml.safe_dump(values)))
    runs = [rltrain.train(given, [*SHORT, f"hydra.run.dir=r{i}"]) for i, given in enumerate([values, file, str(file)])]
    assert {(saved(run.run_dir)["algorithm"]["gamma"], *saved(run.run_dir)["connector"]) for run in runs} == {
        (0.5, "frame_stack")
    }


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["algorithm=dqn", "~algorithm.epochs", "connector=[frame_stack]"]])
def test_a_run_s_config_repeats_it(more):
    base = [item for item in SHORT if not (more and "epochs" in item)] + [item for item in more if item[0] != "~"]
    assert command(*base, "seed=5", "hydra.run.dir=first") == 0
    assert command("first/config.yaml", "hydra.run.dir=again") == 0
    assert command("first/config.yaml", "seed=6", "hydra.run.dir=other") == 0
    assert torch.equal(weights("first"), weights("again"))
    assert not torch.equal(weights("first"), weights("other"))


def test_a_stranger_s_config_runs_none_of_their_code_unasked(stranger):
    with stranger():
        assert command(*SHORT, f"algorithm={PARTS}:Huber", "hydra.run.dir=theirs") == 0
    assert "--trust" in command("theirs/config.yaml")
    assert command("theirs/config.yaml", "--trust") == 0


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "flags",
    [
        "--config-dir mine --config-name config",
        "--config-path mine",
        "--config-path=mine --config-name=config.yaml",
        "-cd mine -cn config",
        "--config-dir mine experiment=bare",
        "--config-dir mine experiment=headed",
        "--config-dir mine +experiment=bare",
    ],
)
def test_hydra_s_flags_use_one_s_own_config(flags):
    write("mine/config.yaml", text := "env: {id: Acrobot-v1, kwargs: {max_episode_steps: 4}}")
    write("mine/experiment/bare.yaml", text)
    write("mine/experiment/headed.yaml", f"# @package _global_\n{text}")
    assert command(*flags.split(), *SHORT, "hydra.run.dir=run") == 0
    assert result("run")["eval_return_mean"] == -4


def test_a_config_name_that_is_not_there_is_refused():
    write("mine/first.yaml", "seed: 1")
    assert "first.yaml" in command("--config-dir", "mine", "--config-name", "frist")


def test_every_part_can_be_named_by_its_file():
    shutil.copy(PARTS, "mine.py")
    parts = ["algorithm=mine.py:Huber", "model=mine.py:Wide", "connector=[mine.py:Scaled]", "connector.Scaled.by=3"]
    parts += ["callback=[mine.py:Tally]", "logger=[mine.py:Lines]"]
    parts += ["buffer=rltrain_plugins.buffers.rollout:RolloutBuffer"]
    assert command(*(item for item in SHORT if "logger" not in item), *parts, "hydra.run.dir=run") == 0
    assert command("resume", "run", "stop.env_steps=128") == 0
    assert (result("run")["tallied"], Path("run/lines.txt").read_text()) == (7, "128")
    (module,) = rltrain.load_policy("run").modules.values()
    kinds = {type(part).__name__: part for part in (module.algorithm, *module.modules())}
    assert "Huber" in kinds
    assert kinds["Scaled"].config.by == 3


def test_a_file_without_a_name_is_refused():
    assert "mine.py:Name" in command("algorithm=mine.py")


def test_settings_reach_a_part_in_its_own_types():
    given = ["window=[3,4.0]", "table=a/b.csv", "pace=fast", "by=3"]
    (part,) = config_of(f"connector=[{PARTS}:Scaled]", *(f"connector.Scaled.{item}" for item in given)).connector
    config = part.config
    assert (config.window, config.table, config.pace.name, repr(config.by)) == ((3, 4), Path("a/b.csv"), "fast", "3.0")


@pytest.mark.parametrize("selection", [[f"plugins=[{PARTS}]", "algorithm=huber"], [f"algorithm={PARTS}:Huber"]])
def test_a_subclass_needs_what_its_base_does(train, selection):
    with pytest.raises(UserError, match="buffer=rollout"):
        train(*selection, "buffer=uniform")
