"""No failure of a cache or a compiler ends a run, and nothing wrong that was built is used."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rltrain
import rltrain_plugins
from rltrain import Accelerator, UserError
from rltrain.accelerate import cpu_library, cpu_service, inductor, programs

DOUBLE = """
import torch, rltrain
accelerator = rltrain.Accelerator(strict=True)
print(accelerator(lambda x: 2 * x)(torch.ones(1)).item(), accelerator.fallbacks)
"""
TRAIN = ["algorithm=dqn", "algorithm.learning_starts=8", "stop.updates=2", "eval.episodes=0", "logger=[]"]


def python(*arguments, cwd=None, **environment):
    command, environment = [sys.executable, *arguments], os.environ | {k: str(v) for k, v in environment.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def counting():
    total = torch.zeros(3)

    def add(x):
        total.add_(x)
        return total.sum()

    return add, total


def broken(program, arguments):
    raise RuntimeError("no luck\nand a long story")


def wrong(program, arguments):
    run = programs.interpret(program, arguments)
    return lambda inputs: run([1.01 * x for x in inputs])


def forgetful(program, arguments):
    return lambda inputs: program.result.copy_(program.captured[0].sum() + inputs[0].sum())


@pytest.mark.parametrize(("tuned", "why"), [(broken, "no luck"), (wrong, "differs"), (forgetful, "differs")])
@pytest.mark.parametrize(("plain", "then"), [(programs.interpret, "Using plain Inductor"), (wrong, "Running eagerly")])
def test_a_library_must_repeat_the_eager_call(monkeypatch, warnings, tuned, why, plain, then):
    monkeypatch.setattr(cpu_library, "load", tuned)
    monkeypatch.setattr(inductor, "load", plain)
    add, total = counting()
    compiled = Accelerator()(add)
    assert ([compiled(torch.ones(3)).item() for _ in range(3)], total.tolist()) == ([3, 6, 9], [3, 3, 3])
    (warning,) = warnings
    assert warning.startswith(then) and why in warning and "story" not in warning


def test_compile_true_stops_where_no_compiler_gets_it_right(monkeypatch):
    monkeypatch.setattr(cpu_library, "load", wrong)
    monkeypatch.setattr(inductor, "load", broken)
    with pytest.raises(UserError, match=r"tuned compiler failed: .* plain Inductor failed: no luck"):
        Accelerator(strict=True)(counting()[0])(torch.ones(3))


def test_rounding_that_tips_a_tie_is_no_fault(monkeypatch, warnings):
    def rounded(program, arguments):
        run = programs.interpret(program, arguments)
        return lambda inputs: run([inputs[0] + torch.tensor([0, 1e-6])])

    monkeypatch.setattr(cpu_library, "load", rounded)
    assert Accelerator()(lambda x: x.argmax(1))(torch.ones(8, 2)).tolist() == [1] * 8
    assert warnings == []


@pytest.mark.slow
def test_plain_inductor_takes_over_from_a_compiling_process_that_dies(monkeypatch, tmp_path, warnings):
    monkeypatch.setenv("RLTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_service, "_MAIN", "raise SystemExit('out of memory')")
    add, _ = counting()
    compiled = Accelerator(strict=True)(add)
    assert [compiled(torch.ones(3)).item() for _ in range(2)] == [3, 6]
    (log,) = tmp_path.glob("*.log")
    assert "out of memory" in log.read_text() and str(log) in warnings[0]


def test_compiled_code_draws_eager_code_s_numbers_and_reports_a_bad_index(warnings):
    def function(x, index):
        return torch.dropout(x, 0.5, True)[index] + torch.randn(2)

    compiled, results = Accelerator(strict=True)(function), []
    for call in (function, compiled):
        torch.manual_seed(0)
        results.append([call(torch.ones(9), torch.tensor([0, i])) for i in range(9)])
    torch.testing.assert_close(*results)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.ones(9), torch.tensor([0, 9]))
    assert warnings == []


@pytest.mark.slow
def test_a_damaged_cache_is_built_again(tmp_path):
    python("-c", DOUBLE, RLTRAIN_CACHE=tmp_path)
    (library,), (header,) = tmp_path.glob("*.so"), tmp_path.glob("*.h.?ch")
    for path in (library, header):
        os.truncate(path, path.stat().st_size // 3)
    assert python("-c", DOUBLE, RLTRAIN_CACHE=tmp_path).stdout == "2.0 set()\n"


@pytest.mark.slow
def test_a_home_and_an_install_that_cannot_be_written_and_a_damaged_numba_cache(tmp_path):
    """A file where a folder should be stops even the superuser."""
    for package in (rltrain, rltrain_plugins):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(Path(rltrain.__file__).parents[1] / "conf", tmp_path / "conf")
    home, kernels = tmp_path / "home", tmp_path / "rltrain_plugins/buffers/__pycache__"
    home.touch()
    locked = {"HOME": home, "XDG_CACHE_HOME": "", "RLTRAIN_CACHE": "", "NUMBA_CACHE_DIR": "", "cwd": tmp_path}
    kernels.touch()
    done = python("-m", "rltrain", *TRAIN, "compile=true", "model.hidden=[2]", **locked)
    assert "will not be kept" in done.stderr and "Using" not in done.stderr

    kernels.unlink()
    import_rows = ["-c", "import rltrain_plugins.buffers.rows"]
    python(*import_rows, **locked)
    for suffix in ("nbc", "nbi"):
        (path,) = kernels.glob(f"*.{suffix}")
        os.truncate(path, 40)
        python(*import_rows, **locked)
    assert all(path.stat().st_size > 40 for path in kernels.glob("*.nb?"))
