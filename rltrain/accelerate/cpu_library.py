"""Turns a recorded program into a cached shared library.

Inductor runs in a process of its own, so the trainer pays neither its memory nor, with a warm cache, its import.
The cache key is the recorded program itself, so edited code never meets a stale library.
"""

import contextlib
import hashlib
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock
from torch import Tensor

from rltrain.accelerate.recording import CompileError, Program
from rltrain.trees import leaves

_COMPILER = Path(__file__).with_name("cpu_compiler.py")


def cache_directory() -> Path:
    return Path(os.environ.get("RLTRAIN_CACHE") or platformdirs.user_cache_path("rltrain"))


def load(program: Program, arguments: list[Tensor]) -> Callable[[list[Tensor]], object]:
    """A call that runs the program on such arguments, and writes to `program.result`."""
    job, library = _job(program, arguments)
    _provide(job, library)
    run, fixed = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1).run, program.fixed
    return lambda inputs: run(inputs + fixed)


def prepare(program: Program, arguments: list[Tensor]) -> None:
    """Start compiling what `load` will be asked for. If that fails, `load` meets the failure again and reports it."""
    job, library = _job(program, arguments)

    def provide() -> None:
        with contextlib.suppress(CompileError, OSError):
            _provide(job, library)

    threading.Thread(target=provide, daemon=True).start()


def _job(program: Program, arguments: list[Tensor]) -> tuple[dict, Path]:
    inputs = arguments + program.fixed
    job = {
        "source": program.source,
        "inputs": [(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for tensor in inputs],
        "results": len(leaves(program.result)),
        "threads": torch.get_num_threads(),
    }
    # The library is built for this processor, and a home folder may be shared by unlike machines.
    toolchain = (torch.__version__, platform.platform(), sorted(torch.cpu.get_capabilities().items()))
    compiler = [path.read_bytes() for path in (_COMPILER, _COMPILER.with_name("cpu_products.py"))]
    digest = hashlib.sha256(repr((job, toolchain, compiler)).encode()).hexdigest()
    return job, cache_directory() / f"{digest[:32]}.so"


def _provide(job: dict, library: Path) -> None:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):  # the jobs of a sweep compile once between them
            if not library.exists():
                _compile(job, library)


def _compile(job: dict, library: Path) -> None:
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if shutil.which(compiler) is None:
        raise CompileError(f"there is no C++ compiler. Install {compiler}, or name another in CXX.")
    logging.getLogger("rltrain").info(
        "Compiling %d operations; later runs reuse the result.", job["source"].count("\n")
    )
    command = [sys.executable, "-P", str(_COMPILER), str(library)]
    # In a session of its own, so that Ctrl-C reaches the trainer alone.
    done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, start_new_session=True)
    if done.returncode:
        library.with_suffix(".log").write_text(done.stderr)
        raise CompileError(f"torch's compiler failed. Its output is in {library.with_suffix('.log')}.")
