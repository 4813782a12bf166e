"""A run directory, opened by the commands that work on finished or stopped runs."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rltrain.accelerate import Accelerator
from rltrain.config.overriding import with_overrides
from rltrain.errors import UserError
from rltrain.persistence import provenance
from rltrain.persistence.layout import CONFIG_FILE
from rltrain.persistence.migrations import read_config
from rltrain.persistence.policy_file import PolicyFile
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.protocols import EnvSource

GIVEN_IN_PYTHON = "(given in Python)"
"""The `env.id` of a run whose env was a factory that cannot be named."""


class SavedRun:
    """`path` is the directory, or a policy file or checkpoint in it. The overrides change the env, say, or `eval`."""

    def __init__(self, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> None:
        self._path = Path(path).resolve()
        candidates = self._path.parents[:2] if self._path.is_file() else [self._path]
        folders = [folder for folder in candidates if (folder / CONFIG_FILE).is_file()]
        if not folders:
            raise UserError(f"{path} is not a run: it has no {CONFIG_FILE}. Give the folder that training printed.")
        self.directory = folders[0]
        saved: Any = OmegaConf.to_container(OmegaConf.load(self.directory / CONFIG_FILE))
        saved = read_config(saved, self.directory / CONFIG_FILE)
        self.values: dict[str, Any] = provenance.with_copied_sources(saved, self.directory)
        """The config as it was saved."""
        self.config = with_overrides(self.values, overrides)

    @functools.cached_property
    def _policy_file(self) -> PolicyFile:
        return PolicyFile(self._path)

    @functools.cached_property
    def modules(self) -> dict[str, PolicyModule]:
        """On the CPU, uncompiled."""
        return self._policy_file.modules(Accelerator(compile=False), self.config.plugins)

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
