from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward

import rltrain
from datasets.logs import bandit, write
from probes import Keep, Match, Steady
from rltrain.spaces import zeros
from rltrain.training.learner import Learner
from rltrain.trees import tree_map

pytestmark = pytest.mark.usefixtures("scratch")

RULES = "def choice(cue): return 1 - cue\ndef amount(cue): return (7.0, 3.0)[cue]\n"
BRIEF = ["warm_start.env_steps=100", "warm_start.updates=200", "model.hidden=[16]"]
SMALL = ["runner.num_envs=2", "runner.fragment_length=8", "algorithm.batch_size=16"]


@pytest.fixture(autouse=True)
def rules(scratch):
    Path("rules.py").write_text(RULES)


def actions(run):
    return rltrain.load_policy(run.run_dir).act(np.arange(2)).flatten()


def weights(run):
    return rltrain.load_policy(run.run_dir).modules["default"].state_dict()


@pytest.mark.parametrize(
    ("rule", "wanted", "chain"),
    [("choice", [1, 0], "ppo dqn iql sac cql bc rainbow pqn ppo"), ("amount", [7, 3], "iql sac ppo cql bc xqc ppo")],
)
@pytest.mark.one_in(2)
def test_a_rule_is_handed_from_each_algorithm_to_the_next(train, rule, wanted, chain):
    """The rule is wrong on purpose, so that learning could not have found it."""
    source, env = f"rules.py:{rule}", lambda: Match(continuous=rule == "amount")
    for name in chain.split():
        still = ["algorithm.lr=0"] if name in ("ppo", "pqn") else ["algorithm.learning_starts=99"]
        run = train(
            f"algorithm={name}",
            "runner=local",
            *SMALL,
            *BRIEF,
            *still,
            f"init_from={source}",
            "stop.env_steps=1",
            env=env,
        )
        assert actions(run) == pytest.approx(wanted, abs=0.3), name
        source = run.run_dir


def test_it_inherits_the_env_the_model_the_connectors_and_the_exploration(train):
    base = ["algorithm=dqn", *SMALL, "stop.env_steps=32", "algorithm.learning_starts=99"]
    parts = ["env.id=MountainCar-v0", "+env.kwargs.goal_velocity=0.01", "model=mlp", "model.activation=elu"]
    parts += ["connector=[frame_stack]", "connector.frame_stack.frames=3", "algorithm.epsilon_steps=1"]
    first = train(*base, *parts, "algorithm.epsilon_final=0.07")
    train(*base, f"init_from={first.run_dir}", callbacks=[kept := Keep()])
    config = kept.run.config
    assert (config.value("env.id"), config.value("env.kwargs")) == ("MountainCar-v0", {"goal_velocity": 0.01})
    assert (config.model.plugin.name, config.value("model.activation")) == ("mlp", "elu")
    assert config.connector[0].config.frames == 3
    assert config.value("algorithm.epsilon") == pytest.approx(0.07)
    old, new = weights(first), kept.module.state_dict()
    assert all(torch.equal(old[key], new[key]) for key in old if key.startswith("algorithm."))


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    "change", ["model.hidden=[24]", "model.activation=tanh", "normalize=false", "connector=[frame_stack]", "model=gru"]
)
def test_other_layers_or_inputs_are_taught_and_never_reinterpreted(train, notices, change):
    base, env = [*SMALL, "algorithm.lr=0", "stop.env_steps=1", *BRIEF[:2]], lambda: Match(continuous=True)
    first = train(*base, "model.hidden=[16]", "init_from=rules.py:amount", env=env)
    notices.clear()
    second = train(*base, f"init_from={first.run_dir}", change, *["model.max_seq_len=2"] * ("gru" in change), env=env)
    if change != "normalize=false":  # which changes nothing about a Discrete observation
        assert any("Distilling" in notice for notice in notices)
    assert actions(second) == pytest.approx([7, 3], abs=0.3)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
@pytest.mark.one_in(2)
def test_the_critic_learns_before_the_actor_moves(train, algorithm):
    base = [f"algorithm={algorithm}", *SMALL, *BRIEF, *["algorithm.learning_starts=0"] * (algorithm == "sac")]
    env = lambda: Match(continuous=True)  # noqa: E731
    first = train(*base, "stop.env_steps=1", env=env)
    base += [f"init_from={first.run_dir}", "stop.env_steps=48"]
    for held, actor_moves in ((1000, False), (2, True)):
        old, new = weights(first), weights(train(*base, f"warm_start.critic_updates={held}", env=env))
        moved = {key.split(".")[1] for key in old if key.startswith("algorithm.") and (old[key] != new[key]).any()}
        assert moved & {"critic", "critics"}
        assert bool(moved & {"actor", "encoder", "distribution"}) == actor_moves


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_fine_tuning_leaves_a_poor_rule_behind_and_resumes_exactly(train, algorithm):
    base = [f"algorithm={algorithm}", *SMALL, *BRIEF, "algorithm.learning_starts=0", "init_from=rules.py:choice"]
    base += ["algorithm.replay_ratio=1", "stop.env_steps=400", "checkpoint.every_seconds=0", "checkpoint.keep=99"]
    whole = train(*base, env=Match)
    assert list(actions(whole)) == [0, 1]
    Path("rules.py").unlink()
    again = rltrain.resume(sorted(whole.run_dir.glob("checkpoints/*.zip"))[4], env=Match)
    torch.testing.assert_close(
        *({k: v for k, v in weights(run).items() if "algorithm" in k} for run in (whole, again)), rtol=0, atol=0
    )


@pytest.mark.slow
def test_it_works_on_a_gpu(train, gpu):
    base = ["algorithm=dqn", *SMALL, *BRIEF, "algorithm.learning_starts=0", "device=cuda", "compile=auto"]
    run = train(*base, "init_from=rules.py:choice", "stop.env_steps=32", "warm_start.critic_updates=99", env=Match)
    assert list(actions(run)) == [1, 0] and run.updates > 0


def test_offline_it_is_taught_on_the_logged_observations(train):
    Path("sign.py").write_text("def act(obs): return int(obs[0] > 100)")
    data = write(Path("log.npz"), bandit(np.arange(200) % 2, np.zeros(200), np.linspace(0, 200, 200)[:, None]))
    run = train(
        "algorithm=bc", f"dataset.path={data}", *BRIEF, "init_from=sign.py:act", "algorithm.lr=0", "stop.updates=1"
    )
    assert list(rltrain.load_policy(run.run_dir).act([[20], [80], [120], [190]])) == [0, 0, 1, 1]


@pytest.mark.parametrize(("buffer", "share"), [("uniform", 0.5), ("prioritized", 0.25)])
@pytest.mark.one_in(2)
def test_logged_steps_keep_their_share_of_each_batch(train, monkeypatch, buffer, share):
    data = write(Path("log.npz"), bandit(np.arange(20) % 2, np.full(20, -1.0), np.ones((20, 1))))
    base = ["algorithm=dqn", *SMALL, f"buffer={buffer}", f"dataset.path={data}", f"dataset.share={share}"]
    base += ["buffer.capacity=40", "stop.env_steps=160", "checkpoint.every_seconds=0", "checkpoint.keep=99"]
    logged, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda *both: logged.append((both[1]["rewards"] < 0).sum()) or update(*both))
    run = train(*base, env=Steady, callbacks=[kept := Keep()])
    assert logged == [16 * share] * run.updates
    assert run.updates == 160 * kept.run.config.value("algorithm.replay_ratio")
    again = rltrain.resume(sorted(run.run_dir.glob("checkpoints/*.zip"))[4], env=Steady)
    assert all(torch.equal(old, weights(again)[key]) for key, old in weights(run).items() if "algorithm" in key)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("overrides", "rule", "obs", "wanted"),
    [
        ("env.id=rltrain_plugins.tensor_envs:CartPole", "int(obs[2] > 0)", [[0, 0, 0.1, 0], [0, 0, -0.1, 0]], [1, 0]),
        ("env.id=CartPole-v1 algorithm=dqn model=gru model.max_seq_len=4", "1", [[0, 0, 0, 0]], [1]),
        ("env=pettingzoo env.id=rltrain_plugins.envs.two_step:TwoStep algorithm=qmix", "1", None, 1),
        ("env=pettingzoo env.id=classic/tictactoe-v3 algorithm=dqn", "obs['action_mask'].argmax()", None, 0),
    ],
)
def test_tensor_envs_memory_teams_and_masks_are_taught_too(train, overrides, rule, obs, wanted):
    Path("own.py").write_text(f"def act(obs): return {rule}")
    still = ["algorithm.learning_starts=0"] if "algorithm=" in overrides else []
    options = [*overrides.split(), *SMALL, *BRIEF, *still, "stop.env_steps=16", "warm_start.critic_updates=99"]
    policy = rltrain.load_policy(train(*options, "init_from=own.py:act").run_dir)
    agent, name = next(iter(policy.policy_of.items()))
    if obs is None:
        obs = tree_map(np.ones_like, zeros(policy.modules[name].spaces.observation))
        obs = obs | {"observation": 0 * obs["observation"]} if "action_mask" in obs else obs
    assert policy.act(obs, agent=agent).tolist() == wanted


@pytest.mark.slow
def test_new_observations_do_not_change_a_policy_that_has_not_learned(train):
    base = [*SMALL, "algorithm.lr=0", "env.id=Pendulum-v1"]
    first = train(*base, "stop.env_steps=32")  # a few slow steps, unlike those of whole swings
    second = train(*base, "stop.env_steps=400", f"init_from={first.run_dir}")
    old, new = (weights(run)["pipeline.standardizer.parts.0.mean"] for run in (first, second))
    alone = weights(train(*base, "stop.env_steps=400"))["pipeline.standardizer.parts.0.mean"]
    assert 0 < (new - old).norm() < (alone - old).norm() / 10


@pytest.mark.slow
def test_another_algorithm_finds_its_own_reward_scale(train):
    base = [*SMALL, *BRIEF, "stop.env_steps=32"]
    source = train(*base, env=lambda: TransformReward(Match(), lambda reward: 1000 * reward))
    largest = [
        weights(train(*base, f"algorithm={name}", f"init_from={source.run_dir}", env=Match))["pipeline.scaler.largest"]
        for name in ("ppo", "dqn")
    ]
    assert largest == [1000, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "kept"), [(3, True), (100, False)])
def test_statistics_that_would_flatten_the_data_give_way_to_its_own(train, width, kept):
    obs = np.linspace(-1, 1, 200)[:, None]
    wide, narrow = (write(Path(f"{k}.npz"), bandit(np.int64(obs[:, 0] > 0), np.ones(200), k * obs)) for k in (width, 1))
    source = train("algorithm=bc", f"dataset.path={wide}", "stop.updates=200", "model.hidden=[16]")
    run = train("algorithm=iql", f"dataset.path={narrow}", *BRIEF, f"init_from={source.run_dir}", "stop.updates=1")
    spread = 1 / weights(run)["pipeline.standardizer.parts.0.scale"].item()
    assert spread == pytest.approx(obs.std() * (width if kept else 1), rel=0.1)
    probes = [[-1], [1]]
    assert list(rltrain.load_policy(run.run_dir).act(probes)) == list(rltrain.load_policy(source.run_dir).act(probes))
