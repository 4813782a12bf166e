import json
import socket
import sys
import time
from pathlib import Path

import pytest

import rltrain
from commands.support import TINY_PPO, command, result, rows, train
from rltrain_plugins.loggers.remote import RemoteConfig, RemoteLogger

pytestmark = pytest.mark.usefixtures("scratch")

RUN = Path("sweep/0")


def sweep_and_resume(*overrides):
    """The steps and returns that a logger should then hold, and the name of the sweep."""
    assert command("-m", *TINY_PPO, "seed=3", "stop.env_steps=64", "hydra.sweep.dir=sweep", *overrides) == 0
    rltrain.resume(RUN, ["stop.env_steps=128"])
    points = [(row["env_steps"], pytest.approx(row["entropy"])) for row in rows(RUN)]
    assert len(points) >= 4
    return points, json.loads((RUN / "run.json").read_text())


def once_each(points):
    """A resumed run writes the row of its final evaluation again."""
    return list(dict(points).items())


def test_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    points, _ = sweep_and_resume("logger=[jsonl,tensorboard]")
    saved = events.EventAccumulator(str(RUN / "tensorboard")).Reload()
    assert once_each((event.step, event.value) for event in saved.Scalars("entropy")) == points
    assert b"seed: 3" in saved.Tensors("config/text_summary")[0].tensor_proto.string_val[0]


def test_mlflow():
    mlflow = pytest.importorskip("mlflow")
    points, origin = sweep_and_resume("logger=[jsonl,mlflow]", "hydra.job.chdir=true", "logger.mlflow.tags.who=me")
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("rltrain").experiment_id])
    history = sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "entropy"))
    assert once_each(history) == points
    assert (run.data.params["seed"], run.data.params["algorithm.name"], run.info.status) == ("3", "ppo", "FINISHED")
    assert {"sweep": origin["sweep"], "resumed.stop.env_steps": "128", "who": "me"}.items() <= run.data.tags.items()


def wandb_records(path):
    """A short .wandb file: a header of 7 bytes, then records with one of 7 bytes each, cut at every 32 KiB."""
    record_class = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record_class.FromString(pending)
            pending = b""


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """With settings of its own, and a server address on this machine where nothing listens."""
    wandb = pytest.importorskip("wandb")
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        yield wandb
        wandb.teardown()


@pytest.mark.slow
def test_wandb(wandb):
    points, origin = sweep_and_resume("logger=[jsonl,wandb]", "logger.wandb.mode=offline")
    records = [record for path in sorted(RUN.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) >= 2 and {(run.run_id, run.run_group) for run in runs} == {(origin["id"], origin["sweep"])}
    assert {item.key: item.value_json for item in runs[0].config.update}["seed"] == "3"
    assert {record.metric.step_metric for record in records if record.metric.glob_name == "*"} == {"env_steps"}
    history = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert once_each((row["env_steps"], row["entropy"]) for row in history if row) == points


@pytest.mark.parametrize(("key", "reason"), [("", "not logged in"), ("0" * 40, "127.0.0.1")], ids=["no key", "outage"])
def test_wandb_turns_to_offline_files(wandb, warnings, monkeypatch, key, reason):
    monkeypatch.setenv("WANDB_SILENT", "true")  # which spares the wait for the user's name
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    train("run", "logger=[jsonl,wandb]", "logger.wandb.timeout=7")
    (notice,) = warnings
    assert "writes offline" in notice and reason in notice
    (path,) = Path("run").glob("wandb/offline-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(path)) == len(rows("run"))


def test_a_server_that_never_answers_does_not_stall_training(warnings, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # so that the client ends when the port closes
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"logger.mlflow.uri='http://127.0.0.1:{server.getsockname()[1]}'"
        start = time.monotonic()
        train("run", "logger=[mlflow]", uri, "logger.mlflow.timeout=0.5")
        assert time.monotonic() - start < 20  # the client would wait for minutes
    assert result("run")["env_steps"] >= 64 and "no answer" in warnings[0]


@pytest.mark.parametrize("recovers", [True, False])
def test_rows_outlast_an_outage(recovers, warnings, monkeypatch):
    received, failures = [], []

    class Flaky(RemoteLogger):
        def connect(self):
            pass

        def send(self, rows):
            if not (recovers and failures):
                failures.append(1)
                raise ConnectionError("down")
            received.extend(step for step, _ in rows)

        def finish(self, *, completed):
            received.append(completed)

    monkeypatch.setattr("rltrain_plugins.loggers.console.ConsoleLogger", lambda _, run: Flaky(RemoteConfig(), run))

    class Wait(rltrain.Callback):
        def on_iteration_end(self, run):
            while run.iterations == 3 and not failures:
                time.sleep(0.02)

    train("run", "stop.env_steps=160", "logger=[jsonl,console]", callbacks=[Wait()])
    assert "ConnectionError: down" in warnings[0]
    if recovers:
        assert received == [*(row["env_steps"] for row in rows("run")), True]
    else:
        assert f"lacks {len(rows('run'))} of" in warnings[1]


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_extra_is_named_before_training(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    assert f'pip install ".[{name}]"' in command(*TINY_PPO, f"logger=[{name}]", "hydra.run.dir=run")
    assert not Path("run/policy.zip").exists()


def test_a_mistake_that_no_waiting_mends_stops_the_run_at_its_start(wandb):
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    client.delete_experiment(client.create_experiment("old"))
    for overrides, message in (
        (["logger=[mlflow]", "logger.mlflow.experiment=old"], "'old' has been deleted"),
        (["logger=[mlflow]", "logger.mlflow.uri=nothing://here"], "no store for 'nothing'"),
        (["logger=[wandb]", "logger.wandb.project=team/maze"], "logger.wandb.entity"),
    ):
        assert message in command(*TINY_PPO, *overrides, "stop.env_steps=32", "hydra.run.dir=run")
        assert not Path("run/config.yaml").exists()
