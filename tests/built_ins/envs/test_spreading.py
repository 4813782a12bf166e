"""Single envs in forked processes. No test reads the machine's load."""

import itertools
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import rltrain
from rltrain.persistence.run_folder import locked
from rltrain.protocols import EnvRequest
from rltrain.trees import tree_map
from rltrain_plugins.envs import cores, forks
from rltrain_plugins.envs.attributes import equal
from rltrain_plugins.envs.gymnasium_config import GymnasiumConfig
from rltrain_plugins.envs.gymnasium_source import GymnasiumSource

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="envs spread by default only on Linux")

SMALL = ["runner.num_envs=5", "runner.fragment_length=16", "algorithm.batch_size=40", "algorithm.epochs=1"]
SMALL += [
    "algorithm.lr_schedule=constant",
    "metrics.every_steps=80",
    "env.native=false",
    "algorithm.noise_hold_steps=96",
]
SHORT, WHOLE = "stop.env_steps=160", "stop.env_steps=320"


class Walk(gym.Env):
    observation_space = gym.spaces.Dict(at=gym.spaces.Box(-99, 99, (2,)), time=gym.spaces.Discrete(99))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.level, self.steps, self.home, self.trouble = 1, 0, os.getpid(), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = self.np_random.normal(size=2), 0
        return {"at": self.at, "time": 0}, {"fresh": 1}

    def step(self, action):
        self.at, self.time, self.steps = self.at + self.level * action, self.time + 1, self.steps + 1
        if self.trouble and self.steps == 20 and os.getpid() != self.home:
            self.trouble()
        return {"at": self.at, "time": self.time}, self.at[0], self.np_random.random() < 0.2, False, {"x": self.at[1]}

    def promote(self, level):
        self.level = level
        return self.steps

    def draw(self):
        return np.random.random()


def troubled(trouble):
    return type(
        "Troubled", (Walk,), {"__init__": lambda self: Walk.__init__(self) or vars(self).update(trouble=trouble)}
    )


@pytest.fixture
def forked(monkeypatch):
    """The processes that were forked, all of which must have ended with their run."""
    made, start = [], forks.Fork.__init__

    def noting(self, *arguments):
        start(self, *arguments)
        made.append(self._process)

    monkeypatch.setattr(forks.Fork, "__init__", noting)
    yield made
    assert not any(process.is_running() for process in made)


@pytest.fixture
def idle(monkeypatch):
    """From the 21st tick of a meter on, three processes would pay."""

    def add(self, start):
        self._ticks += 1
        return cores.Offer(3, 0.8, 2.0) if self._ticks > 20 else None

    monkeypatch.setattr(cores.Meter, "add", add)


@pytest.fixture
def outcome(rows):
    def read(result):
        saved = rltrain.load_policy(result.run_dir).modules["default"].state_dict()
        weights = [np.asarray(value).tobytes() for value in saved.values() if torch.is_tensor(value)]
        assert len(weights) > 4
        return rows(result.run_dir), weights

    return read


def batched(processes, **request):
    source = GymnasiumSource(GymnasiumConfig(processes=processes), Walk)
    return source.make(EnvRequest(num_envs=5, company="none", **request))


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3", "Hopper-v5", "FrozenLake-v1"])
@pytest.mark.one_in(4)
def test_no_number_depends_on_where_the_envs_step(train, outcome, idle, forked, name):
    if name == "LunarLander-v3":
        pytest.importorskip("Box2D")
    given = [*SMALL, f"env.id={name}", "runner.horizon=25"]
    alone = outcome(train(*given, WHOLE, "env.processes=1"))
    assert not forked
    assert outcome(train(*given, WHOLE, "env.processes=2")) == alone and len(forked) == 1
    assert outcome(train(*given, WHOLE)) == alone and len(forked) == 3
    for before, after in (("null", 1), (1, 4)):
        first = train(*given, SHORT, f"env.processes={before}")
        assert outcome(rltrain.resume(first.run_dir, [WHOLE, f"env.processes={after}"])) == alone
    assert len(forked) == 8


def test_arrivals_calls_and_states_are_those_of_one_process(forked):
    def play(envs):
        rng, seen = np.random.default_rng(0), []

        def steps(count):
            for _ in range(count):
                for arrivals in envs.step([rng.uniform(-1, 1, (5, 2)).astype(np.float32)]):
                    seen.append([tree_map(np.copy, arrivals[:7]), list(arrivals.infos)])

        envs.reset(3)
        steps(9)
        seen.append(envs.call("promote", level=2))
        with pytest.raises(rltrain.UserError, match="Did you mean 'promote'"):
            envs.call("promot")
        seen.append(state := envs.state_dict())
        envs.reset(4)
        steps(3)
        assert envs.restore(state)
        steps(5)
        seen.append(envs.state_dict())
        envs.close()
        return seen

    assert equal(*(play(batched(processes, infos=True, horizon=4)) for processes in (1, 3))) and len(forked) == 2


def test_forced_processes_draw_their_own_global_numbers(forked):
    envs = batched(9)
    envs.reset(0)
    envs.step([np.zeros((5, 2), np.float32)])
    assert len(set(envs.call("draw"))) == 5
    with pytest.raises(rltrain.UserError, match=r"env\.processes=1"):
        envs.call("promote", lambda: 0)
    envs.close()


class Noisy(gym.RewardWrapper):
    def reward(self, reward):
        return reward + np.random.random()


def counting(env):
    count = itertools.count()
    return gym.wrappers.TransformReward(env, lambda _: next(count))


@pytest.mark.parametrize("sharing", ["class", "factory", "wrapper", "closure", "patch", "callback", "no fork"])
@pytest.mark.one_in(3)
def test_envs_that_may_share_state_stay_and_the_run_says_so_once(train, idle, forked, warnings, monkeypatch, sharing):
    arguments = {
        "class": {"env": Walk},
        "factory": {"env": lambda: gym.make("CartPole-v1")},
        "callback": {"callbacks": [rltrain.Callback()]},
    }
    wrappers = {"wrapper": f"{__name__}:Noisy", "closure": f"{__name__}:counting"}
    if sharing == "patch":
        step = gym.wrappers.TimeLimit.step
        monkeypatch.setattr(gym.wrappers.TimeLimit, "step", lambda self, action: step(self, action))
    if sharing == "no fork":
        monkeypatch.delattr(os, "fork")
    train(*SMALL, WHOLE, f"env.wrappers=[{wrappers.get(sharing, '')}]", **arguments.get(sharing, {}))
    (notice,) = [text for text in warnings if "cores are idle" in text]
    assert not forked and "runner.workers=3" in notice and "2.0x" in notice
    assert ("env.processes=3" in notice) == (sharing != "no fork")


def test_only_training_envs_with_the_machine_to_themselves_spread(train, idle, forked, warnings):
    train(*SMALL, WHOLE, "runner.num_envs=1", "algorithm.batch_size=16")
    for company in ("samplers", "jobs"):
        envs = GymnasiumSource(GymnasiumConfig(native=False), None).make(EnvRequest(num_envs=2, company=company))
        envs.reset(0)
        for _ in range(30):
            envs.step([np.zeros(2, int)])
    assert not forked and not any("idle" in text for text in warnings)
    train(*SMALL, SHORT, "eval.episodes=4", "env.wrappers=[{id:ClipReward,kwargs:{max_reward:1}}]")
    assert len(forked) == 2


def test_an_exception_keeps_its_traceback_and_the_run_is_saved(train, forked, warnings):
    def explode():
        raise KeyError("boom")

    with pytest.raises(KeyError, match=r"(?s)boom.*in explode"):
        train(*SMALL, WHOLE, "env.processes=3", env=troubled(explode))
    assert any("The last whole iteration is saved" in text for text in warnings)


def test_a_run_whose_process_dies_resumes_exactly(train, outcome, forked, tmp_path):
    given, folder = [*SMALL, WHOLE, "checkpoint.every_seconds=0"], tmp_path / "dying"
    dying = troubled(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(rltrain.UserError, match=r"has died \(Killed\)"):
        train(*given, "env.processes=3", f"hydra.run.dir={folder}", env=dying)
    resumed = rltrain.resume(folder, ["env.processes=1"], env=dying)
    assert outcome(resumed) == outcome(train(*given, "env.processes=1", env=dying))


@pytest.mark.slow
def test_a_signal_to_every_process_saves_the_run(train, outcome, forked, tmp_path):
    def signal_all():
        for number, pid in (
            (signal.SIGINT, os.getpid()),
            (signal.SIGTERM, os.getpid()),
            (signal.SIGTERM, os.getppid()),
        ):
            os.kill(pid, number)

    env, folder = troubled(signal_all), tmp_path / "stopped"
    with pytest.raises(SystemExit):
        train(
            *SMALL,
            WHOLE,
            "runner.num_envs=2",
            "algorithm.batch_size=16",
            "env.processes=2",
            f"hydra.run.dir={folder}",
            env=env,
        )
    whole = train(*SMALL, WHOLE, "runner.num_envs=2", "algorithm.batch_size=16", "env.processes=1", env=env)
    assert outcome(rltrain.resume(folder, env=env))[1] == outcome(whole)[1]


STUCK = """
import os, pathlib, sys, time
from rltrain.persistence.run_folder import locked
from rltrain_plugins.envs.forks import Fork, dumps

with locked(pathlib.Path(sys.argv[1])):
    Fork(lambda: print(os.getpid(), flush=True) or time.sleep(60), print, 0).send(dumps(()))
    time.sleep(60)
"""


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_lock_and_no_process(tmp_path):
    with subprocess.Popen([sys.executable, "-c", STUCK, tmp_path / "run"], stdout=subprocess.PIPE) as trainer:
        child = psutil.Process(int(trainer.stdout.readline()))
        child.suspend()
        trainer.kill()
        trainer.wait()
        try:
            with locked(tmp_path / "run"):
                pass
        finally:
            child.resume()
        start = time.monotonic()
        assert trainer.stdout.read() == b"" and time.monotonic() - start < 30


@pytest.mark.parametrize(
    ("envs", "tick", "share", "spare", "processes"),
    [
        (1024, 1e-2, 0.8, 2, 2),
        (4, 5e-4, 0.6, 3, 2),
        (4, 5e-3, 0.9, 64, 4),
        (8, 1e-2, 0.9, 1.6, 0),
        (8, 1e-2, 0.1, 8, 0),
    ],
)
def test_an_offer_needs_spare_cores_and_a_gain(envs, tick, share, spare, processes):
    assert getattr(cores.offer(envs, tick, share, spare), "processes", 0) == processes


@pytest.mark.parametrize(
    ("tick", "allowed", "spinning", "pays"),
    [(1e-3, 2, 0, True), (1e-3, 1, 0, False), (2e-4, 2, 0, False), (1e-3, 2, 1, False)],
)
def test_the_meter_judges_whole_windows(monkeypatch, tick, allowed, spinning, pays):
    now = 0.0
    monkeypatch.setattr(cores, "time", type("Clock", (), {"perf_counter": lambda: now}))
    monkeypatch.setattr(cores, "spare_seconds", lambda: 4 * now)
    monkeypatch.setattr(cores, "other_threads_seconds", lambda: spinning * now)
    monkeypatch.setattr(cores, "quota", lambda: allowed)
    meter, offers = cores.Meter(8, 99.5 * tick), []
    for _ in range(100):
        start = meter.begin()
        now += tick
        offers.append(meter.add(start))
    assert not any(offers[:-1]) and bool(offers[-1]) == pays


def test_the_quota_is_the_least_of_any_enclosing_group(tmp_path):
    files = {"groups": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}
    files |= {"old": "3:cpu:/docker/x\n", "cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [cores.quota(tmp_path, tmp_path / name) for name in ("groups", "old", "none")] == [2.5, 0.5, np.inf]


@pytest.mark.parametrize(("width", "acting"), [(64, 1), (1024, 2)])
@pytest.mark.one_in(2)
def test_a_small_policy_leaves_the_other_cores_to_the_envs(train, width, acting):
    seen = {}

    class Watching(Walk):
        def step(self, action):
            seen["acting"] = torch.get_num_threads()
            return super().step(action)

    class After(rltrain.Callback):
        def on_iteration_end(self, run):
            seen["learning"] = torch.get_num_threads()

    train(
        *SMALL, "stop.env_steps=80", "threads=2", f"model.hidden=[{width},{width}]", env=Watching, callbacks=[After()]
    )
    assert seen == {"acting": acting, "learning": 2}
