import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import rltrain
from probes import Counter, Keep, config_of, module_for
from rltrain import Callback, UserError
from rltrain.training.budget import Budget, compile_after
from rltrain_plugins.models.feedforward import MLP, MLPConfig

SHORT = ["runner.num_envs=2", "runner.fragment_length=16", "algorithm.epochs=1", "metrics.every_steps=1"]


class GlobalDice(Counter):
    """Draws from the global generators, as careless envs do."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.normal() + random.random() + torch.rand(1).item(), *rest


@pytest.mark.parametrize("env", [None, GlobalDice])
@pytest.mark.one_in(2)
def test_a_seed_reproduces_and_evaluation_leaves_training_alone(train, rows, env):
    overrides = [*SHORT, "stop.env_steps=200", "connector=[normalize_obs,normalize_reward]"]
    before = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    plain, other = (rows(train(*overrides, f"seed={seed}", env=env).run_dir) for seed in (1, 2))
    evaluated = rows(train(*overrides, "seed=1", "eval.episodes=2", "eval.every_steps=64", env=env).run_dir)
    assert [row["env_steps"] for row in evaluated if "eval_return_mean" in row] == [64, 128, 192, 224]
    assert [{k: v for k, v in row.items() if not k.startswith("eval")} for row in evaluated] == plain != other
    assert before == (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("overrides", "reason", "env_steps"),
    [
        (["stop.default_steps=64"], "env_steps", 64),
        (["stop.default_steps=1", "stop.updates=3"], "updates", 96),
        (["stop.env_steps=64", "stop.updates=3"], "env_steps", 64),
        (["stop.seconds=1e-9"], "seconds", 32),
        (["stop.episode_return=3"], "episode_return", 64),  # once the window of 20 episodes is full
    ],
)
def test_a_run_ends_at_the_first_condition_that_was_set(train, overrides, reason, env_steps):
    result = train(*SHORT, *overrides, env=Counter)
    assert (result.stop_reason, result.env_steps) == (reason, env_steps)


def test_callbacks_log_stop_tune_and_reach_the_envs(train, rows):
    class Levels(Counter):
        def set_length(self, length):
            self.script = [(length, "terminated")]
            return length

    class Curriculum(Keep):
        lengths, evaluations = [], []

        def on_episode_end(self, run, episode):
            self.lengths.append(episode.length)

        def on_iteration_end(self, run):
            run.log("level", run.iterations)
            if run.iterations == 1:
                assert run.call_envs("set_length", 4) == [4, 4]
                run.call_eval_envs("set_length", 1)
                run.set("lr", 0)
                self.weights = nn.utils.parameters_to_vector(self.module.parameters()).clone()
            elif run.iterations == 3:
                run.stop()

        def on_evaluation_end(self, run, metrics):
            self.evaluations.append(metrics["eval_return_mean"])

    callback = Curriculum()
    result = train(*SHORT, "eval.episodes=1", env=Levels, callbacks=[callback])
    assert (result.stop_reason, callback.lengths, callback.evaluations) == ("callback", [2] * 16 + [4] * 16, [1])
    assert [(row["level"], row["lr"]) for row in rows(result.run_dir)] == [(1, 0), (2, 0), (3, 0)]
    assert torch.equal(callback.weights, nn.utils.parameters_to_vector(callback.module.parameters()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.set("lrr", 1), "Did you mean 'lr'"),
        (lambda run: run.call_envs("observ"), "Did you mean 'observe'"),
    ],
)
def test_a_callbacks_misspelling_is_named(train, call, message):
    callback = Callback()
    callback.on_start = call
    with pytest.raises(UserError, match=message):
        train(env=Counter, callbacks=[callback])


def test_a_run_never_overwrites_another(train, tmp_path):
    overrides = [*SHORT, "stop.env_steps=1", f"hydra.run.dir={tmp_path}/same"]
    policy = (train(*overrides).run_dir / "policy.zip").read_bytes()
    with pytest.raises(UserError, match="already holds a run"):
        train(*overrides, "seed=1")
    assert (tmp_path / "same/policy.zip").read_bytes() == policy


def test_evaluation_of_an_endless_env_is_cut_and_says_so(train, notices):
    result = train(
        *SHORT, "stop.env_steps=1", "eval.episodes=1", "model.hidden=[]", env=partial(Counter, [(0, "never")])
    )
    assert result.metrics["eval_length_mean"] == 10_000
    assert any("eval.horizon" in notice for notice in notices)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [((), math.inf), (("stop.env_steps=5000000",), 0), (("stop.seconds=600",), 0), (("compile=true",), 0)],
)
def test_auto_compiles_only_runs_long_enough_to_gain(overrides, expected):
    config, (module, _) = config_of(*overrides), module_for(None)
    assert compile_after(config, Budget.of(config.stop, online=True), [module], 16) == expected


def test_a_run_that_a_return_may_end_waits_for_fewer_updates_the_more_each_costs():
    def wait(*overrides):
        module, _ = module_for(None, *overrides)
        config = config_of(*overrides, "stop.episode_return=0")
        return compile_after(config, Budget.of(config.stop, online=True), [module], 1)

    sac = ["algorithm=sac", "env.id=Pendulum-v1"]
    assert 0 < wait(*sac, "model.hidden=[1024,1024]") < 1000 < wait(*sac) < wait("algorithm=dqn") < math.inf


@pytest.mark.parametrize(("algorithm", "expected"), [("sac", math.inf), ("cql", 0)])
def test_auto_counts_the_rows_that_an_update_adds_to_its_batch(algorithm, expected):
    overrides = [f"algorithm={algorithm}", "runner=local", "env.id=Pendulum-v1", "stop.updates=3000"]
    config, (module, _) = config_of(*overrides), module_for(None, *overrides)
    assert compile_after(config, Budget.of(config.stop, online=True), [module], 1) == expected


class Moody(MLP):
    """An encoder with dropout and batch norm, which notes the mode of each call."""

    calls = []

    def features(self, space):
        layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        layers.width = 8
        layers.register_forward_hook(lambda layer, inputs, _: self.calls.append((len(inputs[0]), layer[2].training)))
        return layers


@rltrain.hookimpl
def rltrain_register(register):
    register("model", "moody", Moody, MLPConfig)


def test_only_losses_run_in_training_mode(train):
    keep, overrides = Keep(), ["algorithm.learning_starts=8", "algorithm.batch_size=7", "algorithm.target_every=1"]
    train(
        f"plugins=[{__file__}]",
        "model=moody",
        "algorithm=dqn",
        "algorithm.double=false",
        "algorithm.replay_ratio=0.5",
        *overrides,
        "stop.updates=4",
        callbacks=[keep],
    )
    calls, dqn = keep.module.model.calls, keep.module.algorithm
    assert {call for call in calls if call[0] == 1} == {(1, False)}
    assert [training for rows, training in calls if rows == 7] == [True, False] * 4  # the network, then its target
    online, target = (network.layers[0].features[1].running_mean for network in (dqn.q, dqn.target.network))
    assert online.any()
    assert torch.equal(online, target)
