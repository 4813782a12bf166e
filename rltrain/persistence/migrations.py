"""The one place where what an older rltrain stored becomes what this one reads.

A change to a stored format, or a new setting whose default differs from how older runs behaved, raises `VERSION` and
adds a step here. Stored configs hold every setting that existed, so a changed default alone needs none.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.errors import UserError
from rltrain.trees import leaves

VERSION = 2
"""Of configs, policies, checkpoints and their segments."""
VERSION_KEY = "format_version"

_ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {
        "learners": 1,
        "normalize": False,
        "algorithm.actor_gain": None,
        "algorithm.noise_color": 0.0,
        "algorithm.noise_hold": 1,
        "algorithm.noise_hold_steps": 1,
        "buffer.beta_schedule": "constant",
        "connector.normalize_obs.eps": 1e-8,
        "connector.normalize_reward.eps": 1e-8,
        "env.autoreset": None,
        "env.method_mask": False,
        "env.only_one": False,
        "env.own_statistics": True,
        "env.privileged": [],
        "env.processes": 1,
        "env.seed_bits": 32,
        "dataset.action_units": "env",
        "dataset.by_env": False,
        "dataset.ends": "any",
        "dataset.max_expansion": None,
        "dataset.reset_rows": False,
        "dataset.share": None,
        "eval.gamma": None,
        "model.image_norm": False,
        "model.norm_gains": True,
        "warm_start.critic_updates": 0,
        "warm_start.env_steps": 20_000,
        "warm_start.release_updates": 0,
        "warm_start.updates": 2000,
    },
}
"""By version, the settings that it added, with the values at which a run behaves as it did before."""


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


def current_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """A policy, or a checkpoint whose rows have been opened."""
    for policy in state["policies"].values():
        policy["config"] = current_config(policy["config"], version)
    for step in range(version + 1, VERSION + 1):
        _STATE_STEPS[step](state)
    return state


def _to_version_2(state: dict[str, Any]) -> None:
    if "run" not in state:  # a policy
        return
    state["run"]["history"] = {"bins": [], "width": 1, "whole": False}
    state["run"] |= {"changes": {}, "given": {}, "evaluation": None}
    for learner in state["run"]["learners"].values():
        learner["statistics"] = {"steps": 0, "taken": 0, "waiting": []}
        learner["modes"] = {}
        if "reward_scale" in learner["buffer"].get("columns", ()):
            _unscale_rewards(learner["buffer"])


def _unscale_rewards(buffer: dict[str, Any]) -> None:
    """Replay held each reward times a scale, first in its row, and that scale in a column. Now it holds the reward."""
    names = list(buffer["columns"])
    earlier = [leaf for name in names[: names.index("reward_scale")] for leaf in leaves(buffer["columns"][name])]
    at = 4 + sum(leaf.itemsize * math.prod(leaf.shape[1:]) for leaf in earlier)

    def unscaled(part: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        rewards, scales = (part["data"][:, start : start + 4].copy().view(np.float32) for start in (0, at))
        data = np.delete(part["data"], slice(at, at + 4), axis=1)
        data[:, :4] = np.divide(rewards, scales, out=np.zeros_like(rewards), where=scales > 0).view(np.uint8)
        return part | {"data": data}

    del buffer["columns"]["reward_scale"]
    buffer["width"] -= 4
    buffer["rows"] = map(unscaled, buffer["rows"])


_STATE_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {2: _to_version_2}
"""By version, what brings a policy or a checkpoint of the version before up to it."""
