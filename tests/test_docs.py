"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from commands.support import command
from probes import config_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "name", ["configuration", "callbacks", "envs", "tensor-envs", "connectors", "algorithms", "multi-agent", "runs"]
)
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    """A block that opens with `# file: name` is saved under that name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{name}.md").read_text(), re.S):
        if file := re.match(r"# file: (\S+)", block):
            Path(file[1]).write_text(block)
        else:
            exec(block, names)
    assert list(tmp_path.glob("outputs/*/*/result.json"))


def test_the_worked_example_goes_from_a_rule_to_a_better_onnx_policy(scratch, capsys):
    runtime, page = pytest.importorskip("onnxruntime"), (ROOT / "docs/rules.md").read_text()
    Path("plant.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    quicker = ["compile=false", "threads=1", "model.hidden=[16]", "algorithm.batch_size=64", "warm_start.updates=300"]
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        _, *words = shlex.split(line.replace("=2000", "=500"))
        assert command(*words, *quicker * ("=" in words[0]), *["warm_start.env_steps=1000"] * ("=" in words[0])) == 0
    rule, learned = map(float, re.findall(r"Estimated value (\S+)", capsys.readouterr().out))
    tuned, baseline = json.loads(Path("tuned/report.json").read_text())["ranking"]
    assert learned > rule and baseline["settings"] == "plant.py:rule" and tuned["iqm"] > 1.5 * baseline["iqm"] > 0
    (power,) = runtime.InferenceSession("tuned/policy.onnx").run(None, {"obs": [[70.0], [90.0]]})
    assert power[0] > 200 > power[1]  # which is what holds it at 80 degrees


def training_commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
            for words in (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()):
                if words[:1] == ["rltrain"] and all(
                    "=" in word and not word.startswith(("plugins", "-")) for word in words[1:]
                ):
                    yield pytest.param(words[1:], id=f"{page.stem}: {' '.join(words[1:])[:50]}")


@pytest.mark.parametrize("overrides", list(training_commands()))
def test_the_training_commands_compose(overrides):
    config = config_of(*overrides)
    for key, _, value in (override.partition("=") for override in overrides):
        if key in ("algorithm", "buffer", "runner", "model", "env"):
            assert getattr(config, key).plugin.name == value
        assert key not in config.unset


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
