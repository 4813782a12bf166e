"""The programs of each released manual, and the TD3 package as it was released, run unchanged."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rltrain
from commands.support import command


@pytest.fixture
def manual(stored, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return json.loads(Path("manual.json").read_text())


def run(blocks, **names):
    for block in blocks:
        if file := re.match(r"# file: (\S+)", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, names)
    return names


@pytest.mark.parametrize(
    ("page", "holds"),
    [
        ("configuration", lambda names: names["action"] in (0, 1) and "long_episodes" in names["result"].metrics),
        ("envs", lambda names: names["result"].metrics["episode_length_mean"] <= 50),
        ("connectors", lambda _: "stay_centred" in next(Path("outputs").glob("*/*/config.yaml")).read_text()),
        ("algorithms", lambda _: "robust_ppo" in next(Path("outputs").glob("*/*/config.yaml")).read_text()),
        ("multi-agent", lambda names: names["action"] in range(5)),
        ("runs", lambda names: names["longer"].env_steps >= 3000 > names["retuned"].env_steps >= 1000),
        ("buffers", lambda names: names["batch"]["obs"].shape == (64, 4)),
        ("episodes", lambda names: any(isinstance(value, rltrain.Episodes) for value in names.values())),
    ],
)
@pytest.mark.one_in(8)
def test_pages_that_stand_alone(manual, page, holds):
    assert holds(run(manual[page]))


def test_the_readme(manual, monkeypatch):
    train = rltrain.train
    monkeypatch.setattr(rltrain, "train", lambda overrides: train([*overrides, "stop.env_steps=1100"]))
    assert run(manual["README"])["action"] in range(3)


def test_the_plugin_guide(manual, train):
    Path("mine.py").write_text("\n\n".join(manual["plugins"]))
    runpy.run_path("mine.py")["test_my_plugins"]()
    assert train("plugins=[mine.py]", "callback=[halve_lr]", "stop.env_steps=2000").metrics["lr"] == 5e-4


def test_the_memory_page(manual, train):
    Path("decay.py").write_text(manual["memory"][1])
    result = train("plugins=[decay.py]", "model=decay", "stop.env_steps=1")
    assert run(manual["memory"][:1], run_dir=result.run_dir)["obs"].shape == (4,)


def test_the_offline_page(manual):
    Path("recording").rename("data")
    assert run(manual["offline"][:1])["episodes"].steps == 60
    Path("npy_reader.py").write_text(manual["offline"][1])
    np.save("log.npy", np.rec.fromarrays([[0, 1], [1, 1], [2.0, 3.0], [0, 1]], names="obs,action,reward,done"))
    assert rltrain.read_dataset("log.npy", plugins=["npy_reader.py"]).returns().tolist() == [5]


def test_the_export_page(manual, train):
    for folder, model in (("outputs/cartpole", "auto"), ("outputs/memory", "lstm")):
        train(f"model={model}", "stop.env_steps=1", f"hydra.run.dir={folder}")
        assert command("export", folder) == 0
    names = run(manual["export"])
    assert names["done"] and names["actions"].tolist() in ([0], [1])


def test_the_td3_package(stored):
    code = """if True:
        import sys
        sys.path.insert(0, "package")
        import rltrain, rltrain_td3
        assert "package" in rltrain_td3.__file__
        parts = "algorithm=td3 buffer=combined runner=episodic connector=[unit_range] env.id=Pendulum-v1"
        print(rltrain.train(f"{parts} algorithm.learning_starts=190 stop.env_steps=1".split()).updates)
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "10\n"
