"""A run directory, opened by the commands that work on finished or stopped runs."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.utils import to_absolute_path
from omegaconf import OmegaConf

from rltrain.accelerate import Accelerator
from rltrain.config import compose, typed
from rltrain.config.overriding import with_overrides
from rltrain.errors import UserError
from rltrain.persistence import seal
from rltrain.persistence.config_file import read_yaml
from rltrain.persistence.layout import CONFIG_FILE
from rltrain.persistence.migrations import VERSION, VERSION_KEY, read_config
from rltrain.persistence.policy_file import PolicyFile
from rltrain.persistence.seal import SEAL_KEY, Seal
from rltrain.persistence.sources import Sources
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.protocols import EnvSource
from rltrain.support import files

GIVEN_IN_PYTHON = "(given in Python)"
"""The `env.id` of a run whose env was a factory that cannot be named."""

_REPLACEABLE: dict[str, Any] = {"plugins": [], "env.id": "", "env.wrappers": [], "runner.address": None}


def write_config(directory: Path, values: dict[str, Any], copies: Sources) -> None:
    sealed = {VERSION_KEY: VERSION, SEAL_KEY: seal.make(values, copies, cwd=to_absolute_path("."))}
    files.write_text(directory / CONFIG_FILE, OmegaConf.to_yaml(values | sealed))


def settings_to_repeat(file: Path) -> dict[str, Any]:
    """Every setting of the run whose `config.yaml` this is, so that no default of today's changes it."""
    return typed.to_dict(SavedRun(file).config)


class SavedRun:
    """`path` is the directory, or a policy file or checkpoint in it. The overrides change the env, say, or `eval`."""

    def __init__(self, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> None:
        self._path = Path(path).resolve()
        candidates = self._path.parents[:2] if self._path.is_file() else [self._path]
        folders = [folder for folder in candidates if (folder / CONFIG_FILE).is_file()]
        if not folders:
            raise UserError(f"{path} is not a run: it has no {CONFIG_FILE}. Give the folder that training printed.")
        self.directory = folders[0]
        file = self.directory / CONFIG_FILE
        saved = read_yaml(file)
        stored_seal, values = saved.pop(SEAL_KEY, None), read_config(saved, file)
        self.seal = Seal(stored_seal, values, file, self.directory)
        # What the user overrides is not run, and so needs no consent.
        keys = [compose.parse(override).key_or_group for override in overrides]
        self._plugins_given = "plugins" in keys
        for key in set(keys) & _REPLACEABLE.keys():
            section, _, name = key.rpartition(".")
            values = values | (
                {section: values[section] | {name: _REPLACEABLE[key]}} if section else {key: _REPLACEABLE[key]}
            )
        self.values: dict[str, Any] = self.seal.admit(values)
        """The config as it was saved."""
        self.config = with_overrides(self.values, overrides)

    @functools.cached_property
    def _policy_file(self) -> PolicyFile:
        return PolicyFile(self._path)

    @functools.cached_property
    def modules(self) -> dict[str, PolicyModule]:
        """On the CPU, uncompiled."""
        return self._policy_file.modules(
            Accelerator(compile=False), self.config.plugins if self._plugins_given else None
        )

    @property
    def lineup(self) -> Lineup:
        return Lineup([self._policy_file.policy_of])

    @property
    def trained(self) -> list[str]:
        """The names of the policies that the run trained."""
        return self._policy_file.trained

    def env_source(self) -> EnvSource:
        source = None if self.config.value("env.id") == GIVEN_IN_PYTHON else self.config.env.build(None)
        if source is None:
            raise UserError(f"{self.directory} names no env. Add one, as in env.id=CartPole-v1 or env.id=maze.py:Maze.")
        for agent, spaces in source.agents().items():
            policy = self._policy_file.policy_for(agent)
            if not spaces.fits(self._policy_file.spaces(policy)):
                raise UserError(
                    f"The policy is for {self._policy_file.spaces(policy)}, but {source.name} has {spaces}."
                )
        return source
