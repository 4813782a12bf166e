"""Follows a page of the manual as its reader would, in this process and with every run cut down to a few steps."""

import math
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np

import rltrain
from commands.support import command
from manual.pages import ROOT, blocks
from rltrain.config import compose, typed

NOT_RUN = {
    r"^make ": "it installs the project, and is what runs these tests",
    r"^pip install ": "it needs a package index",
    r"^python benchmarks/": "benchmarks take minutes, and need their peers",
    r"submitit_slurm": "it needs Slurm",
    r"runner\.address=": "it needs a Ray cluster",
    r"env=envpool": "EnvPool is over 700 MB, so the dev extra goes without it",
}
"""Commands that are only checked for what they name."""
SLOW = r"runner=ray"
"""Commands that are only checked, except under `-m slow`."""

CAPS = {
    "algorithm.batch_size": 60,
    "algorithm.epochs": 1,
    "algorithm.learning_starts": 48,
    "algorithm.replay_ratio": 0.1,
    "buffer.capacity": 2000,
    "callback.record_video.max_steps": 5,
    "eval.episodes": 2,
    "eval.every_steps": 64,
    "eval.horizon": 10,
    "eval.num_envs": 1,
    "metrics.every_steps": 64,
    "runner.fragment_length": 20,
    "runner.num_envs": 3,
    "runner.workers": 1,
    "threads": 1,
    "warm_start.env_steps": 64,
    "warm_start.updates": 4,
}
_ALSO_IF_UNSET = ("eval.horizon", "runner.workers", "threads")
FEWER = {
    r"(--episodes) \d+": r"\1 4",
    r"(n_trials|rounds)=(\d+)": lambda found: f"{found[1]}={max(2, min(int(found[2]) // 2, 4))}",
    r"seed=0,1(,\d)+": "seed=0,1",
    r"(algorithm\.lr=[\de-]+)(,[\de-]+)+": r"\1",
    r"hydra/launcher=joblib": r"\g<0> hydra.launcher.n_jobs=1",  # which stays in this process
    r"^rltrain check .*": r"\g<0> --steps 200",
    r"iteration-\d+": f"iteration-{0:010}",
}


def shrink(config):
    """A larger budget stays the larger one, so that a resumed run has steps left to take."""
    if str(config.value("env.id")).startswith("rltrain.testing."):
        return config  # conformance checks choose their own sizes
    config.compile = "false"
    for name in ("env_steps", "updates", "default_steps"):
        if (steps := getattr(config.stop, name) or 0) > 200:
            setattr(config.stop, name, int((4 if name == "updates" else 24) * math.log10(steps)))
    owners = {f"{name}.": getattr(config, name) for name in ("eval", "metrics", "warm_start")}
    owners |= {"": config} | {part.plugin.prefix: part.config for part in config.parts}
    for key, cap in CAPS.items():
        owner = owners.get(key.removesuffix(name := key.rpartition(".")[2]))
        if hasattr(owner, name) and ((value := getattr(owner, name)) or key in _ALSO_IF_UNSET):
            object.__setattr__(owner, name, min(value or cap, cap))
    return config


def follow(page, monkeypatch, *, slow=False):
    """Returns the names that the page's programs leave behind."""
    from_dict = typed.from_dict  # every config passes through it, however the run was started
    monkeypatch.setattr(typed, "from_dict", lambda *arguments: shrink(from_dict(*arguments)))
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    _give_what_the_reader_has(page)
    names, unused = {}, set()
    for block in blocks(page):
        if block.file:
            Path(block.file).write_text(block.text)
            unused.add(block.file)
        elif block.language == "python":
            exec(block.text, names)
        elif block.language == "toml":
            tomllib.loads(block.text)
        else:
            assert block.commands or block.language == "text", f"Nothing runs this block:\n{block.text}"
        for words in block.commands:
            line = shlex.join(words)
            if any(re.search(pattern, line) for pattern in [*NOT_RUN, *[SLOW] * (not slow)]):
                check_names(words)
            else:
                _run(line)
                unused -= {word for word in words if word.endswith(".yaml")}
    imported = {vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")}
    unused = [name for name in unused if str(Path(name).resolve()) not in imported]
    assert not unused, f"No command or program of the page uses {unused}."
    return names


def _run(line):
    for pattern, replacement in FEWER.items():
        line = re.sub(pattern, replacement, line)
    program, *arguments = shlex.split(line)
    assert program == "rltrain", f"Nothing runs `{line}`. If no test can, list it in NOT_RUN."
    status = command(*arguments)
    assert not status, f"`{line}` failed: {status}"


def check_names(words):
    """Its targets, extras, script or settings exist."""
    match words:
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", package]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", package)) <= set(extras)
        case ["python", script, *_]:
            compile((ROOT / script).read_text(), script, "exec")
        case _:
            overrides = [compose.parse(word) for word in words[1:] if word != "-m"]
            typed.from_composed(compose.compose(list(map(_first_of_a_sweep, overrides))))


def _first_of_a_sweep(override):
    if override.is_discrete_sweep():
        return f"{override.key_or_group}={next(override.sweep_string_iterator())}"
    return override.input_line


def _give_what_the_reader_has(page):
    """The files of the first pages, and stand-ins for what the page takes to be the reader's own."""
    for block in (block for block in [*blocks("tutorial"), *blocks("configuration")] if block.file):
        Path(block.file).write_text(block.text)
    code = "".join(block.text for block in blocks(page) if block.language != "text")
    for name in ("furnace.py", "game.py"):
        shutil.copy(Path(__file__).with_name("own_envs.py"), name)
    if re.search(r"\bRUN\b", code):
        rltrain.train(["stop.env_steps=80", "hydra.run.dir=RUN"])
    if "log.csv" in code and "--output log.csv" not in code:
        rows = np.c_[np.random.default_rng(0).normal(size=(200, 4)), np.arange(200) % 10 == 9]
        np.savetxt("log.csv", rows, "%g", ",", header="x,speed,throttle,reward,done", comments="")
        np.save("log.npy", np.rec.fromarrays(rows[:, 1:].T, names="obs,action,reward,done"))
