"""Atomic replacement of files."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any


def replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """After a crash or a full disk, `path` is either as it was or whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    replace(path, lambda file: file.write(text.encode()))


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=2) + "\n")
