"""The manual's commands and programs run, its links lead somewhere, and its reference is whole."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from manual import reader
from manual.pages import FENCE, PAGES, ROOT, blocks
from rltrain import UserError

pytestmark = pytest.mark.usefixtures("scratch")


def commands(page):
    return [" ".join(words) for block in blocks(page) for words in block.commands]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_every_block_runs(page, monkeypatch):
    reader.follow(page, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if re.search(reader.SLOW, "\n".join(commands(page)))])
def test_the_slow_commands_run_too(page, monkeypatch):
    reader.follow(page, monkeypatch, slow=True)


@pytest.mark.slow
def test_the_worked_example_goes_from_a_rule_to_a_better_onnx_policy(monkeypatch, capsys):
    """This page is followed at a size at which it learns."""

    def shrink(config):
        config.compile, config.threads = "false", 1
        config.model.config.hidden, config.algorithm.config.batch_size = [16], 64
        config.warm_start.updates, config.warm_start.env_steps = 300, 1000
        config.stop.updates, config.stop.env_steps = config.stop.updates and 500, config.stop.env_steps and 500
        return config

    monkeypatch.setattr(reader, "shrink", shrink)
    monkeypatch.setattr(reader, "FEWER", {})
    monkeypatch.setattr("rltrain.estimation.fitted_q._ROUNDS", 8)
    runtime = pytest.importorskip("onnxruntime")
    reader.follow("rules", monkeypatch)
    rule, learned = map(float, re.findall(r"Estimated value (\S+)", capsys.readouterr().out))
    tuned, baseline = json.loads(Path("tuned/report.json").read_text())["ranking"]
    assert learned > rule and baseline["settings"] == "plant.py:rule" and tuned["iqm"] > 1.5 * baseline["iqm"] > 0
    (power,) = runtime.InferenceSession("tuned/policy.onnx").run(None, {"obs": [[70.0], [90.0]]})
    assert power[0] > 200 > power[1]  # which is what holds it at 80 degrees


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nrltrain algorithm.lrr=1\n```", "algorithm.lrr"),
        ("```sh\nrltrain -m hydra/launcher=submitit_slurm sead=1,2\n```", "sead"),
        ("```sh\ncat result.json\n```", "Nothing runs"),
        ("```console\n$ rltrain\n```", "Nothing runs"),
        ("```python\n# file: idle.py\n```", "idle.py"),
    ],
)
def test_a_page_that_is_wrong_or_not_run_fails(text, complaint, monkeypatch):
    Path("page.md").write_text(text)
    monkeypatch.setitem(PAGES, "page", Path("page.md"))
    with pytest.raises((AssertionError, UserError), match=complaint):
        reader.follow("page", monkeypatch)


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_to_every_page():
    broken, reached = [], {PAGES["README"]}
    for page in [*PAGES.values(), *map(ROOT.joinpath, ("CONTRIBUTING.md", "CHANGELOG.md"))]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
            target = (page.parent / name).resolve() if name else page
            reached |= {target} - {page}
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
    assert set(ROOT.glob("docs/*.*")) - reached == set()


@pytest.mark.filterwarnings("ignore:getattr.*__annotations__")  # of names that are imported for type checking alone
def test_the_reference_describes_every_public_name(monkeypatch):
    pytest.importorskip("pdoc")
    monkeypatch.setattr(sys, "argv", ["reference.py", "api"])
    script = runpy.run_path(str(ROOT / "docs/reference.py"), run_name="__main__")
    assert "rltrain.protocols" in script["PUBLIC"]
    public, described = set(), set()
    for page in map(script["documented"], script["PUBLIC"]):
        for name, member in (page.members | script["inner_modules"](page)).items():
            text = member.obj.__doc__ if member.kind == "class" else member.docstring  # not a base class's
            html = Path("api", member.modulename.replace(".", "/") + ".html").read_text()
            if text and not text.startswith(f"{name}(") and (member.kind == "module" or f'id="{name}"' in html):
                described.add(f"{page.fullname}.{name}")
        public |= {f"{page.fullname}.{name}" for name in page.obj.__all__}
    assert public - described == set()
