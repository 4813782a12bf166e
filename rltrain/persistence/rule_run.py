"""A rule, as the commands that play a run's policy see it."""

import functools
from collections.abc import Sequence
from pathlib import Path

from hydra.utils import to_absolute_path

from rltrain.accelerate import Accelerator
from rltrain.config import compose, typed
from rltrain.config.overriding import with_values
from rltrain.config.schema import Config
from rltrain.episodes.columnar import DEFAULT_POLICY
from rltrain.errors import UserError
from rltrain.persistence.saved_run import SavedRun
from rltrain.policy.lineup import Lineup
from rltrain.policy.module import PolicyModule
from rltrain.policy.rule import Rule, names_a_rule
from rltrain.protocols import EnvSource


class RuleRun:
    """The rule plays every agent of the config's env."""

    def __init__(self, reference: str, config: Config) -> None:
        self.reference, self.config, self.directory = to_absolute_path(reference), config, Path()
        self.values = typed.to_dict(config)

    @functools.cached_property
    def _source(self) -> EnvSource:
        if not self.config.value("env.id") or (source := self.config.env.build(None)) is None:
            raise UserError("A rule needs an env to play. Add one, as in env.id=CartPole-v1 or env.id=maze.py:Maze.")
        return source

    def env_source(self) -> EnvSource:
        return self._source

    @functools.cached_property
    def lineup(self) -> Lineup:
        return Lineup([{agent: DEFAULT_POLICY if agent is None else str(agent) for agent in self._source.agents()}])

    @functools.cached_property
    def modules(self) -> dict[str, PolicyModule]:
        spaces, accelerator = self._source.agents(), Accelerator(compile=False)
        return {
            name: Rule(name, self.reference, self.config, spaces[agent], accelerator)
            for agent, name in self.lineup.seatings[0].items()
        }

    @property
    def trained(self) -> list[str]:
        return list(self.modules)


def open_player(path: Path, overrides: Sequence[str]) -> SavedRun | RuleRun:
    """`path` is a run, or a rule as `file.py:name`."""
    if not names_a_rule(path):
        return SavedRun(path, overrides)
    config = typed.from_composed(compose.compose(["algorithm=random", *overrides]))
    return RuleRun(str(path), with_values(config, {"env.id": None}) if _has_usual_env(config) else config)


def _has_usual_env(config: Config) -> bool:
    """A rule is for an env of the user's, and must not be scored on the one that a bare command trains on."""
    return "env.id" in config.unset and config.env.plugin.name == "gymnasium"
