"""What a release stored opens whole, and goes on as it would have under that release."""

import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import rltrain
from commands.support import command
from rltrain.config import typed
from rltrain.persistence.saved_run import SavedRun
from rltrain.trees import flattened
from stored.make import LONGER, OFFLINE, RUNS, actions, outcome

# Other processors round differently.
CLOSE = {"rel": 2e-3, "abs": 1e-4}


def assert_acts_as(run, expected):
    assert actions(run) == {agent: pytest.approx(values, **CLOSE) for agent, values in expected.items()}


def assert_ends_as(run, expected):
    found = outcome(run)
    assert len(found["rows"]) == len(expected["rows"])
    for row, wanted in zip(found["rows"], expected["rows"], strict=True):
        assert {name: row.get(name) for name in wanted} == pytest.approx(wanted, **CLOSE)
    assert found["weights"] == pytest.approx(expected["weights"], **CLOSE)


@pytest.mark.parametrize("name", RUNS)
def test_a_policy_acts_as_it_did(stored, name):
    assert_acts_as(name, stored[name]["actions"])
    assert_acts_as(next(Path(name).glob("checkpoints/*.zip")), stored[name]["actions"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_as_it_would_have(stored, name):
    rltrain.resume(name, ["dataset.path=recording"] * RUNS[name].startswith(OFFLINE))
    assert_ends_as(name, stored[name]["resumed"])


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "cql", "iql", "bc"])
def test_a_seed_and_the_same_settings_give_the_same_weights(stored, name):
    for path in (*Path(name).glob("checkpoints/*.zip"), Path(name, "policy.zip"), Path(name, "metrics.jsonl")):
        path.unlink()  # as if it had been killed before its first step
    rltrain.resume(name, ["dataset.path=recording"] * RUNS[name].startswith(OFFLINE))
    assert_ends_as(name, stored[name]["resumed"])


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "lstm", "multi_agent", "iql"])
@pytest.mark.one_in(6)
def test_a_policy_exports(stored, name):
    assert command("export", name) == 0
    policy = rltrain.load_policy(name)
    for agent, player in policy.policy_of.items():
        session = onnxruntime.InferenceSession(f"{name}/policy{f'-{player}' if agent else ''}.onnx")
        kinds = {"tensor(bool)": bool, "tensor(int64)": np.int64, "tensor(float)": np.float32}
        inputs = {entry.name: np.zeros([1, *entry.shape[1:]], kinds[entry.type]) for entry in session.get_inputs()}
        inputs["obs"][0] = np.sin(np.arange(inputs["obs"].size) ** 2)
        first_action = session.run(["action"], inputs)[0].ravel()
        assert first_action == pytest.approx(stored[name]["actions"][str(agent)][: len(first_action)], **CLOSE)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_new_run_starts_from_a_stored_policy(stored, train, name):
    same = [item for item in RUNS[name].split() if item.startswith(("algorithm=", "env.id", "connector"))]
    still = ["algorithm.lr=0", "runner.num_envs=1"] if name == "ppo" else []
    result = train(*same, *still, f"init_from={name}", "runner.fragment_length=1", "stop.env_steps=1")
    assert actions(result.run_dir)["None"] == pytest.approx(stored[name]["actions"]["None"], abs=0.01)


def test_a_migrated_run_resumes_again(stored):
    """Its next checkpoint cannot share rows with the old one, since their layout has changed."""

    class Stop(rltrain.Callback):
        dispensable = True

        def on_iteration_end(self, run):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        rltrain.resume("dqn_scaled_rewards", callbacks=[Stop()])
    rltrain.resume("dqn_scaled_rewards")
    assert_ends_as("dqn_scaled_rewards", stored["dqn_scaled_rewards"]["resumed"])


def test_a_sweep_resumes(stored):
    for job, expected in enumerate(stored["sweep"]):
        assert_acts_as(f"sweep/{job}", expected["actions"])
    assert command("resume", "sweep", LONGER) == 0
    for job, expected in enumerate(stored["sweep"]):
        assert_ends_as(f"sweep/{job}", expected["resumed"])


@pytest.mark.slow
def test_a_job_that_had_not_started_gets_the_defaults_of_its_sweep(stored):
    shutil.rmtree("sweep/1")
    Path("sweep/.jobs/1.json").unlink()
    assert command("resume", "sweep") == 0
    assert_acts_as("sweep/1", stored["sweep"][1]["actions"])


@pytest.mark.parametrize("name", RUNS)
def test_no_setting_of_a_stored_run_is_left_to_todays_default(stored, name):
    """This fails for a new setting until the migrations say what it was in older runs."""
    run = SavedRun(name)
    known = flattened(run.values).keys() | run.values.get("usual", {}).keys()
    assert flattened(typed.to_dict(run.config)).keys() - known == set()


def test_a_newer_config_is_refused(stored):
    with open("ppo/config.yaml", "a") as file:
        file.write("format_version: 99\n")
    with pytest.raises(rltrain.UserError, match=r"version 99.*Upgrade"):
        rltrain.resume("ppo")


def test_a_recording_reads(stored):
    assert rltrain.read_dataset("recording").returns().tolist() == pytest.approx(stored["recording"])


@pytest.mark.slow
def test_old_and_new_runs_share_a_report(stored, train):
    new = train("stop.env_steps=1000", "eval.episodes=1").run_dir
    assert command("report", "sweep", new, "--output=page.html") == 0
    assert "3 runs" in Path("page.html").read_text()
