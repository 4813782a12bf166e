"""Atomic replacement of files."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from rltrain.errors import UserError


def replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """After a crash or a full disk, `path` is either as it was or whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # in a stranger's run it could be a link to any file
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: bytes) -> None:
    """Only a file that rltrain wrote, and so has the `mark`, is ever written over."""
    if path.exists() and not (path.is_file() and mark in path.read_bytes()):
        raise UserError(f"{path} exists already, and rltrain did not write it. Remove it, or choose another name.")


def write_text(path: Path, text: str) -> None:
    replace(path, lambda file: file.write(text.encode()))


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=2) + "\n")
