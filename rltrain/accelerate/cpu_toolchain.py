"""Runs the C++ compiler, with Inductor's flags."""

import contextlib
import hashlib
import shlex
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch
from filelock import FileLock
from torch._inductor import cpp_builder, cpu_vec_isa

from rltrain.accelerate.cpu_calls import HEADER


class Toolchain:
    """Reading torch's headers is half of a build, so they are precompiled while Inductor is at its first program."""

    def __init__(self, cache: Path) -> None:
        self._command, self._target = _command("kernels", "kernels.cpp")
        version = cpp_builder.get_compiler_version_info(self._command[0])
        digest = hashlib.sha256(repr((self._command, version, torch.__version__, HEADER)).encode()).hexdigest()
        self._header = cache / f"{digest[:32]}.h"
        self._precompiled: Path | None = None
        self._precompiling = threading.Thread(target=self._precompile, daemon=True)
        self._precompiling.start()

    def build(self, kernels: str) -> bytes:
        self._precompiling.join()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.cpp").write_text(kernels)
            if precompiled := self._precompiled:
                try:
                    _run([*self._command, "-include", str(self._header)], folder)
                except RuntimeError:
                    self._precompiled = None
                    precompiled.unlink(missing_ok=True)  # it may be damaged
            if not Path(folder, self._target).exists():
                _run(self._command, folder)
            return Path(folder, self._target).read_bytes()

    def _precompile(self) -> None:
        if sys.platform == "win32":  # Inductor has no flags for it there
            return
        header = self._header
        command, target = _command(header.name, header.name, precompiling=True)
        with contextlib.suppress(OSError, RuntimeError), FileLock(header.with_suffix(".lock")):
            if not header.with_name(target).exists():
                header.write_text(HEADER)
                _run([f"{part}.partial" if part == target else part for part in command], header.parent)
                header.with_name(f"{target}.partial").replace(header.with_name(target))
            self._precompiled = header.with_name(target)


def _command(name: str, source: str, *, precompiling: bool = False) -> tuple[list[str], str]:
    # GCC would clear a generated product's sums with memset, and then store them at every step, at half the speed.
    flags = ["-fno-tree-loop-distribute-patterns", "-g0"] if cpp_builder.is_gcc() else []
    options = cpp_builder.CppTorchOptions(
        cpu_vec_isa.pick_vec_isa(), warning_all=False, extra_flags=flags, precompiling=precompiling
    )
    builder = cpp_builder.CppBuilder(name, source, options)
    return shlex.split(builder.get_command_line()), builder.get_target_file_path()


def _run(command: list[str], folder: str | Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
