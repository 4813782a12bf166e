"""Where a setting's value comes from: the user, then a plugin's `usual`, then its `suggest`, then the field."""

import textwrap

import pytest
import yaml

from probes import config_of
from rltrain import UserError

PLUGIN = """
    from dataclasses import dataclass

    import rltrain
    from rltrain_plugins.algorithms.dqn import DQN, DQNConfig


    @dataclass(kw_only=True)
    class Config(DQNConfig):
        def suggest(self, problem):
            return {suggested}


    @rltrain.hookimpl
    def rltrain_register(register):
        register("algorithm", "mine", DQN, Config, brings={{"buffer": "uniform"}}, usual={usual})
"""


@pytest.fixture
def mine(tmp_path):
    def overrides(usual=None, suggested="{}"):
        (tmp_path / "mine.py").write_text(textwrap.dedent(PLUGIN).format(usual=usual or {}, suggested=suggested))
        return f"plugins=[{tmp_path}/mine.py]", "algorithm=mine"

    return overrides


def test_usual_sets_any_real_key(mine):
    usual = {"buffer.capacity": 1000, "eval.episodes": 3, "env.kwargs.size": 9, "connector.frame_stack.frames": 2}
    config = config_of(*mine(usual | {"seed": 5, "env.wrappers": ["ClipReward"]}), "connector=[frame_stack]")
    assert (config.buffer.config.capacity, config.eval.episodes, config.seed) == (1000, 3, 5)
    assert (config.env.config.kwargs, config.env.config.wrappers) == ({"size": 9}, ["ClipReward"])
    assert config.connector[0].config.frames == 2


def test_the_user_has_the_last_word_even_with_the_fields_own_default(mine):
    config = config_of(*mine({"buffer.capacity": 1000, "seed": 5}), "buffer.capacity=1000000", "seed=0")
    assert (config.buffer.config.capacity, config.seed) == (1_000_000, 0)


def test_a_key_that_only_another_option_has_is_passed_over(mine):
    config = config_of(*mine({"buffer.alpha": 0.1, "connector.frame_stack.frames": 2}))
    assert not hasattr(config.buffer.config, "alpha") and not config.connector


def test_an_interpolation_sees_the_usual_value(mine):
    assert config_of(*mine({"buffer.capacity": 1000}), "stop.env_steps=${buffer.capacity}").stop.env_steps == 1000


@pytest.mark.parametrize(
    ("key", "message"),
    [("buffer.capacty", "Did you mean 'buffer.capacity'"), ("sed", "Did you mean 'seed'"), ("buffer", "brings=")],
)
def test_a_key_that_nothing_has_is_refused(mine, train, key, message):
    with pytest.raises(UserError, match=f"algorithm=mine: '{key}'.*{message}"):
        config_of(*mine({key: 1}))
    with pytest.raises(UserError, match=f"algorithm=mine: '{key}'.*{message}"):
        train(*mine(suggested=repr({key: 1})))


def test_suggestions_follow_from_the_problem_and_are_saved(mine, train):
    suggested = """{"algorithm.target_every": problem.episode_steps, "buffer.capacity": 2 * problem.env_steps,
        "runner.num_envs": problem.spaces.observation.shape[0], "algorithm.lr": 0.5, "algorithm.tau": 0.5}"""
    result = train(*mine({"algorithm.lr": 0.25}, suggested), "stop.env_steps=50", "algorithm.tau=1")
    saved = yaml.safe_load((result.run_dir / "config.yaml").read_text())
    assert [saved["algorithm"][key] for key in ("target_every", "lr", "tau")] == [500, 0.25, 1]
    assert (saved["buffer"]["capacity"], saved["runner"]["num_envs"]) == (100, 4)


@pytest.mark.slow
def test_a_users_own_settings_keep_their_defaults_against_the_built_in_algorithms(train, tmp_path):
    (tmp_path / "own.py").write_text(
        """if True:
        from dataclasses import dataclass

        import rltrain
        from rltrain_plugins.models.feedforward import MLP, MLPConfig

        @dataclass
        class Own:
            hidden: int = 7
            activation: str = "elu"

        @rltrain.hookimpl
        def rltrain_register(register):
            register("model", "own", lambda config: MLP(MLPConfig(hidden=[config.hidden])), Own)
            register("model", "inherits", MLP, MLPConfig)
        """
    )
    for algorithm, usual in (("ppo", "silu"), ("dqn", "relu")):
        for model, activation in (("own", "elu"), ("inherits", usual)):
            run = train(f"plugins=[{tmp_path}/own.py]", f"algorithm={algorithm}", f"model={model}", "stop.env_steps=1")
            assert yaml.safe_load((run.run_dir / "config.yaml").read_text())["model"]["activation"] == activation
