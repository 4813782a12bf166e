"""`run.json`: what a run was made with."""

import json
import platform
import subprocess
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rltrain.persistence.layout import RUN_FILE
from rltrain.support import files


def record(directory: Path, overrides: Sequence[str], sweep: str | None) -> dict[str, Any]:
    values = {
        "format_version": 2,
        "id": uuid.uuid4().hex,
        "overrides": list(overrides),
        "sweep": sweep,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": _installed(),
        "git": _git_state(),
    }
    files.write_json(directory / RUN_FILE, values)
    return values


def read(directory: Path) -> dict[str, Any] | None:
    """`None` if the file is missing or damaged."""
    try:
        values = json.loads((directory / RUN_FILE).read_bytes())
        return values if {"format_version", "id", "overrides", "sweep"} <= values.keys() else None
    except OSError, ValueError, AttributeError:
        return None


def _installed() -> dict[str, str]:
    """From the folders' names: parsing every package's metadata would take a tenth of a second."""
    folders = (folder for root in sys.path for folder in Path(root).glob("*-*.dist-info"))
    return dict(sorted(folder.stem.rpartition("-")[::2] for folder in folders))


def _git_state() -> dict[str, Any] | None:
    """The names of changed files, and not their contents: runs get shared, and a diff can hold anything."""

    def git(*arguments: str) -> list[str]:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout.splitlines()

    try:
        return {"commit": git("rev-parse", "HEAD")[0], "changed": git("diff", "--name-only", "HEAD")}
    except OSError, subprocess.CalledProcessError:
        return None
