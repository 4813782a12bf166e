import numpy as np
import pytest
import torch

import rltrain
from built_ins.runners.support import ENVS, SMALL, Watcher, train


@pytest.mark.slow
def test_learns_cartpole(runner, tmp_path):
    result = train(tmp_path, *runner, "stop.env_steps=16_000", "eval.episodes=5")
    assert result.eval_return_mean > 150
    assert result.metrics["policy_lag"] == 0


@pytest.mark.slow
def test_a_resumed_run_equals_a_whole_one(runner, tmp_path):
    """With a memory model, soft horizons, statistics, an uneven split, and an env that uses the global generators."""
    overrides = [
        *(*runner, *SMALL, f"env.id={ENVS}:Noisy", "env.kwargs.length=12", "runner.num_envs=3", "stop.env_steps=90"),
        *("model=lstm", "model.max_seq_len=5", "connector=[normalize_obs]", "runner.horizon=4"),
        "runner.soft_horizon=true",
    ]
    whole, rest = Watcher(), Watcher()
    train(tmp_path / "whole", *overrides, callbacks=[whole])
    train(tmp_path / "parts", *overrides, callbacks=[Watcher({3: lambda run: run.stop()})])
    assert rltrain.resume(tmp_path / "parts", ["stop.env_steps=90"], callbacks=[rest]).env_steps == 90

    expected, resumed = (list(w.run.learners["default"].module.parameters()) for w in (whole, rest))
    assert all(map(torch.equal, expected, resumed, strict=True))
    assert len(rest.fragments) == 3
    assert {(episode.env, episode.length) for episode in whole.episodes} == {(0, 4), (1, 4), (2, 4)}
    observations = whole.fragments[0].columns["obs"]
    assert len(set(observations[observations[:, 0] == 0, 1])) == 3  # no two workers share a random stream
    assert max(fragment.columns["obs"][:, 0].max() for fragment in whole.fragments) == 12  # a horizon resets nothing


@pytest.mark.slow
def test_self_play(runner, tmp_path):
    watcher = Watcher()
    overrides = ["env=pettingzoo", f"env.id={ENVS}:Duel", "self_play.pool=2", "stop.env_steps=120"]
    assert train(tmp_path, *runner, *SMALL, *overrides, callbacks=[watcher]).env_steps == 120
    assert {(e.agent, e.episode_return, e.length) for e in watcher.episodes} == {("left", 3, 3), ("right", 6, 3)}
    assert len(watcher.episodes) == 2 * 120 // 3
    # The seatings run on across workers: env 2, the second worker's first, has the third.
    past = {(e.env, e.agent) for e in watcher.episodes if e.policy == "default_past"}
    assert past == {(1, "right"), (2, "left")}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.one_in(2)
def test_workers_act_with_the_weights_and_statistics_of_a_known_iteration(overlap, tmp_path):
    log_probs = []

    def note_policy(run):
        module = run.learners["default"].module
        obs = module.batches.observations({"obs": torch.zeros(1, 2)})
        with torch.no_grad():
            log_probs.append(module.algorithm.actor(module.algorithm.encoder(obs)).log_softmax(-1)[0].numpy())
        assert len(run.call_envs("pid")) == 4  # with overlap, this comes while a fragment is under way

    watcher = Watcher(dict.fromkeys(range(6), note_policy))
    overrides = [f"env.id={ENVS}:Counter", f"runner.overlap={overlap}", "connector=[normalize_obs]"]
    overrides += ["algorithm.lr=0.05", "stop.env_steps=120", "metrics.every_steps=1"]
    result = train(tmp_path, "runner=subprocess", *SMALL, *overrides, callbacks=[watcher])

    assert (result.env_steps, result.metrics["policy_lag"]) == (120, overlap)
    assert np.abs(np.diff(log_probs, axis=0)).min() > 1e-4
    for iteration, fragment in enumerate(watcher.fragments):
        actions, logp = (fragment.columns[name][fragment.starts] for name in ("actions", "logp"))
        np.testing.assert_allclose(logp, log_probs[max(0, iteration - overlap)][actions], atol=1e-6)


def test_statistics_count_every_step_once(runner, tmp_path):
    def moments(run):
        return run.learners["default"].module.pipeline.connectors[0].moments

    def begin(run):
        moments(run).count.fill_(100)
        for _ in range(6):
            run.call_envs("level_up")

    def restart_counts(run):
        assert moments(run).count == 120
        moments(run).count.fill_(100)
        moments(run).mean.zero_()

    # The second iteration's twenty observations all have level 6. Saving at the end syncs with no new data.
    watcher = Watcher({0: begin, 1: restart_counts})
    overrides = [f"env.id={ENVS}:Counter", "connector=[normalize_obs]", "stop.env_steps=40"]
    train(tmp_path, *runner, *SMALL, *overrides, callbacks=[watcher])
    assert (moments(watcher.run).count, moments(watcher.run).mean[1]) == (120, pytest.approx(1.0, abs=1e-12))


@pytest.mark.parametrize(("workers", "envs"), [("null", 1), (2, 2)])
@pytest.mark.one_in(2)
def test_an_algorithm_with_one_env(workers, envs, tmp_path):
    pids = []
    watcher = Watcher({0: lambda run: pids.extend(run.call_envs("pid"))})
    overrides = ["algorithm=dqn", f"env.id={ENVS}:Counter", "algorithm.learning_starts=32", "stop.env_steps=64"]
    result = train(tmp_path, "runner=subprocess", f"runner.workers={workers}", *overrides, callbacks=[watcher])
    assert (len(pids), len(set(pids)), result.env_steps, result.updates) == (envs, envs, 64, (64 - 32) / 4)
