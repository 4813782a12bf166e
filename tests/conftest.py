import collections
import contextlib
import gc
import itertools
import json
import logging
import math
import os
import random
import sys

import pytest
import torch

import rltrain
import stand_in_gpu
import warm_python
from rltrain.accelerate import cpu_library, cpu_service, programs
from rltrain.estimation import fitted_q

torch.set_num_threads(1)
gc.set_threshold(50_000)  # as the command does
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# Before any client is imported.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ["RLTRAIN_JOBS_IN_PROCESS"] = "1"  # a sweep's jobs then see the tests' patches, and start no process
fitted_q._ROUNDS = 1  # every offline run makes an estimate, and few tests read it
cpu_service._IDLE_SECONDS = 3600  # each new compiling process would import Inductor again


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    thinned = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("one_in")) and not item.get_closest_marker("slow"):
            thinned[item.path, item.originalname, *mark.args].append(item)
    for (_, name, among), cases in thinned.items():
        random.Random(name).shuffle(cases)
        for item in cases[math.ceil(len(cases) / among) :]:
            item.add_marker("slow")
    gc.freeze()  # no collection need scan the imports again


@pytest.fixture(scope="session", autouse=sys.platform == "linux")
def warm_processes():
    warm_python.install()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in():
    with stand_in_gpu.installed() as machine:
        yield machine


@pytest.fixture
def gpu(request):
    """A real one where there is one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("stand_in")


@pytest.fixture
def interpreted(monkeypatch):
    """Compiled runs on the CPU take their records and guards as usual, and need no compiler."""
    monkeypatch.setattr(cpu_library, "load", programs.interpret)
    monkeypatch.setattr(cpu_library, "prepare", lambda program, arguments, _: programs.interpret(program, arguments))


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """A block in which somebody else is at work, with a signing key of their own."""

    @contextlib.contextmanager
    def block():
        with monkeypatch.context() as patch:
            patch.setattr("platformdirs.user_data_dir", lambda _: str(tmp_path / "their data"))
            yield

    return block


@pytest.fixture
def train(tmp_path):
    """`rltrain.train` in a new folder: small, eager and quiet unless the overrides say otherwise."""
    numbers = itertools.count()

    def run(*overrides, **arguments):
        given = {override.partition("=")[0] for override in overrides}
        usual = {"compile": "false", "threads": 1, "device": "cpu", "logger": "[jsonl]", "eval.episodes": 0}
        usual["hydra.run.dir"] = tmp_path / f"run{next(numbers)}"
        return rltrain.train([*(f"{k}={v}" for k, v in usual.items() if k not in given), *overrides], **arguments)

    return run


@pytest.fixture
def rows():
    """The rows of a run's metrics, without their timings."""

    def read(run_dir):
        lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        return [{name: value for name, value in row.items() if not name.endswith("seconds")} for row in lines]

    return read


@pytest.fixture
def notices():
    """What rltrain has said to the user."""
    yield from _listening(logging.INFO)


@pytest.fixture
def warnings():
    yield from _listening(logging.WARNING)


def _listening(least):
    said, logger = [], logging.getLogger("rltrain")
    handler, level = logging.Handler(least), logger.level
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield said
    logger.removeHandler(handler)
    logger.setLevel(level)
