"""What the import linter's contracts in pyproject.toml cannot say."""

import ast
import collections
import graphlib
import importlib
import re
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
CORE = sorted((ROOT / "rltrain").rglob("*.py"))
PLUGINS = sorted((ROOT / "plugins/rltrain_plugins").rglob("*.py"))
THIRD_PARTY = sorted((ROOT / "plugins/rltrain-td3/src").rglob("*.py"))
PUBLIC = [
    "rltrain",
    *(f"rltrain.{name}" for name in ["datasets", "distributions", "errors", "protocols", "spaces", "testing", "trees"]),
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def public_names():
    return {f"{module}.{name}" for module in PUBLIC for name in importlib.import_module(module).__all__}


def test_plugins_use_the_public_api_alone():
    used = {name for path in PLUGINS + THIRD_PARTY for name in imported(path) if name.startswith("rltrain.")}
    assert "rltrain.Adam" in used
    assert used - public_names() == set()


def test_the_manual_lists_the_public_api():
    sections = re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.S | re.M)
    rows = [(module, line.split("|")[1]) for module, text in sections for line in text.splitlines() if line[:1] == "|"]
    assert {f"{module}.{name}" for module, cell in rows for name in re.findall(r"`(\w+)`", cell)} == public_names()


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_exists(module):
    module = importlib.import_module(module)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_no_import_goes_in_a_circle():
    """Imports for type checking, and those inside functions, count too."""
    graph = grimp.build_graph("rltrain", "rltrain_plugins", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(CORE)


def test_few_modules_lie_outside_the_layers():
    assert len(list((ROOT / "rltrain").glob("*.py"))) <= 10


def test_one_word_means_one_thing():
    pattern = re.compile(r"^(?:(?:class|type) (\w+)|([A-Z][a-z]\w*) = )", re.M)
    names = collections.Counter(
        "".join(found) for path in CORE + PLUGINS for found in pattern.findall(path.read_text())
    )
    assert names["Episodes"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def test_the_core_reads_no_plugins_config():
    reading = re.compile(r"\.(algorithm|buffer|runner|model|env)\.config\b")
    assert [path.name for path in CORE if reading.search(path.read_text())] == []


def test_private_torch_stays_in_accelerate():
    outside = [path for path in CORE + PLUGINS if "accelerate" not in path.parts]
    assert [path.name for path in outside if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())] == []


def test_the_driver_is_short_and_names_no_algorithm():
    source = (ROOT / "rltrain/training/driver.py").read_text()
    assert len(source.splitlines()) <= 40
    assert not re.search(r"\b(ppo|dqn|sac|cql|isinstance)\b", source.lower())
