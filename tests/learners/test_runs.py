"""Whole runs of several learners."""

import os
import signal
import socket
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import rltrain
from built_ins.runners.support import survivors
from built_ins.test_together import CASES
from datasets.logs import bandit, write
from learners.forking import fork
from probes import Counter, Keep
from random_games import TurnBased
from rltrain import UserError
from rltrain.accelerate.pooling import Exchange
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.training.crew import hosts, launchers

SMALL = "learners=2 model.hidden=[8] runner.num_envs=2 runner.fragment_length=8 algorithm.batch_size=32"
SAC = f"{SMALL} algorithm=sac env.id=Pendulum-v1 algorithm.learning_starts=16 algorithm.replay_ratio=0.125"


class At(Keep):
    """Calls `actions[i](run)` after iteration i."""

    def __init__(self, actions):
        super().__init__()
        self.actions = actions

    def on_iteration_end(self, run):
        self.actions.get(run.iterations, lambda run: None)(run)


def latest(overrides):
    return {line.partition("=")[0]: line for line in overrides.split()}.values()


def crash(run):
    raise KeyError("killed")


def weights(run_dir):
    states = [module.state_dict() for module in rltrain.load_policy(run_dir).modules.values()]
    return [value.tolist() if torch.is_tensor(value) else value for state in states for value in state.values()]


def replayed(run_dir):
    """The rows that the newest checkpoint has of each learner."""
    run = Checkpoints(run_dir, keep=1).load_newest()["run"]
    states = [run["learners"]["default"]["buffer"], *(o["buffers"]["default"] for o in run.get("others", {}).values())]
    states = [
        part for state in states for part in ([state["logged"], state["fresh"]] if "logged" in state else [state])
    ]
    return [min(state["ring"]["added"], state["ring"]["shape"]["capacity"]) for state in states]


class Tagged(Counter):
    def tell(self, value):
        return value, os.getpid()

    def step(self, action):
        obs, *rest = super().step(action)
        obs[0] = self.np_random.integers(100)
        return obs, *rest


def test_counters_statistics_and_callbacks_cover_all_learners(train, forked, unlike):
    class Watch(At):
        envs, seen = set(), []

        def on_start(self, run):
            super().on_start(run)
            learner = run.learners["default"]
            learner.observe = lambda e, observe=learner.observe: (
                self.seen.append(e.view(rltrain.View("obs"))),
                observe(e),
            )

        def on_episode_end(self, run, episode):
            self.envs.add(episode.env)

    def meddle(run):
        algorithm = watch.module.algorithm
        run.set("lr", 0.1)
        algorithm.config.normalize_advantages = False
        algorithm.critic.requires_grad_(False)
        algorithm.actor.output.bias.data.fill_(3)
        told.extend(run.call_envs("tell", 7))

    told, watch = [], Watch({2: meddle, 4: lambda run: run.stop("enough")})
    overrides = latest(f"{SMALL} learners=3 runner.num_envs=5 algorithm.epochs=2 connector=[rnd]")
    result = train(*overrides, env=lambda: Tagged(), callbacks=[watch])
    assert (result.stop_reason, result.env_steps, result.metrics["episodes"]) == ("enough", 4 * 6 * 8, 4 * 6 * 4)
    assert result.updates == 4 * 2 * 2  # 16 steps each, in minibatches of 11
    assert not unlike
    assert watch.envs == set(range(6))
    assert [value for value, _ in told] == [7] * 6
    assert len({pid for _, pid in told}) == 3
    seen, moments = np.concatenate(watch.seen), watch.module.pipeline.standardizer.moments
    assert len({tuple(own) for own in watch.seen[0][:, 0].reshape(6, 8)}) == 6  # no two envs share a seed
    assert moments.count == result.env_steps
    np.testing.assert_allclose(moments.variance, seen.var(0), rtol=1e-5)


def test_the_kl_stop_and_the_clock_end_all_learners_together(train, forked, unlike):
    result = train(*SMALL.split(), "algorithm.target_kl=1e-7", "algorithm.epochs=50", "stop.seconds=0.2")
    assert result.stop_reason == "seconds"
    assert result.env_steps / 16 <= result.updates < 25 * result.env_steps / 16
    assert not unlike


KINDS = CASES | {
    "mixin": "algorithm=dqn buffer=mixin algorithm.learning_starts=16",
    "td3": "algorithm=td3 buffer=combined env.id=Pendulum-v1 algorithm.learning_starts=80",
    "pool": "env=pettingzoo env.id=classic/tictactoe-v3 self_play.pool=2 self_play.every_steps=16 runner.num_envs=6",
    "tensors": "env.id=rltrain_plugins.tensor_envs:CartPole compile=true",
    "appo": "algorithm=appo runner=local",
    "workers": "runner=subprocess runner.workers=2",
    "compiled": "compile=true algorithm.epochs=1",
}


def quick(names, *first):
    return [name if name in first else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("kind", quick(KINDS, "xqc"))
def test_all_stay_alike_and_resume_exactly(train, tmp_path, forked, unlike, interpreted, kind):
    overrides = latest(f"{SMALL} stop.env_steps=112 {KINDS[kind]}")
    whole = train(*overrides)
    with pytest.raises(KeyError, match="killed"):
        train(*overrides, f"hydra.run.dir={tmp_path}/b", callbacks=[At({2: rltrain.Run.checkpoint, 3: crash})])
    assert rltrain.resume(tmp_path / "b").updates == whole.updates > 0
    assert weights(tmp_path / "b") == weights(whole.run_dir)
    # Only batch norm's statistics, and the hindsight buffer's say in the rewards' scale, are each learner's own.
    assert {name for name in unlike if ".norms." not in name and ".scaler." not in name} == set()
    assert not {name for name in unlike if name.endswith(("gain", "bias"))}


def test_ragged_rollouts_of_several_policies(train, forked, unlike, monkeypatch):
    lent = []
    post = hosts.Peers.post
    monkeypatch.setattr(hosts.Peers, "post", lambda peers, letters: lent.append(letters) or post(peers, letters))
    overrides = "learners=2 env=pettingzoo share_policies=false runner.num_envs=2 runner.fragment_length=3"
    small = "algorithm.batch_size=2 algorithm.epochs=1 model.hidden=[8] stop.env_steps=42"
    result = train(*overrides.split(), *small.split(), env=partial(TurnBased, 3))
    assert any(isinstance(letters.get(1), dict) and "advantages" in letters[1] for letters in lent)
    assert result.updates > 0
    assert not unlike


@pytest.mark.parametrize("name", quick(["sac", "qmix", "rainbow"], "sac"))
def test_it_resumes_with_another_number_of_learners(train, forked, name):
    overrides = SAC if name == "sac" else f"{SMALL} {CASES[name]}"
    run_dir = train(*overrides.split(), "stop.env_steps=48").run_dir
    for learners in (3, 1):
        before, look = replayed(run_dir), At({})
        look.on_start = lambda run: run.stop()
        rltrain.resume(run_dir, [f"learners={learners}", "stop.env_steps=1000"], callbacks=[look])
        assert (sum(replayed(run_dir)), len(replayed(run_dir))) == (sum(before), learners)
    earlier = rltrain.Result.read(run_dir)
    assert rltrain.resume(run_dir, ["stop.env_steps=96"]).updates > earlier.updates


@pytest.mark.slow
def test_a_buffer_that_cannot_be_dealt_keeps_its_learners(train, forked):
    run_dir = train(*SAC.split(), "buffer=combined", "stop.env_steps=16").run_dir
    with pytest.raises(UserError, match="Resume with learners=2"):
        rltrain.resume(run_dir, ["learners=1", "stop.env_steps=32"])
    assert rltrain.resume(run_dir, ["stop.env_steps=32"]).env_steps == 32


@pytest.mark.slow
def test_a_dataset_is_shared_out_once(train, tmp_path, forked, unlike):
    rng = np.random.default_rng(0)
    columns = bandit(rng.uniform(-2, 2, (301, 1)), rng.random(301), rng.uniform(-1, 1, (301, 3)))
    data = f"dataset.path={write(tmp_path / 'log.npz', columns | {'terminals': np.arange(301) == 300})}"
    cql = "algorithm=cql algorithm.batch_size=16 model.hidden=[8] env.id=Pendulum-v1"
    offline = train("learners=2", *cql.split(), data, "stop.updates=3")
    assert (offline.updates, replayed(offline.run_dir)) == (3, [151, 150])
    assert rltrain.resume(offline.run_dir, ["learners=3", "stop.updates=5"]).updates == 5
    assert replayed(offline.run_dir) == [101, 100, 100]

    warm = f"init_from={offline.run_dir} warm_start.updates=5 warm_start.env_steps=50 warm_start.critic_updates=2"
    tuned = train(*SAC.split(), data, *warm.split(), "dataset.share=0.5", "stop.env_steps=48")
    assert replayed(tuned.run_dir) == [151, 24, 150, 24]
    rltrain.resume(tuned.run_dir, ["learners=1", "stop.env_steps=64"])
    assert replayed(tuned.run_dir) == [301, 64]
    assert not unlike


def failing(trainer):
    class Fails(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 20 and os.getpid() != trainer:
                raise ZeroDivisionError("in the env")
            return self.env.step(action)

    return lambda: Fails(Counter())


def test_a_followers_errors_are_the_runs(train, tmp_path, forked):
    with pytest.raises(ZeroDivisionError, match="in the env"):
        train(*SMALL.split(), f"hydra.run.dir={tmp_path}/a", env=failing(os.getpid()))
    assert Checkpoints(tmp_path / "a", keep=1).load_newest()["run"]["counters"]["env_steps"] == 32
    trainer = os.getpid()
    with pytest.raises(RuntimeError, match=r"(?s)Learner 1 failed.*ZeroDivisionError"):
        train(*SMALL.split(), env=lambda: Counter() if os.getpid() == trainer else 1 / 0)


@pytest.mark.parametrize("follower_is_late", [False, True])
def test_learners_that_take_unlike_paths_are_told_so(train, forked, monkeypatch, follower_is_late):
    trainer, update = os.getpid(), rltrain.Algorithm.update

    def astray(algorithm, batch):
        if (os.getpid() != trainer) == follower_is_late:
            time.sleep(0.3)  # the one that asks last finds the fault
        if os.getpid() != trainer:
            Exchange.current.get().peers.mean(torch.ones(20_000))
        return update(algorithm, batch)

    monkeypatch.setattr(rltrain.Algorithm, "update", astray)
    monkeypatch.setattr("rltrain.accelerate.peers._POLLS_BEFORE_ASKING", 1)
    with pytest.raises(UserError, match="out of step"):
        train(*SMALL.split())


@pytest.mark.slow
def test_a_signal_to_a_follower_saves_the_run(train, tmp_path, forked):
    stop = At({2: lambda run: os.kill(run.call_envs("tell", 0)[1][1], signal.SIGTERM)})
    with pytest.raises(SystemExit, match="143"):
        train(*SMALL.split(), f"hydra.run.dir={tmp_path}/a", env=Tagged, callbacks=[stop])
    assert Checkpoints(tmp_path / "a", keep=1).load_newest()["run"]["counters"]["iterations"] == 3


def test_refusals(train, monkeypatch):
    with pytest.raises(UserError, match=r"algorithm\.batch_size=3 or more"):
        train("learners=3", "algorithm.batch_size=2")
    with socket.socket() as unpicklable, pytest.raises(UserError, match="cannot be sent to the other learners"):
        train("learners=2", env=lambda: unpicklable and Counter())
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(UserError, match="srun has started 4 processes"):
        train("learners=2")
    assert (
        train("stop.env_steps=1", *SMALL.split()[1:]).env_steps == 16
    )  # a task that asks for none is a run of its own


def test_the_first_node_of_a_list():
    lists = ["a", "gpu[07-09,12],cpu1", "b3,b[4-5]", "r[1-2]n[03,05]"]
    assert list(map(launchers.first_node, lists)) == ["a", "gpu07", "b3", "r1n03"]


@pytest.mark.parametrize("launcher", quick(["torchrun", "srun"], "srun"))
def test_it_joins_a_launchers_processes(train, tmp_path, monkeypatch, unlike, launcher):
    with socket.create_server((hosts.LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "torchrun": "RANK={0} LOCAL_RANK={0} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True",
        "srun": "SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1",
    }[launcher] + f" MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"

    def task(rank):
        for variable in variables.format(rank).split():
            monkeypatch.setenv(*variable.split("="))
        first = train(*SMALL.split(), "stop.env_steps=32", f"hydra.run.dir={tmp_path}/{rank}")
        assert (
            rltrain.resume(first.run_dir, ["stop.env_steps=64"]).env_steps
            == rltrain.resume(first.run_dir).env_steps
            == 64
        )

    pid = fork(lambda: task(1))
    try:
        agent = launcher == "torchrun" and hosts.host_store(hosts.LOOPBACK, port)  # noqa: F841
        task(0)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(pid, 0)[1]
    assert (status, unlike, (tmp_path / "1").exists()) == (0, set(), False)


@pytest.mark.slow
def test_a_killed_learner_ends_the_run_and_it_resumes(train, tmp_path, request):
    earlier, family, killed = set(psutil.Process().children(recursive=True)), [], []

    def kill(run):
        family.extend(set(psutil.Process().children(recursive=True)) - earlier)
        sockets = [c for process in (psutil.Process(), *family) for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        (follower,) = (process for process in family if process.net_connections())
        follower.kill()
        killed.append(time.monotonic())

    overrides = [*SAC.split(), "buffer=prioritized", "stop.env_steps=96"]
    with pytest.raises(UserError, match=r"Learner 1 has ended \(Killed"):
        train(*overrides, f"hydra.run.dir={tmp_path}/a", callbacks=[At({3: rltrain.Run.checkpoint, 4: kill})])
    assert time.monotonic() - killed[0] < 30
    assert survivors([process.pid for process in family]) == []
    request.getfixturevalue("forked")
    assert weights(rltrain.resume(tmp_path / "a").run_dir) == weights(train(*overrides).run_dir)


class Placed(Counter):
    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()


@pytest.mark.slow
def test_learners_on_two_ray_nodes(train, tmp_path, cluster, unlike):
    import ray

    killed = []

    def kill(run):
        nodes = {
            actor["Address"]["NodeID"]: actor["Pid"]
            for actor in ray.state.actors().values()
            if "_Host" in actor["ActorClassName"] and actor["State"] == "ALIVE"
        }
        assert len(nodes) == 1
        assert ray.get_runtime_context().get_node_id() not in nodes
        assert len(run.call_envs("node")) == 2
        processes = psutil.Process(), psutil.Process(*nodes.values())
        listening = [c.laddr.ip for each in processes for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        processes[1].kill()
        killed.append(time.monotonic())

    overrides = [*SMALL.split(), "runner=ray", f"runner.address={cluster['address']}", "stop.env_steps=96"]
    with pytest.raises(UserError, match="so the run ends too"):
        train(
            *overrides, f"hydra.run.dir={tmp_path}/a", env=Placed, callbacks=[At({2: rltrain.Run.checkpoint, 3: kill})]
        )
    assert time.monotonic() - killed[0] < 30
    assert rltrain.resume(tmp_path / "a", env=Placed).env_steps == 96
    assert not unlike


@pytest.mark.slow
def test_a_vector_env_is_copied_and_envs_spread_over_processes(train, forked, unlike):
    small = SMALL.replace("runner.num_envs=2", "").split()
    assert train(*small, "stop.env_steps=1", env=gym.make_vec("CartPole-v1", 3)).env_steps in range(40, 49)
    assert train(*small, "stop.env_steps=1", "runner.num_envs=4", "env.processes=2").env_steps == 32
    assert not unlike


@pytest.mark.slow
def test_runs_start_from_others(train, forked, unlike):
    board = f"{SMALL} env=pettingzoo env.id=classic/tictactoe-v3 stop.env_steps=64"
    board += " algorithm=dqn algorithm.learning_starts=8"
    first = train(*board.split()).run_dir
    assert train(*board.split(), f"init_from={first}").updates > 0
    loaded = [f"policies.player_1.load={first}", "policies.rest.agents=['*']", f"eval.opponent={first}"]
    assert train(*board.split(), *loaded, "eval.episodes=2").updates > 0
    assert not unlike


@pytest.mark.slow
def test_learners_on_a_ray_of_the_runs_own(train, own_ray, unlike):
    assert train(*SMALL.split(), "runner=ray", "algorithm=appo", "stop.env_steps=64").updates > 0
    assert not unlike
