"""A run that is stopped and resumed is the run that never stopped."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch

import rltrain
from probes import Counter, Keep
from random_games import TurnBased
from rltrain import Callback, UserError

PPO = ["runner.num_envs=4", "runner.fragment_length=30", "algorithm.epochs=2", "stop.env_steps=600"]
REPLAY = ["algorithm.learning_starts=20", "algorithm.batch_size=20", "runner.fragment_length=10", "stop.env_steps=70"]
REPLAY += ["model.hidden=[8]", "buffer.capacity=45"]
CLASSIC = ["Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
CASES = {
    "native": [*PPO, "connector=[normalize_obs,frame_stack,normalize_reward]"],
    **{name: [*PPO, f"env.id={name}", "env.kwargs.max_episode_steps=37"] for name in CLASSIC},
    "mujoco": [*PPO, "env.id=Hopper-v5"],
    "stateful wrapper": [
        *PPO,
        "env.wrappers=[NormalizeObservation,RecordEpisodeStatistics]",
        "env.own_statistics=true",
    ],
    "soft horizon": [*PPO, "runner.horizon=7", "runner.soft_horizon=true"],
    "dqn": ["algorithm=dqn", "buffer=prioritized", "buffer.n_step=3", "algorithm.target_every=7", *REPLAY],
    "reservoir": ["algorithm=dqn", "buffer=reservoir", "connector=[frame_stack]", *REPLAY],
    "mixin on disk": ["algorithm=dqn", "buffer=mixin", "buffer.storage=disk", *REPLAY],
    "sac": ["algorithm=sac", "env.id=Pendulum-v1", *REPLAY],
    "lstm": [*PPO, "model=lstm", "model.max_seq_len=4"],
    "gtrxl": ["algorithm=dqn", "model=gtrxl", "model.max_seq_len=4", *REPLAY],
    "parallel game": [*PPO, "env=pettingzoo", "runner.fragment_length=10", "stop.env_steps=200"],
    "self-play": [
        *PPO,
        "env=pettingzoo",
        "env.id=classic/tictactoe-v3",
        "self_play.pool=2",
        "self_play.every_steps=100",
    ],
}


class Interrupt(Callback):
    dispensable = True

    def on_iteration_end(self, run):
        if run.iterations in self.config:
            os.kill(os.getpid(), signal.SIGINT)


def weights(run_dir):
    modules = rltrain.load_policy(run_dir).modules
    return {
        (name, key): value
        for name, m in modules.items()
        for key, value in m.state_dict().items()
        if torch.is_tensor(value)
    }


@pytest.fixture
def compare(train, rows, tmp_path):
    def run(*overrides, env=None, last_resume=None):
        overrides = [*overrides, "metrics.every_steps=25", "eval.every_steps=250"]
        whole, run_dir = train(*overrides, env=env), tmp_path / "stopped"
        with pytest.raises(KeyboardInterrupt):
            train(*overrides, f"hydra.run.dir={run_dir}", env=env, callbacks=[Interrupt([3])])
        assert not (run_dir / "result.json").exists()
        with pytest.raises(KeyboardInterrupt):
            rltrain.resume(run_dir, env=env, callbacks=[Interrupt([4])])
        moved = shutil.move(run_dir, tmp_path / "moved")
        last_resume(moved) if last_resume else rltrain.resume(moved, env=env)
        assert rows(moved) == rows(whole.run_dir)
        torch.testing.assert_close(weights(moved), weights(whole.run_dir), rtol=0, atol=0)

    return run


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(16)
def test_resuming_changes_nothing(compare, notices, case):
    compare(*CASES[case])
    assert not any("start again" in notice for notice in notices)


@pytest.mark.slow
def test_in_a_new_process(compare):
    command = [sys.executable, "-m", "rltrain", "resume"]
    compare(
        *CASES["sac"], "eval.episodes=1", last_resume=lambda run_dir: subprocess.run([*command, run_dir], check=True)
    )


def test_an_irregular_game_with_history(compare):
    compare(*PPO, "env=pettingzoo", "connector=[normalize_obs,frame_stack]", env=partial(TurnBased, 4))


@pytest.mark.slow
def test_offline(compare, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"observations": (99, 3), "next_observations": (99, 3), "actions": (99, 1), "rewards": 99}
    columns = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in columns.items()}
    np.savez(tmp_path / "steps.npz", **columns, terminals=np.ones(99, bool), timeouts=np.zeros(99, bool))
    small = ["model.hidden=[8]", "algorithm.batch_size=8", "algorithm.replay_ratio=0.1", "stop.updates=60"]
    compare("algorithm=cql", f"dataset.path={tmp_path}/steps.npz", *small)


class Careless(Counter):
    """Replaying cannot bring it back, since it draws from the global generator. Its attributes can."""

    def observe(self):
        return np.float32([self.t, np.random.random()])


class Engine(Careless):
    def __init__(self):
        super().__init__([(7, "terminated")])
        self.lock = threading.Lock()


def test_an_env_that_cannot_be_replayed_is_restored_from_its_attributes(compare):
    compare(*PPO, env=partial(Careless, [(7, "terminated")]))


def test_where_neither_works_the_episodes_restart_and_the_run_says_so(train, notices):
    first = train(*PPO, env=Engine)
    result = rltrain.resume(first.run_dir, ["stop.env_steps=720"], env=Engine)
    assert any("start again" in notice for notice in notices)
    assert (result.env_steps, result.metrics["episode_length_mean"]) == (720, 7)


def test_schedules_and_the_buffer_go_on_where_they_were(train, tmp_path):
    class Look(Keep):
        def on_start(self, run):
            super().on_start(run)
            self.seen = dict(self.module.hyperparameters.values), len(run.learners["default"].buffer), run.updates

    schedules = [
        "algorithm.epsilon_final=0.05",
        "algorithm.epsilon_steps=1000",
        "algorithm.lr=1e-3",
        "stop.env_steps=1000",
    ]
    small = ["runner.fragment_length=100", "algorithm.learning_starts=100", "algorithm.replay_ratio=0.01"]
    with pytest.raises(KeyboardInterrupt):
        train("algorithm=dqn", *schedules, *small, f"hydra.run.dir={tmp_path}/run", callbacks=[Interrupt([4])])
    look = Look()
    result = rltrain.resume(tmp_path / "run", callbacks=[look])
    assert look.seen == (pytest.approx({"epsilon": 0.62, "lr": 6e-4, "noise_hold": 60.4}), 400, 3)
    assert (result.env_steps, result.updates) == (1000, 9)


def test_raising_the_budget_equals_having_had_it(train, rows):
    overrides = [*PPO[:-1], "algorithm.lr_schedule=constant", "metrics.every_steps=100"]
    short, long = (train(*overrides, f"stop.env_steps={steps}") for steps in (300, 600))
    assert rltrain.resume(short.run_dir) == short  # a finished run is left as it is
    rltrain.resume(short.run_dir, ["stop.env_steps=600"])
    assert rows(short.run_dir) == rows(long.run_dir)
    with pytest.raises(UserError, match=r"model.hidden cannot change.*init_from"):
        rltrain.resume(short.run_dir, ["model.hidden=[8]"])


def test_init_from_takes_weights_and_statistics_but_no_counters(train):
    base = [*PPO, "connector=[normalize_obs]"]
    first = train(*base)
    second = train(*base, f"init_from={first.run_dir}", "algorithm.lr=0", "seed=1", "stop.env_steps=1")
    old, new = weights(first.run_dir), weights(second.run_dir)
    assert all(torch.equal(old[key], new[key]) for key in old if key[1].startswith("algorithm"))
    assert new["default", "pipeline.parts.0.parts.0.count"] >= first.env_steps + second.env_steps
    with pytest.raises(UserError, match="but this env has"):
        train(*base, "env.id=Acrobot-v1", f"init_from={first.run_dir}")
