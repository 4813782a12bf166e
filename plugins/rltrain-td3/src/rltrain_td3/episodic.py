"""Samples until an episode ends, so that the policy changes only between episodes, as on a real robot."""

from dataclasses import dataclass

from rltrain import Episodes, setting
from rltrain.protocols import RunnerSetup, Sample
from rltrain_plugins.runners.local import LocalConfig, LocalRunner


@dataclass(kw_only=True)
class EpisodicConfig(LocalConfig):
    num_envs: int = setting(1, "Envs that step side by side; the first to end an episode ends the fragment", at_least=1)
    fragment_length: int = setting(1000, "Learn after this many steps even if no episode has ended", at_least=1)


class EpisodicRunner(LocalRunner):
    def __init__(self, config: EpisodicConfig, setup: RunnerSetup) -> None:
        super().__init__(config, setup)
        self._longest = config.fragment_length

    def sample(self) -> Sample:
        ticks = [self.sampler.sample(1)]
        while not ticks[-1].finished and len(ticks) < self._longest:
            ticks.append(self.sampler.sample(1))
        episodes = {name: Episodes.concatenate(tick.episodes[name] for tick in ticks) for name in ticks[0].episodes}
        return Sample(episodes, ticks[-1].finished, sum(tick.env_steps for tick in ticks))
