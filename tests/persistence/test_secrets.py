"""No secret reaches a file, and a resume reads each again."""

import os
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import rltrain
from commands.support import TINY_PPO, command, result, train
from rltrain.config import compose

pytestmark = pytest.mark.usefixtures("scratch")

ENVS = Path(__file__).with_name("envs.py")
SECRETS = [
    "env.kwargs.token=${oc.env:TOKEN}",
    "env.kwargs.url='postgres://me:MARKED-typed@db/plant?api_key=MARKED-query'",
    "env.kwargs.options={password:MARKED-named,again:'Bearer ${env.kwargs.token}',pins:['${oc.decode:${oc.env:PIN}}']}",
]


@pytest.fixture(autouse=True)
def environment():
    marked = {name: f"MARKED-{name}-DEKRAM" for name in ("SERVICE_KEY", "LATE_KEY", "TOKEN")}
    with mock.patch.dict(os.environ, marked | {"PIN": "918273645"}):
        yield


def leaks(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert not any(
        m.compress_type for path in files if zipfile.is_zipfile(path) for m in zipfile.ZipFile(path).filelist
    )
    marks = (b"MARKED", b"DEKRAM", b"918273645", (918273645).to_bytes(4, "big"), b"\xa4X1Y2")
    return [str(path) for path in files if any(mark in path.read_bytes() for mark in marks)]


def test_no_byte_of_a_sweep_its_loggers_or_its_report_holds_one(monkeypatch, tmp_path):
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    Path("creds.py").write_text("KEY = 'MARKED-unrelated'")
    Path("login.py").write_text("API_KEY = 'MARKED-related'")
    Path("plant.py").write_text(
        "import login\nfrom persistence.envs import Client\nif __name__ == '__main__':\n    import creds"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("creds")
    loggers = ["logger=[jsonl,tensorboard,wandb,mlflow]", "logger.wandb.mode=offline"]
    loggers += ["logger.mlflow.uri=sqlite:///out/mlflow.db", "logger.mlflow.tags.who=https://me:MARKED-tag@host"]
    Path("out").mkdir()
    launch = ["-m", *TINY_PPO, "env.id=plant.py:Client", *SECRETS, *loggers, "stop.env_steps=64"]
    try:
        assert command(*launch, "hydra.sweep.dir=out/sweep") == 0
    finally:
        pytest.importorskip("wandb").teardown()
    for arguments in (("report", "out/sweep"), ("export", "out/sweep/0"), ("record", "out/sweep/0", "--episodes=1")):
        assert command(*arguments) == 0
    assert {"tensorboard", "wandb", "sources"} <= {path.name for path in Path("out/sweep/0").iterdir()}
    assert leaks("out") == []


def test_references_are_read_again_and_a_missing_one_is_named(monkeypatch):
    train("run", f"env.id={ENVS}:Client", *SECRETS, "seed=${oc.env:PIN}", "model.activation=${oc.env:KIND,relu}")
    config = OmegaConf.to_container(OmegaConf.load("run/config.yaml"))
    assert (config["seed"], config["model"]["activation"]) == (918273645, "relu")  # these are the experiment
    assert config["env"]["kwargs"]["token"] == "${oc.env:TOKEN}"
    for name in ("SERVICE_KEY", "LATE_KEY", "TOKEN"):
        monkeypatch.setenv(name, f"the next {name}")
    rltrain.resume("run", ["stop.env_steps=128"])

    monkeypatch.delenv("RLTRAIN_ENV_KWARGS_URL")
    assert "RLTRAIN_ENV_KWARGS_URL is not set" in command("resume", "run", "stop.env_steps=160")
    assert "is not set" in command("eval", "run")
    assert rltrain.load_policy("run").act([0, 0]) in (0, 1)
    assert command("resume", "run", "stop.env_steps=160", "env.kwargs.url=ftp://me:MARKED-new@db") == 0
    assert result("run")["env_steps"] == 160
    assert "MARKED" not in Path("run/config.yaml").read_text()


def test_an_error_that_quotes_a_secret_is_stored_without_it():
    Path("loud.py").write_text("def make(token):\n    raise PermissionError(f'{token} is refused')")
    assert command("-m", *TINY_PPO, "env.id=loud.py:make", SECRETS[0], "hydra.sweep.dir=sweep") != 0
    assert "TOKEN} is refused" in Path("sweep/.jobs/0.json").read_text()
    assert leaks("sweep") == []


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text("abc019%@:$*+-_.=,(]", min_size=1).map(lambda text: f"q{text}q"), st.booleans())
def test_a_concealed_override_means_what_it_did(password, quoted):
    url = f"db://me:{password}@host:5/x?a=1"
    written = f"'{url}'" if quoted else "".join("\\" * (c in "=,(]") + c for c in url)
    line = compose.without_secrets(f"env.kwargs.url={written}")
    assert "q" not in line
    assert OmegaConf.create({"url": compose.parse(line).value()}).url == url
