"""Limits the rewards that are learned from. Reported returns keep the env's own."""

from dataclasses import dataclass

import numpy as np

from rltrain import Connector, Episodes, setting, takes_tensors


@dataclass(kw_only=True)
class ClipRewardConfig:
    limit: float = setting(1.0, "Largest magnitude of a reward", above=0)
    sign: bool = setting(False, "Keep only the sign, as is usual for Atari")


class ClipReward(Connector):
    @takes_tensors
    def process(self, episodes: Episodes) -> None:
        rewards, limit = episodes.learning_rewards, self.config.limit
        episodes.learning_rewards = np.sign(rewards) * limit if self.config.sign else np.clip(rewards, -limit, limit)
