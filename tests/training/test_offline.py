import logging

import gymnasium as gym
import minari
import numpy as np
import psutil
import pytest
import torch

import rltrain
from datasets.logs import bandit, flat, stories, train, write
from rltrain import Observations, UserError
from rltrain.commands import record
from rltrain.config.dataset import DatasetConfig
from rltrain.training.launch import resume


class Dial(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(0, 100, (1,))

    def reset(self, **_):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


@pytest.fixture
def log(tmp_path):
    columns = flat(stories(np.random.default_rng(0), 30, longest=30))
    return write(tmp_path / "log.npz", columns), len(columns["rewards"])


@pytest.fixture
def swings(tmp_path):
    """Data that fits Pendulum."""
    rng = np.random.default_rng(0)
    columns = bandit(rng.uniform(-2, 2, (300, 1)), rng.random(300), rng.uniform(-1, 1, (300, 3)))
    return write(tmp_path / "swings.npz", columns | {"terminals": np.arange(300) % 30 == 29})


def test_a_clone_of_a_constant_acts_in_the_envs_units(tmp_path):
    path = write(tmp_path / "log.npz", bandit(np.full(50, 75.0), np.zeros(50)))
    run = train(tmp_path / "run", f"algorithm=bc dataset.path={path} stop.updates=170 algorithm.lr=0.01", env=Dial)
    assert (run.result.updates, run.result.env_steps, run.stored) == (170, 0, 50)
    assert run.result.eval_return_mean == pytest.approx(75, abs=1)
    assert run.module.algorithm.act(Observations(torch.zeros(1, 1)), None)["actions"].item() == pytest.approx(0.5, 0.04)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "algorithm",
    [
        "bc algorithm.lr=0.01",
        "iql algorithm.lr=0.01 algorithm.beta=0",
        "cql algorithm.bc_iters=999 algorithm.actor_lr=0.01",
    ],
)
def test_actions_on_a_bound_are_cloned(tmp_path, algorithm):
    path = write(tmp_path / "log.npz", bandit(np.full(40, 100.0), np.zeros(40)))
    run = train(tmp_path / "run", f"algorithm={algorithm} dataset.path={path} stop.updates=120", env=Dial)
    assert run.result.eval_return_mean == pytest.approx(100, abs=12)  # a squashed Gaussian only nears its bound


def test_actions_beyond_the_bounds_are_refused_or_clipped(tmp_path):
    path = write(tmp_path / "log.npz", bandit(np.array([50.0, 300.0]), np.zeros(2)))
    with pytest.raises(UserError, match=r"log.npz, row 1 .*holds 300"):
        train(tmp_path / "run", f"algorithm=bc dataset.path={path}", env=Dial)

    class Look(rltrain.Callback):
        def on_iteration_end(self, run):
            self.actions = set(run.learners["default"].buffer.sample()["actions"].ravel().tolist())

    settings = f"algorithm=bc dataset.path={path} stop.updates=1 dataset.check_bounds=false"
    train(tmp_path / "run", settings, env=Dial, callbacks=[look := Look()])
    assert look.actions == {0, 1}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("actions", "settings", "space"),
    [
        ([0, 2], "", gym.spaces.Discrete(3)),
        ([-1, 1], "", gym.spaces.Discrete(3, start=-1)),
        ([0.0, 1.0], "", gym.spaces.Discrete(2)),
        ([[0, 2], [1, 0]], "", gym.spaces.MultiDiscrete([2, 3])),
        ([-0.5, 1.0], "", gym.spaces.Box(-0.5, 1, (1,))),
        ([0, 2], "dataset.actions=continuous", gym.spaces.Box(0, 2, (1,))),
        ([0, 2], "dataset.action_bounds=[-3,3]", gym.spaces.Box(-3, 3, (1,))),
    ],
)
def test_without_an_env_the_spaces_come_from_the_data(tmp_path, actions, settings, space):
    path = write(tmp_path / "log.npz", bandit(np.array(actions), np.zeros(2)))
    run = train(tmp_path / "run", f"algorithm=bc dataset.path={path} stop.updates=1 {settings}")
    assert run.module.spaces.action == space
    assert rltrain.load_policy(run.result.run_dir).act([0.0]) in space


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("algorithm", "agreement"), [("bc", 0), ("iql algorithm.beta=5", 1), ("cql", 1)])
def test_rewards_lead_iql_and_cql_away_from_the_usual_action(tmp_path, algorithm, agreement):
    good = np.arange(200) % 3 == 0
    path = write(tmp_path / "log.npz", bandit(good.astype(int), 4.0 * good))
    fast = "algorithm.lr=0.01" if algorithm == "bc" else "algorithm.critic_lr=0.02 algorithm.tau=0.2"
    weak = "algorithm.min_q_weight=0.5" if algorithm == "cql" else ""
    run = train(tmp_path / "run", f"algorithm={algorithm} dataset.path={path} stop.updates=200 {fast} {weak}")
    assert rltrain.load_policy(run.result.run_dir).act([0.0]) == agreement


@pytest.mark.slow
def test_cql_undervalues_unseen_actions_and_sac_does_not(tmp_path):
    actions = np.linspace(40, 60, 100)
    path = write(tmp_path / "log.npz", bandit(actions, actions / 20))
    margins = {}
    for algorithm in (
        "cql algorithm.min_q_weight=5 algorithm.temperature=1",
        "sac runner=offline algorithm.learning_starts=0",
    ):
        settings = f"algorithm={algorithm} dataset.path={path} stop.updates=200 algorithm.critic_lr=0.01"
        settings += " model.layer_norm=false algorithm.initial_alpha=1" + " algorithm.min_q_weight=5" * (
            algorithm == "cql"
        )
        critics = train(tmp_path / algorithm[:3], settings, env=Dial).module.algorithm.critics
        q = critics(Observations(torch.zeros(5, 1)), torch.tensor([[-0.15], [0.15], [-0.9], [0.6], [0.9]])).amin(0)
        margins[algorithm[:3]] = (q[:2].min() - q[2:].max()).item(), (q[:2].max() - q[2:].max()).item()
    assert margins["cql"][0] > 1
    assert margins["sac"][1] < 0


def test_held_out_metrics_match_a_direct_computation(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rltrain")
    obs, ends = np.tile(np.arange(50.0)[:, None] / 50, (4, 1)), np.arange(200) % 50 == 49
    columns = bandit(np.arange(200) % 5 // 4, np.ones(200), obs) | {"terminals": ends}
    path = write(tmp_path / "log.npz", columns)
    run = train(tmp_path / "run", f"algorithm=cql dataset.path={path} stop.updates=20 algorithm.gamma=0")
    assert "Read 4 episodes, 200 steps, mean return 50 " in caplog.text
    assert run.stored == 150
    # With no discount, each return is the reward of 1, and returns are scaled to at most 10.
    seen, actions = (obs[:50] - obs.mean()) / obs.std(), columns["actions"][:50]
    q = run.module.algorithm.q(Observations(torch.tensor(seen))).detach().numpy() / 10
    logged = q[np.arange(50), actions]
    expected = {"q_mean": logged.mean(), "td_error": abs(logged - 1).mean()}
    expected["action_agreement"] = (q.argmax(1) == actions).mean()
    assert {name: run.result.metrics[f"heldout_{name}"] for name in expected} == pytest.approx(expected, 1e-4)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "settings",
    [
        "algorithm=iql connector=[normalize_obs,normalize_reward,frame_stack] buffer.n_step=3",
        "algorithm=cql model=lstm model.max_seq_len=4",
        "algorithm=dqn runner=offline buffer=reservoir algorithm.learning_starts=0",
    ],
)
def test_other_parts_combine_and_no_step_is_lost(tmp_path, log, settings):
    path, steps = log
    run = train(
        tmp_path / "run", f"{settings} dataset.path={path} stop.updates=7 buffer.capacity=10 runner.holdout=1e-9"
    )
    assert run.result.updates == 7
    assert steps - 30 <= run.stored < steps
    assert np.isfinite(run.result.metrics["heldout_td_error"])


@pytest.mark.slow
def test_data_larger_than_memory_streams_to_disk(tmp_path, log, monkeypatch):
    path, steps = log
    settings = f"algorithm=bc dataset.path={path} stop.updates=3"
    for module in ("rltrain.datasets.dataset", "rltrain_plugins.datasets.arrays"):
        monkeypatch.setattr(f"{module}.BLOCK_BYTES", 2000)
    in_memory = train(tmp_path / "memory", settings)
    scarce = psutil.virtual_memory()._replace(available=10_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    monkeypatch.setattr("rltrain.training.feed._KEPT_BYTES", 5000)
    on_disk = train(tmp_path / "disk", settings)
    assert on_disk.config.buffer.config.storage == "disk"
    assert 0.85 * steps < on_disk.stored == in_memory.stored
    assert on_disk.result.metrics["heldout_log_prob"] == in_memory.result.metrics["heldout_log_prob"]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("iterations", [2, 12])  # while the data is going in, and after
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, swings, monkeypatch, iterations):
    for module in ("rltrain.datasets.dataset", "rltrain_plugins.datasets.arrays"):
        monkeypatch.setattr(f"{module}.BLOCK_BYTES", 2000)

    class Interrupt(rltrain.Callback):
        dispensable = True

        def on_iteration_end(self, run):
            if run.iterations == iterations:
                run.stop()

    settings = f"algorithm=cql buffer=prioritized dataset.path={swings} runner.pace=1 algorithm.bc_iters=9"
    whole = train(tmp_path / "whole", f"{settings} stop.updates=14")
    broken = train(tmp_path / "broken", f"{settings} stop.updates=14", callbacks=[Interrupt()])
    assert (broken.result.updates > 0) == (iterations == 12) and broken.result.updates < 14
    resumed = resume(tmp_path / "broken", ["stop.updates=14"], drop_callbacks=True)
    assert resumed.metrics["heldout_td_error"] == whole.result.metrics["heldout_td_error"]
    write(swings, dict(np.load(swings)) | {"rewards": np.zeros(300)})
    with pytest.raises(UserError, match="has changed"):
        resume(tmp_path / "broken", ["stop.updates=20"])


@pytest.mark.parametrize(("env_id", "online"), [("Pendulum-v1", "sac"), ("Pendulum-v1", "cql"), ("Acrobot-v1", "dqn")])
@pytest.mark.one_in(3)
def test_fine_tuning_starts_from_the_weights_and_the_data(tmp_path, swings, env_id, online):
    if online == "dqn":
        swings = write(tmp_path / "log.npz", bandit(np.arange(300) % 3, np.zeros(300), np.zeros((300, 6))))
    data = f"dataset.path={swings} env.id={env_id} eval.episodes=0"
    first = train(tmp_path / "first", f"algorithm=cql {data} stop.updates=3")
    settings = f"algorithm={online} runner=local init_from={tmp_path}/first algorithm.learning_starts=99"
    second = train(tmp_path / "second", f"{settings} {data} stop.env_steps=16 buffer.capacity=50")
    assert (second.result.env_steps, second.stored) == (16, 316)
    torch.testing.assert_close(second.module.algorithm.state_dict(), first.module.algorithm.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm=cql", "Pass dataset.path"),
        ("algorithm=ppo env.id=Pendulum-v1 dataset.path={}", "needs a replay buffer"),
        ("algorithm=cql env.id=CartPole-v1 dataset.path={}", "swings.npz, row 0 .*does not fit"),
        ("algorithm=cql dataset.path={} stop.episode_return=1", "only an evaluation"),
        ("algorithm=cql dataset.path={} dataset.columns.reward=r", "Did you mean 'rewards'"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, swings, settings, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", settings.format(swings))


@pytest.mark.parametrize("path", ["data/x.npz", "data/*.npz", "data"])
def test_a_relative_path_keeps_its_meaning(tmp_path, monkeypatch, path):
    home = tmp_path / "odd [1]"
    (home / "data").mkdir(parents=True)
    write(home / "data/x.npz", bandit(np.arange(3), np.ones(3)))
    monkeypatch.chdir(home)
    saved = DatasetConfig(path=path).path
    monkeypatch.chdir(tmp_path)
    assert rltrain.read_dataset(saved).steps == 3


def test_a_recording_opens_in_minari_and_replays_in_the_env(tmp_path, swings, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)
    settings = f"algorithm=bc dataset.path={swings} env.id=Pendulum-v1 stop.updates=1 connector=[frame_stack]"
    train("run", f"{settings} eval.episodes=0")
    record.main(["run", "--episodes", "3", "--random", "--id", "swing/random-v0", "eval.num_envs=2"])
    dataset = minari.load_dataset("swing/random-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (3, 600)
    env = dataset.recover_environment().unwrapped
    for episode in dataset:
        assert episode.truncations.nonzero()[0].tolist() == [199] and not episode.terminations.any()
        assert np.histogram(episode.actions, 4, (-2, 2))[0].min() > 30
        for t, (cos, sin, speed) in enumerate(episode.observations[:-1]):
            env.state = np.array([np.arctan2(sin, cos), speed])
            obs, reward, *_ = env.step(episode.actions[t])
            np.testing.assert_allclose([*obs, reward], [*episode.observations[t + 1], episode.rewards[t]], atol=1e-4)
    returns = rltrain.read_dataset("swing/random-v0").returns()
    assert returns.tolist() == pytest.approx([episode.rewards.sum() for episode in dataset])
    with pytest.raises(UserError, match="exists already"):
        record.main(["run", "--id", "swing/random-v0"])

    for _ in range(2):
        record.main(["run", "--episodes", "1"])
    (episode,) = minari.MinariDataset(tmp_path / "run/datasets/greedy-v1/data")
    policy = rltrain.load_policy("run")
    np.testing.assert_allclose([policy.act(obs) for obs in episode.observations[:-1]], episode.actions, atol=1e-5)


@pytest.mark.slow
def test_recording_an_env_that_resets_at_the_step_after_an_end(train):
    """Episodes of two steps and a reset end at tick 200, which is also the end of a fragment."""
    run_dir = train("env.kwargs.max_episode_steps=2", "runner.fragment_length=2", "stop.env_steps=1").run_dir
    record.main([str(run_dir), "--episodes", "301", "eval.num_envs=4"])
    assert rltrain.read_dataset(run_dir / "datasets/greedy-v0").lengths.tolist() == [2] * 301


class Cliff(gym.Env):
    """Its last observation is outside its space, and its second is too."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, **_):
        self.x = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x += 2
        return np.full(1, self.x, np.float32), 1.0, self.x == 4, False, {}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recording_is_cloned_though_the_env_leaves_its_space(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Cliff-v0", gym.envs.registration.EnvSpec("Cliff-v0", Cliff))
    train(tmp_path / "run", "algorithm=dqn env.id=Cliff-v0 stop.env_steps=20")
    record.main([str(tmp_path / "run"), "--episodes", "3", "--output", str(tmp_path / "data")])
    clone = train(tmp_path / "clone", f"algorithm=bc env.id=Cliff-v0 dataset.path={tmp_path / 'data'} stop.updates=1")
    assert clone.stored == 6


def test_a_clone_of_an_rllib_log_plays_what_the_env_got(tmp_path):
    path = write(tmp_path / "log.json", bandit(np.full((40, 1), 0.5), np.zeros(40)))
    settings = f"algorithm=bc dataset.path={path} dataset.action_units=normalized stop.updates=200"
    assert train(tmp_path / "run", settings, env=Dial).result.eval_return_mean == pytest.approx(75, abs=3)


class Battery(Dial):
    observation_space = gym.spaces.Dict(soc=gym.spaces.Box(0, 1, (1,)), hour=gym.spaces.Discrete(24))


@pytest.mark.parametrize(("header", "setting"), [("soc,hour", ""), ("a,b", "dataset.columns.obs={soc:a,hour:b}")])
def test_csv_columns_train_a_policy_for_a_dict(tmp_path, header, setting):
    (path := tmp_path / "log.csv").write_text(f"{header},action,reward,done\n0.5,3,50,1,0\n0.4,4,50,1,1\n")
    settings = f"algorithm=bc dataset.path={path} stop.updates=1 eval.episodes=0 {setting}"
    assert train(tmp_path / "run", settings, env=Battery).stored == 2
