"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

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
