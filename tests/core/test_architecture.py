"""Imports point one way."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CORE = sorted((ROOT / "rltrain").rglob("*.py"))
PLUGINS = sorted((ROOT / "plugins/rltrain_plugins").rglob("*.py"))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("paths", "forbidden"),
    [
        (CORE, r"rltrain_plugins"),
        (PLUGINS, r"rltrain(\.\w+)*\._"),
        ([path for path in PLUGINS if "algorithms" in path.parts], r"rltrain_plugins\.(buffers|runners)"),
    ],
    ids=["the core imports no plugin", "plugins use public names", "algorithms import no buffer or runner"],
)
def test_imports(paths, forbidden):
    assert paths
    assert [(path.name, name) for path in paths for name in imported(path) if re.match(forbidden, name)] == []


def test_private_torch_stays_in_accelerate():
    outside = [path for path in CORE + PLUGINS if "accelerate" not in path.parts]
    assert [path.name for path in outside if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())] == []


def test_the_driver_is_short_and_names_no_algorithm():
    source = (ROOT / "rltrain/driver.py").read_text()
    assert len(source.splitlines()) <= 40
    assert not re.search(r"\b(ppo|dqn|sac|cql|isinstance)\b", source.lower())
