"""Reads a stored `config.yaml` as plain values."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from rltrain.errors import UserError

_LARGEST_CONFIG = 2**24  # bytes
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(file: Path) -> dict[str, Any]:
    """With aliases, a few lines could stand for gigabytes."""
    with contextlib.suppress(yaml.YAMLError):
        text = file.read_bytes() if file.stat().st_size <= _LARGEST_CONFIG else b""
        if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, _LOADER)):
            values = yaml.load(text, _LOADER)
            if isinstance(values, dict) and {"algorithm", "env"} <= values.keys():
                return values
    raise UserError(f"{file} is damaged, or rltrain did not write it. To keep the weights, start a run with init_from.")
