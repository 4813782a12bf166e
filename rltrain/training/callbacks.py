"""The bases of the plugins that watch a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rltrain.policy.lineup import Agent
from rltrain.training.run import Run


class Logger:
    """The `logger` plugin: `factory(config, Run)`. A resumed run builds it again, then loads its state."""

    def log(self, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass


class EpisodeResult(NamedTuple):
    """A training episode that has ended, as `Callback.on_episode_end` gets it."""

    policy: str
    env: int
    agent: Agent
    episode_return: float
    length: int
    info: Mapping[str, float]
    """The values named in `metrics.info` that this episode had."""


class Callback:
    """The `callback` plugin: `factory(config)`. Override what you need."""

    dispensable = False
    """Whether a run that was given it in Python may resume without it, as with one that only prints."""

    def __init__(self, config: Any = None) -> None:
        self.config = config

    def on_setup(self, run: Run) -> None:
        """Before the folder becomes a run, and before a checkpoint is loaded: the place to refuse what cannot work."""

    def on_start(self, run: Run) -> None:
        """Before the first step."""

    def on_episode_end(self, run: Run, episode: EpisodeResult) -> None:
        """For each training episode, at the end of the iteration in which it ended."""

    def on_iteration_end(self, run: Run) -> None:
        """After each iteration's updates."""

    def on_evaluation_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each evaluation, the final one too."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
