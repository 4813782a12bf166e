import numpy as np
import pytest
import torch

import rltrain
from probes import config_of
from rltrain import UserError
from rltrain.policy.noise import Noise

QUARTERS = ["runner.num_envs=1", "runner.fragment_length=25", "metrics.every_steps=1", "stop.env_steps=100"]
PRIORITIZED = ["buffer=prioritized", "algorithm.learning_starts=20", "algorithm.replay_ratio=0.1", *QUARTERS]


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("{floor:2e-3}", [8, 6, 4, 2]),
        ("{shape:cosine,floor:2e-3}", [8.828, 6, 3.172, 2]),
        ("{shape:constant,warmup:0.5}", [5, 10, 10, 10]),
        ("{shape:linear,warmup:50}", [3.75, 5, 2.5, 0]),
        ("[[0,0],[0.5,4e-3],[0.75,1e-3]]", [2, 4, 1, 1]),
        ("[[50,4e-3],[100,2e-3]]", [4, 4, 3, 2]),
    ],
)
def test_floors_warm_ups_and_breakpoints(train, rows, schedule, rates):
    result = train(*QUARTERS, "algorithm.lr=1e-2", f"algorithm.lr_schedule={schedule}")
    assert [1000 * row["lr"] for row in rows(result.run_dir)] == pytest.approx(rates, abs=1e-3)
    assert rltrain.resume(result.run_dir, ["stop.env_steps=125"]).env_steps == 125


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("linaer", "Did you mean 'linear'"),
        ("{flor:1}", "Did you mean 'floor'"),
        ("{floor:-1}", "from 0 up"),
        ("[[1,1],[0,1]]", "rising times"),
        ("[1,2]", "pairs"),
        ("[[0.5,1],[900,1]]", "mixes"),
        ("3", "no schedule"),
    ],
)
def test_a_bad_schedule_is_refused_by_its_key(schedule, message):
    with pytest.raises(UserError, match=f"algorithm.lr_schedule.*{message}"):
        config_of(f"algorithm.lr_schedule={schedule}")


def test_beta_rises_to_one(train, rows):
    assert [row["beta"] for row in rows(train("algorithm=dqn", *PRIORITIZED).run_dir)] == pytest.approx(
        [0.55, 0.7, 0.85, 1]
    )


@pytest.mark.parametrize(("algorithm", "name"), [("dqn", "beta"), ("iql", "buffer_beta")])
@pytest.mark.one_in(2)
def test_a_callback_sets_beta_and_that_outlasts_a_resume(train, algorithm, name):
    class Even(rltrain.Callback):
        def on_iteration_end(self, run):
            if run.iterations == 2:
                run.set(name, 0)
            self.weights = run.learners["default"].buffer.sample()["weights"]

    even = Even()
    run_dir = train(
        f"algorithm={algorithm}", "runner=local", "env.id=CartPole-v1", *PRIORITIZED, callbacks=[even]
    ).run_dir
    assert rltrain.resume(run_dir, ["stop.env_steps=150"], callbacks=[even]).metrics[name] == 0
    assert even.weights.min() == 1


def test_held_noise_is_uniform_and_lasts_n_steps_with_chance_one_in_n():
    values = np.zeros((200, 1), np.float32)
    noise = Noise(values, np.random.default_rng(0), torch.tensor(8.0))
    series = np.stack([noise.draw() or values[:, 0].copy() for _ in range(500)], axis=1)
    lengths = np.concatenate([np.diff(np.flatnonzero(np.diff(row))) for row in series])
    assert [(lengths >= n).mean() for n in (1, 2, 4, 8, 9)] == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8, 0], abs=0.01)
    assert np.histogram(series, 4, (0, 1))[0] / series.size == pytest.approx([0.25] * 4, abs=0.015)
    noise.renew(np.ones(200, bool))
    noise.draw()
    assert (values[:, 0] != series[:, -1]).all()
