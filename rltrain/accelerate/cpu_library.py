"""Turns a recorded program into a cached shared library.

Inductor runs in a process of its own, so the trainer pays neither its memory nor, with a warm cache, its import.
The cache key is the recorded program itself, so edited code never meets a stale library.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from rltrain.accelerate import cpu_cache, cpu_service, programs
from rltrain.accelerate.programs import Call, CompileError, Program
from rltrain.trees import leaves

Job = dict[str, Any]


class NoCompiler(CompileError):
    pass


def load(program: Program, arguments: list[Tensor]) -> Call:
    *loops, whole = _jobs(program, arguments, torch.get_num_threads())
    _start(loops)

    def repeat(source: str, times: int, read: list[Tensor], written: list[Tensor]) -> list[Tensor]:
        return programs.repeat(source, times, read, written, steps[source])

    call = _open(whole, program.fixed, repeat)
    steps = {job["source"]: _open(job, [], None) for job in loops}
    return call


def prepare(program: Program, arguments: list[Tensor], threads: int) -> None:
    """Start compiling what `load` will be asked for. If that fails, `load` meets the failure again and reports it."""
    _start(_jobs(program, arguments, threads))


def _start(jobs: list[Job]) -> None:
    def provide(job: Job) -> None:
        with contextlib.suppress(CompileError, OSError):
            _provide(job)

    for job in jobs:
        if not _path(job).exists():
            threading.Thread(target=provide, args=[job], daemon=True).start()


def _jobs(program: Program, arguments: list[Tensor], threads: int) -> list[Job]:
    def job(source: str, arguments: list[Tensor], fixed: list[Tensor], results: int) -> Job:
        inputs = [(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for tensor in arguments + fixed]
        counts = {"arguments": len(arguments), "results": results, "threads": threads}
        return {"source": source, "inputs": inputs, **counts}

    loops = [job(source, tensors, [], 0) for source, tensors in program.loops.items()]
    return [*loops, job(program.source, arguments, program.fixed, len(leaves(program.result)))]


def _open(job: Job, fixed: list[Tensor], repeat: Callable[..., Any] | None) -> Call:
    calls = _provide(job)
    library, guards = ctypes.CDLL(str(_path(job))), torch._C._dynamo.guards

    def entry(name: str) -> Any:
        function = library[name]
        function.restype = ctypes.c_char_p
        return function

    # What `cpu_calls` and Inductor's own lines refer to.
    names: dict[str, Any] = programs.NAMES | {
        "fixed": fixed,
        "entry": entry,
        "address": ctypes.c_void_p,
        "repeat": repeat,
        "aten": torch.ops.aten,
        "extern_kernels": torch,
        "placed": lambda memory, shape, strides, dtype: torch.empty(0, dtype=dtype).set_(memory, 0, shape, strides),
        "reinterpret_tensor": guards._reinterpret_tensor,  # type: ignore[attr-defined]
    }
    exec(calls, names)
    return names["call"]


def _path(job: Job) -> Path:
    return cpu_cache.directory() / f"{hashlib.sha256(repr((job, _toolchain())).encode()).hexdigest()[:32]}.so"


@functools.cache
def _toolchain() -> str:
    """A library is built for this processor, and a home folder may be shared by unlike machines."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("cpu_*.py"))]
    facts = (torch.__version__, platform.platform(), sorted(torch.cpu.get_capabilities().items()), sources)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _provide(job: Job) -> str:
    library = _path(job)
    if (calls := cpu_cache.calls_of(library)) is not None:
        return calls
    compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if shutil.which(compiler) is None:
        raise NoCompiler(f"there is no C++ compiler. Install {compiler}, or name another in CXX.")
    with FileLock(library.with_suffix(".lock")):  # the jobs of a sweep compile once between them
        if (calls := cpu_cache.calls_of(library)) is not None:
            return calls
        logging.getLogger("rltrain").info(
            "Compiling %d operations; later runs reuse the result.", job["source"].count("\n")
        )
        failure = cpu_service.build(library, job)
        if (calls := cpu_cache.calls_of(library)) is not None:
            return calls
        library.with_suffix(".log").write_text(str(failure), "utf-8")
        raise CompileError(f"its output is in {library.with_suffix('.log')}.")
