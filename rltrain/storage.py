"""Files of a run directory. They are replaced atomically, and opening them runs no code from them."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rltrain.errors import UserError


def replace(path: Path, write: Callable[[Path], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, values: dict[str, Any]) -> None:
    replace(path, lambda partial: partial.write_text(json.dumps(values, indent=2) + "\n"))


def save(path: Path, state: dict[str, Any], *, version: int) -> None:
    replace(path, lambda partial: torch.save({"format_version": version, **state}, partial))


def load(path: Path, *, version: int) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        found = state["format_version"]
    except (RuntimeError, OSError, EOFError, LookupError, TypeError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or rltrain did not write it ({type(error).__name__}).") from None
    if found > version:
        raise UserError(f"{path} has format version {found}, and this rltrain reads up to {version}. Upgrade rltrain.")
    return state
