"""The one place where what an older rltrain stored becomes what this one reads.

A change to a stored format, or a new setting whose default differs from how older runs behaved, raises `VERSION` and
adds a step here. Stored configs hold every setting that existed, so a changed default alone needs none.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rltrain.errors import UserError

VERSION = 1
"""Of configs, policies, checkpoints and their segments."""
VERSION_KEY = "format_version"

_ADDED_SETTINGS: dict[int, dict[str, Any]] = {}
"""By version, the settings that it added, with the values at which a run behaves as it did before."""
_STATE_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {}
"""By version, what brings a policy or a checkpoint of the version before up to it."""


def current_config(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Settings go by key and not by plugin, so they also reach a user's subclass of a built-in part."""
    added = {key: value for step, keys in _ADDED_SETTINGS.items() if step > version for key, value in keys.items()}
    return dict(values) | ({"usual": added} if added else {})


def read_config(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """The values of a `config.yaml`, which in version 1 did not state its version."""
    version = values.pop(VERSION_KEY, 1)
    if version > VERSION:
        raise UserError(
            f"{path} has format version {version}, and this rltrain reads up to {VERSION}. Upgrade rltrain."
        )
    return current_config(values, version)


def read_state(path: Path) -> dict[str, Any]:
    """A policy or a checkpoint."""
    from rltrain.support import states  # it imports torch, which a sweep's launcher and a report do without

    state, version = states.load_with_version(path, version=VERSION)
    for policy in state["policies"].values():
        policy["config"] = current_config(policy["config"], version)
    for step in range(version + 1, VERSION + 1):
        _STATE_STEPS[step](state)
    return state
