import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from commands.support import command, result, rows
from rltrain.estimation import fitted_q
from rltrain.estimation.importance import importance_value
from rltrain.support import states

pytestmark = pytest.mark.usefixtures("scratch")

RULES = """
def right(obs): return 1
def left(obs): return 0
def hold(obs): return [(5000 - obs[0]) / 2]
def flood(obs): return [900]
"""


@pytest.fixture(autouse=True)
def rules(scratch, tmp_path, monkeypatch):
    (tmp_path / "rules.py").write_text(RULES)
    monkeypatch.setattr(fitted_q, "_ROUNDS", 2)


def save(steps):
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez("log.npz", **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


def estimate(capsys, *arguments):
    assert command("eval", *arguments, "dataset.path=log.npz", "--json") == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def log_corridor(episodes=400):
    """Three cells. Right pays 10 and ends at the last; left pays 1 and stays. Episodes are cut after four steps."""
    rng, steps = np.random.default_rng(0), []
    for _ in range(episodes):
        cell = 0
        for t in range(4):
            action = int(rng.random() < 0.6)
            ends = cell + action == 3
            steps.append(([cell * 1.0], action, 10.0 * ends if action else 1.0, [1.0 * cell + action], ends, t == 3))
            if (cell := cell + action) == 3:
                break
    save([(*step[:5], step[5] and not step[4]) for step in steps])
    return steps


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("rule", "value"), [("right", 10 * 0.81), ("left", 1 + 0.9 + 0.81 + 0.729)])
def test_a_corridor_has_the_values_of_arithmetic(capsys, warnings, rule, value):
    steps = log_corridor(1000)
    found = estimate(capsys, f"rules.py:{rule}", "eval.gamma=0.9")
    assert found["estimated_value"] == pytest.approx(value, rel=0.02) and not warnings
    assert found["estimated_value_low"] <= found["estimated_value"] <= found["estimated_value_high"]
    assert found["importance_value"] == pytest.approx(value)
    total = t = 0
    for _, _, reward, _, *ends in steps:
        total, t = total + 0.9**t * reward, 0 if any(ends) else t + 1
    assert found["logged_value"] == pytest.approx(total / 1000)


@pytest.mark.slow
def test_a_tank_in_raw_units_and_a_policy_far_from_its_log(capsys, warnings, monkeypatch):
    rng, steps = np.random.default_rng(0), []
    for _ in range(100):
        level = 4000.0
        for t in range(20):
            flow = np.clip((5000 - level) / 4 + rng.normal(0, 150), -1000, 1000)
            steps.append(([level], [flow], -1000 * (level - 5000) ** 2 / 1e3, [level := level + flow], False, t == 19))
    save(steps)
    options = ["eval.gamma=0.9", "dataset.action_bounds=[-1000,1000]"]
    with monkeypatch.context() as patch:
        patch.setattr(fitted_q, "_ROUNDS", 8)  # as in use: unlike a table's, these features must be learned
        found = estimate(capsys, "rules.py:hold", *options)
    assert found["estimated_value"] == pytest.approx(-1e6 / (1 - 0.9 / 4), rel=0.05) and not warnings
    assert found["logged_value"] < found["estimated_value_low"] and "importance_value" not in found
    assert estimate(capsys, "rules.py:flood", *options)["estimate_coverage"] < 0.2
    assert "too far from the data" in warnings[0]
    assert "dataset.action_bounds" in command("eval", "rules.py:flood", "dataset.path=log.npz")


@pytest.mark.slow
def test_a_policy_that_outlasts_the_logged_episodes_gets_the_warning(capsys, warnings):
    """Going right ends the episode, which the log does at once in half of them."""
    lengths = np.random.default_rng(0).geometric(0.5, 200)
    save([([0.0], int(t == n - 1), 1.0, [0.0], t == n - 1, False) for n in lengths for t in range(n)])
    assert estimate(capsys, "rules.py:right", "eval.gamma=0.9")["estimated_value"] == pytest.approx(1, abs=0.02)
    assert not warnings
    assert estimate(capsys, "rules.py:left", "eval.gamma=0.9")["estimate_coverage"] > 0.9
    assert "Log longer episodes" in warnings[0]


@settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.integers(1, 30), st.floats(0, 1))
def test_solved_backups_are_those_of_a_table(seed, horizon, gamma):
    rng = np.random.default_rng(seed)
    here, there, rewards = np.arange(200) % 5, rng.integers(5, size=200), rng.normal(size=200)
    values = np.zeros(5)
    for _ in range(horizon):
        values = np.bincount(here, rewards + gamma * values[there]) / 40
    table = torch.cat([torch.eye(5), torch.ones(5, 1)], 1)
    layers = fitted_q._backups(
        table[here], gamma * table[there], torch.tensor(rewards).float(), torch.ones(200), horizon
    )
    assert (table @ layers[-1]).numpy() == pytest.approx(values, abs=5e-3)


def test_importance_sampling_undoes_the_logs_preference():
    """Of two contexts that are equally likely, the log takes the wanted action in one three times as often."""
    contexts, turns = np.arange(800) % 2, np.arange(800) // 2 % 4
    logged = torch.tensor(np.where(contexts, turns < 3, turns < 1)).long()
    features, wanted = torch.tensor(contexts).float()[:, None], torch.ones(800).long()
    torch.manual_seed(0)
    value = importance_value(features, logged, wanted, 10.0 * contexts, np.ones(800, int), 0.9)
    assert value == pytest.approx(5, abs=0.3)
    assert importance_value(features, logged, wanted, 10.0 * contexts, np.full(8, 100), 0.99) is None


@pytest.mark.slow
def test_without_an_env_the_estimate_chooses_the_best_policy_and_the_winner(capsys):
    log_corridor()
    run = ["algorithm=bc", "dataset.path=log.npz", "compile=false", "model.hidden=[16]", "logger=[jsonl]"]
    run += [
        "stop.updates=200",
        "eval.every_steps=100",
        "hydra.sweep.dir=sweep",
    ]
    assert command("-m", *run, "algorithm.lr=0,1e-2") == 0
    header, first, *_ = capsys.readouterr().out.split("rank")[-1].splitlines()
    values = [result(f"sweep/{job}")["estimated_value"] for job in range(2)]
    assert "estimated_value" in header and int(first.split()[1]) == np.argmax(values)
    best = states.load(Path("sweep/1/best.zip"), version=2)["estimated_value"]
    assert best == max(row["estimated_value"] for row in rows("sweep/1") if "estimated_value" in row) > 8
    assert estimate(capsys, "sweep/1")["estimated_value"] == values[1]
