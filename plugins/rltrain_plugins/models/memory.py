"""What the models with memory share."""

import functools
from dataclasses import dataclass

from rltrain import setting
from rltrain_plugins.connectors.prev_action_reward import PrevActionReward, PrevActionRewardConfig
from rltrain_plugins.models.feedforward import Auto, CNNConfig


@dataclass(kw_only=True)
class MemoryConfig(CNNConfig):
    width: int = setting(64, "Of the memory layer, which comes before the hidden layers", at_least=1, at_most=8192)
    max_seq_len: int = setting(
        20, "Steps in a training sequence, and so the reach of a gradient", at_least=1, at_most=10_000
    )
    burn_in_len: int = setting(
        0, "Steps replayed before each sequence to refresh its stored state", at_least=0, at_most=10_000
    )
    prev_action: bool = setting(False, "Also feed the previous action")
    prev_reward: bool = setting(False, "Also feed the previous reward")


class MemoryModel(Auto):
    """Subclasses define `memory`, which sits between the observation's features and the hidden layers."""

    def __init__(self, config: MemoryConfig) -> None:
        super().__init__(config)
        self.seq_len, self.burn_in = config.max_seq_len, config.burn_in_len
        if config.prev_action or config.prev_reward:
            previous = PrevActionRewardConfig(actions=int(config.prev_action), rewards=int(config.prev_reward))
            self.connectors = [functools.partial(PrevActionReward, previous)]
