"""Parts with one mistake each, of the kinds that the conformance checks are there to find."""

import numpy as np
import torch
from rltrain_td3.combined import CombinedBuffer, CombinedConfig
from rltrain_td3.td3 import TD3, TD3Config
from torch import nn

import rltrain
from rltrain_plugins import ENV, REPLAY
from rltrain_plugins.models.feedforward import MLP, MLPConfig
from rltrain_plugins.models.recurrent import GRU, GRULayer, RecurrentConfig
from rltrain_plugins.runners.local import LocalConfig, LocalRunner


class NeverTerminates(CombinedBuffer):
    def sample(self):
        return super().sample() | {"discounts": torch.full((8,), 0.9)}


class ForgetsItsGenerator(CombinedBuffer):
    def load_state_dict(self, state):
        super().load_state_dict(state | {"rng": np.random.default_rng(1).bit_generator.state})


class IgnoresPriorities(CombinedBuffer):
    prioritized = True

    def sample(self):
        return {name: column[1:] for name, column in super().sample().items()}


class Widens(rltrain.Connector):
    def forward(self, obs):
        return torch.cat([obs, obs], dim=1)


class CentresTheBatch(rltrain.Connector):
    def forward(self, obs):
        return obs - obs.mean(0)


class CountsInAnAttribute(rltrain.Connector):
    seen = 0

    def forward(self, obs):
        return obs + self.seen / 100

    def observe(self, obs):
        self.seen += len(obs)


class OverwritesRewards(rltrain.Connector):
    def process(self, episodes):
        episodes.columns["rewards"] *= 2


class IgnoresStarted(GRU):
    def memory(self, width):
        class Layer(GRULayer):
            def forward(self, x, past, started):
                return super().forward(x, past, None)

        return Layer(width, 4)


class WrongWidth(MLP):
    def hidden(self, width):
        layer = nn.Linear(width, 3)
        layer.width = 4
        return layer


class MeansOverPadding(TD3):
    def actor_loss(self, batch):
        return super().actor_loss(batch | {"mask": torch.ones_like(batch["mask"])})


class PeeksAtTheRecorder(TD3):
    def actor_loss(self, batch):
        return rltrain.Loss(super().actor_loss(batch).value * (-1) ** torch._C._len_torch_dispatch_stack())


class TruncatesNothing(LocalRunner):
    def sample(self):
        sample = super().sample()
        for episodes in sample.episodes.values():
            episodes.terminated, episodes.truncated = (
                episodes.terminated | episodes.truncated,
                episodes.truncated & False,
            )
        return sample


class Miscounts(LocalRunner):
    def sample(self):
        sample = super().sample()
        return sample._replace(env_steps=sample.env_steps // 2)


@rltrain.hookimpl
def rltrain_register(register):
    for buffer in (NeverTerminates, ForgetsItsGenerator, IgnoresPriorities):
        register("buffer", buffer.__name__, buffer, CombinedConfig)
    for connector in (Widens, CentresTheBatch, CountsInAnAttribute, OverwritesRewards):
        register("connector", connector.__name__, connector)
    register("model", "IgnoresStarted", IgnoresStarted, RecurrentConfig)
    register("model", "WrongWidth", WrongWidth, MLPConfig)
    replay = {"actions": ["bounded Box"], "needs": [REPLAY], "brings": {"buffer": "uniform"}}
    for algorithm in (MeansOverPadding, PeeksAtTheRecorder):
        register("algorithm", algorithm.__name__, algorithm, TD3Config, **replay)
    for runner in (TruncatesNothing, Miscounts):
        register("runner", runner.__name__, runner, LocalConfig, gives=[ENV])
