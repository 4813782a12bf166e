import collections
import time

import numpy as np
import pytest
import torch

import rltrain
from built_ins.runners.support import ENVS, SMALL, Watcher, survivors, train
from rltrain.protocols import Sample
from rltrain_plugins.runners.worker_backlog import Backlog, Fragment

APPO = ["algorithm=appo", *SMALL, "metrics.every_steps=1", "stop.env_steps=1e6"]


def until(condition):
    """The wait is counted in polls, which a suspended test does not use up."""
    assert any(condition() or time.sleep(0.01) for _ in range(6000))


@pytest.mark.parametrize("seed", range(20))
def test_the_backlog_accounts_for_every_step_and_keeps_its_bounds(seed):
    rng = np.random.default_rng(seed)
    workers, max_lag = int(rng.integers(1, 6)), int(rng.integers(5))
    backlog, version, asked, sent, used = Backlog(workers, max_lag), 0, [0] * workers, 0, []
    for number, worker in enumerate(rng.choice(workers, 300, p=rng.dirichlet(np.ones(workers)))):
        backlog.add(Fragment(Sample({}, {}, steps := int(rng.integers(1, 9)), pace=number), worker, asked[worker]))
        asked[worker], sent = version, sent + steps
        if rng.random() < 0.3 and (taken := backlog.take(version)):
            assert len(taken) == workers
            used += [
                (fragment.sample.pace, fragment.sample.env_steps, version - fragment.version) for fragment in taken
            ]
            version += 1
    numbers, steps, lags = np.array(used).T
    assert (np.diff(numbers) > 0).all()
    assert lags.max() == backlog.totals["policy_lag_max"] <= max_lag
    assert backlog.take(version + max_lag + 1) == []  # all that is left is stale by then
    assert steps.sum() + backlog.totals["stale_steps"] + backlog.totals["surplus_steps"] == sent


def test_a_surplus_costs_the_fast_worker_its_oldest_fragments():
    backlog = Backlog(workers=2, max_lag=9)
    for number, worker in enumerate([1, 0, 0, 0, 0, 0, 0]):
        backlog.add(Fragment(Sample({}, {}, 1), worker, number))
    assert [[fragment.version for fragment in backlog.take(9)] for _ in range(3)] == [[0, 4], [5, 6], []]
    assert backlog.totals == {"stale_steps": 0, "surplus_steps": 3, "policy_lag_max": 9}


@pytest.mark.slow
def test_nobody_waits_for_a_slow_worker_or_for_the_learner(runner, tmp_path, warnings):
    """Worker 1 is held twice: for 4 iterations, which the bound allows, and then for 10, which it does not."""
    log_probs, rows = [], []

    def let_one_episode_pass(number):
        (tmp_path / str(number)).touch()
        until((tmp_path / f"at {number + 1}").exists)

    class Script(Watcher):
        def on_iteration_end(self, run):
            module = run.learners["default"].module
            with torch.no_grad():
                obs = module.batches.observations({"obs": torch.zeros(1, 2)})
                log_probs.append(module.algorithm.action_distribution(obs).log_probs[0].numpy())
            rows.append(dict(run.metrics))
            if run.iterations == 2:
                self.pids = run.call_envs("pid")
                run.call_envs("hold", self.pids[1], str(tmp_path))
                until((tmp_path / "at 1").exists)
            elif run.iterations == 3:  # the learner stands still, and worker 0 goes on
                until(lambda: run._runner._pool.backlog.totals["surplus_steps"] >= rows[-1]["surplus_steps"] + 100)
            elif run.iterations in (5, 15):
                let_one_episode_pass(1 + run.iterations // 10)
            elif run.iterations == 19:
                (tmp_path / "all").touch()
                run.stop()

    overrides = [f"env.id={ENVS}:Gated", "runner.num_envs=2", "runner.max_lag=7", "algorithm.lr=0.02"]
    result = train(tmp_path / "run", *APPO, *runner, *overrides, callbacks=[script := Script()])

    # Which weights acted shows in the log-probabilities, whatever the runner says.
    lags, of_worker_1 = [], []
    for iteration, part in enumerate(script.fragments):
        actions, logp = (part.columns[name][part.starts] for name in ("actions", "logp"))
        distances = np.abs(np.array(log_probs)[: iteration + 1, actions] - logp)
        assert distances.min(axis=0).max() < 1e-6
        lags.append(iteration - distances.argmin(axis=0))
        of_worker_1 += [(iteration, lag) for lag in lags[-1][part.ids >> 40 == 1] if iteration > 4]
    assert [row["policy_lag"] for row in rows[2:]] == [lag.mean() for lag in lags[:-1]]
    ((iteration, lag),) = of_worker_1
    assert iteration - lag == 1 and lag >= 4
    assert result.metrics["policy_lag_max"] == np.max(lags) <= 7
    assert (result.env_steps, len(script.episodes), result.metrics["stale_steps"]) == (190, 38, 5)
    assert rows[2]["surplus_steps"] == 0 and result.metrics["surplus_steps"] >= 100
    assert sum("raise runner.max_lag" in warning for warning in warnings) == 1
    assert not survivors(script.pids)


@pytest.mark.slow
def test_a_run_outlives_a_worker_and_resumes_after_an_error(runner, tmp_path):
    pids = set()

    class Script(Watcher):
        def on_iteration_end(self, run):
            if run.iterations == 1:
                pids.update(run.call_envs("pid"))
                run.call_envs("level_up")
                run.call_envs("break_down", "exit", str(tmp_path / "exit"))
            elif len(pids) == 1 and (self.fragments and self.fragments[-1].ids.min() >> 40):
                pids.update(run.call_envs("pid"))
                run.call_envs("break_down", "raise", str(tmp_path / "raise"))

    overrides = [f"env.id={ENVS}:Counter", "runner.workers=1", "runner.surplus=pause", "model=gru"]
    with pytest.raises(ValueError, match=r"^boom\nIn worker \d:"):
        train(tmp_path / "run", *APPO, *runner, *overrides, "model.max_seq_len=5", callbacks=[script := Script()])
    assert len(pids) == 2 and not survivors(pids)
    assert set(script.fragments[-1].columns["obs"][script.fragments[-1].last_rows, 1]) == {1}  # it kept its level

    steps = script.run.env_steps + 60
    result = rltrain.resume(tmp_path / "run", [f"stop.env_steps={steps}"], callbacks=[later := Script()])
    assert (result.env_steps, len(later.fragments), result.metrics["worker_restarts"]) == (steps, 3, 1)
    assert (result.metrics["surplus_steps"], result.metrics["stale_steps"]) == (0, 0)
    assert result.metrics["policy_lag_max"] <= 1


@pytest.mark.slow
def test_self_play_under_asynchronous_workers(runner, tmp_path):
    overrides = ["env=pettingzoo", f"env.id={ENVS}:Duel", "self_play.pool=2", "stop.env_steps=400"]
    watcher = Watcher()
    assert train(tmp_path, *APPO, *runner, *overrides, callbacks=[watcher]).env_steps == 400
    played = collections.Counter((e.agent, e.episode_return, e.length) for e in watcher.episodes)
    assert set(played) == {("left", 3, 3), ("right", 6, 3)} and len(set(played.values())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "impala"])
def test_appo_learns_cartpole(loss, runner, tmp_path):
    overrides = ["algorithm=appo", f"algorithm.loss={loss}", "stop.env_steps=200_000", "stop.episode_return=200"]
    assert train(tmp_path, *overrides, *runner).stop_reason == "episode_return"


@pytest.mark.slow
def test_replay_joins_no_steps_across_a_dropped_fragment(tmp_path):
    def stand_still(run):
        before = run._runner._pool.backlog.totals["surplus_steps"]
        until(lambda: run._runner._pool.backlog.totals["surplus_steps"] > before)

    batches = []
    draw = {10: lambda run: batches.append(run.learners["default"].buffer.sample())}
    watcher = Watcher(dict.fromkeys(range(2, 9), stand_still) | draw)
    overrides = ["algorithm=dqn", "runner=subprocess", "runner.asynchronous=true", "runner.fragment_length=5"]
    overrides += [f"env.id={ENVS}:Counter", "env.kwargs.length=1000000", "buffer.n_step=3", "stop.env_steps=50"]
    train(tmp_path, *overrides, "normalize=false", "algorithm.learning_starts=0", callbacks=[watcher])
    assert watcher.fragments[-1].t_started[0] > 45
    (batch,) = batches
    assert set((batch["next_obs"] - batch["obs"])[:, 0].tolist()) == {1, 2, 3}


@pytest.mark.slow
def test_several_learners_each_with_a_worker_that_does_not_wait(tmp_path, warnings):
    """A learner whose weights differed from the other's would be warned of."""
    pids = set()
    watcher = Watcher({2: lambda run: pids.update(run.call_envs("pid"))})
    overrides = [f"env.id={ENVS}:Counter", "env.kwargs.length=7", "model=gru", "model.max_seq_len=5", "learners=2"]
    result = train(tmp_path, *APPO, *overrides, "runner.workers=2", "stop.env_steps=200", callbacks=[watcher])
    assert (result.env_steps, len(pids)) == (200, 2) and not survivors(pids)
    assert 0 < result.metrics["policy_lag_max"] <= 2
    assert rltrain.resume(tmp_path, ["learners=1", "stop.env_steps=260"], callbacks=[Watcher()]).env_steps == 260
    assert [warning for warning in warnings if "differ" in warning] == []
